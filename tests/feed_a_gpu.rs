//! Whether the daemon can keep a GPU busy: HTTP, tokenising and base64 around a stand-in for `batchd-cuda`.
//!
//! usage: cargo bench --bench feed_a_gpu [-- TEXTS.jsonl]

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use batchd_core::{Finished, GpuMemory, ModelId, child::DaemonLink};
use batchd_models::Tokens;
use batchd_processor::{Assignment, Loaded, LoadedPath, MAX_GPU_TOKENS};
use serde_json::{Value, json};

const BATCHD: &str = env!("CARGO_BIN_EXE_batchd");
/// The seconds that each batch takes, and each token. The second is an estimate of BERT-base on an H100.
const DEVICES: [(&str, [f64; 2]); 2] = [("takes no time", [0.0, 0.0]), ("follows an H100", [0.55e-3, 1.0 / 3.0e6])];

fn main() {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.first().map(String::as_str) {
        Some("list") => println!("{}", json!([{"uuid": "GPU-stand-in", "product": "stand-in"}])),
        Some("serve") => stand_in(DEVICES[env::var("STAND_IN").unwrap().parse::<usize>().unwrap()].1),
        texts => (0..DEVICES.len()).for_each(|device| measure(device, texts)),
    }
}

/// Like the real one, it starts each batch as it arrives, and another thread sends the outputs. It logs its busy share.
fn stand_in([per_batch, per_token]: [f64; 2]) {
    let mut link = DaemonLink::connect().unwrap();
    let path = Ok(LoadedPath { path: "stand-in".into(), rejected: Vec::new() });
    let loaded: Loaded =
        link.receive::<Assignment>().unwrap().unwrap().models.keys().map(|&id| (id, path.clone())).collect();
    link.send(&Ok::<_, String>(loaded)).unwrap();

    let ((started, to_finish), mut replies) =
        (flume::bounded::<(usize, Instant, Duration)>(2), link.try_clone().unwrap());
    std::thread::spawn(move || {
        let (mut log, vector) = (
            File::create(env::var("BUSY_LOG").unwrap()).unwrap(),
            Vec::from_iter((0..384).map(|at| (at as f32).sin())),
        );
        let (mut since, mut busy) = (Instant::now(), Duration::ZERO);
        for (items, end, took) in to_finish {
            std::thread::sleep(end - Instant::now());
            let gpu_memory = Some(GpuMemory { held_bytes: 0, max_cost: MAX_GPU_TOKENS });
            replies.send(&Finished { outputs: vec![Ok(vector.clone()); items], took, gpu_memory }).unwrap();
            busy += took;
            if end - since > Duration::from_secs(1) {
                writeln!(
                    log,
                    "{}",
                    std::mem::take(&mut busy).div_duration_f64(end - std::mem::replace(&mut since, end))
                )
                .unwrap();
            }
        }
    });
    let mut end = Instant::now();
    while let Some((_, texts)) = link.receive::<(ModelId, Vec<Tokens>)>().unwrap() {
        let tokens: usize = texts.iter().map(|text| text.ids.len()).sum();
        let took = Duration::from_secs_f64(per_batch + per_token * tokens as f64);
        end = end.max(Instant::now()) + took;
        started.send((texts.len(), end, took)).unwrap();
    }
}

fn measure(device: usize, texts: Option<&str>) {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(env::current_exe().unwrap(), folder.path().join("batchd-cuda")).unwrap();
    let log = folder.path().join("busy");
    let mut daemon = Command::new(BATCHD)
        .args(["serve", "--listen", "127.0.0.1:0", "--device", "cuda:0", "--log-level", "error"])
        .envs([("PATH", folder.path()), ("BUSY_LOG", &log)])
        .env("STAND_IN", device.to_string())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let greeting = BufReader::new(daemon.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let url = greeting.split(' ').find(|word| word.starts_with("http://")).unwrap().trim_end_matches('.');

    let mut bench = Command::new(BATCHD);
    bench.args([
        "bench",
        "--json",
        "--server",
        url,
        "--concurrency",
        "32",
        "--items-per-request",
        "16",
        "--duration",
        "8s",
    ]);
    let output = bench.args(texts.iter().flat_map(|file| ["--input", file])).stderr(Stdio::inherit()).output().unwrap();
    daemon.kill().and_then(|()| daemon.wait()).unwrap();

    let rows: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(rows[0]["errors"], 0, "{rows}");
    let shares: Vec<f64> =
        fs::read_to_string(log).unwrap().lines().rev().take(7).map(|line| line.parse().unwrap()).collect();
    let (tokens, busy) = (rows[0]["tokens_per_s"].as_f64().unwrap(), shares.iter().sum::<f64>() / shares.len() as f64);
    println!("A stand-in that {}: {:.2} million tokens/s, {:.1}% busy", DEVICES[device].0, tokens / 1e6, 100.0 * busy);
}
