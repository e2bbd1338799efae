//! Choosing devices, falling back from them, and what the status says of them.

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::*;

#[test]
fn auto_uses_the_gpus_alone_and_the_status_has_their_readings() {
    let daemon = Daemon::spawn(serve_on("auto", &TinyModel::copy()).env("HF_TOKEN", "hunter2"));
    assert_tuned(&daemon, 0);
    assert!(!devices_in_use(&daemon).to_string().contains("cpu") && daemon.status()["cpu_fallback"].is_null());
    eventually("NVML answered", || daemon.status()["devices"][0]["memory_total_bytes"].is_u64());

    let status = daemon.status();
    let (gpu, processor) = (&status["devices"][0], &status["processors"][0]);
    let [held, peak, resident] =
        ["gpu_memory_bytes", "peak_gpu_memory_bytes", "rss_bytes"].map(|key| processor[key].as_u64().unwrap());
    let [used, free, total] = ["used", "free", "total"].map(|key| gpu[format!("memory_{key}_bytes")].as_u64().unwrap());
    assert!(0 < held && held <= peak && held <= used && used + free <= total && resident > 0, "{status}");
    assert!(gpu["name"] == "cuda:0" && gpu["product"].as_str().unwrap().len() > 3);

    let environment = proc_file(daemon.processor(), "environ");
    assert!(environment.contains(&format!("CUDA_VISIBLE_DEVICES={}\0", gpu["uuid"].as_str().unwrap())));
    assert!(!environment.contains("hunter2"));
    assert!(proc_file(daemon.processor(), "maps").contains("libcuda.so"));
    // NVML itself may load the driver's library, so the sign of a context is cuBLAS.
    assert!(!proc_file(daemon.pid(), "maps").contains("libcublas"));
}

#[test]
fn the_cpu_when_asked_for_leaves_the_gpu_untouched() {
    let model = TinyModel::copy();
    assert_tuned(&Daemon::spawn(&mut serve_on("auto", &model)), 0);
    let daemon = Daemon::spawn(&mut serve_on("cpu", &model));
    assert_eq!(daemon.status()["devices"], json!([{"name": "cpu", "labels": []}]));
    for maps in [daemon.pid(), daemon.processor()].map(|pid| proc_file(pid, "maps")) {
        assert!(!maps.contains("libcuda") && !maps.contains("libnvidia"));
    }
}

#[test]
fn a_gpu_and_the_cpu_serve_one_model_side_by_side() {
    let model = TinyModel::copy();
    let (daemon, request) = (Daemon::spawn(&mut serve_on("cpu,cuda:0", &model)), random_request(1, 20, 30));
    assert_eq!(devices_in_use(&daemon), json!(["cuda:0", "cpu"]));
    assert_tuned(&daemon, 0);
    let expected = in_f32_on_the_cpu(&model, &request);
    // Which of the two is faster differs by machine, so each is shown to serve while the other is frozen.
    for (frozen, working) in [(0, "cpu"), (1, "cuda:0")] {
        let pid = as_pid(&daemon.status()["processors"][frozen]["pid"]);
        freeze(pid);
        let mut request = request.clone();
        request["timeout_ms"] = 3000.into();
        eventually("the other device took a whole request", || {
            let reply = daemon.post("/v1/infer", request.clone());
            reply.status == 200 && {
                assert_eq!(reply.body["served_by"]["devices"], json!([working]));
                worst_error(&vectors(&reply.body["output"]), &expected) < F16_ERROR
            }
        });
        thaw(pid);
        daemon.await_status(&format!("/processors/{frozen}/state"), "idle");
    }
}

#[test]
fn a_gpu_that_sits_unused_is_named_with_the_cure() {
    let (model, alone, mismatched) = (TinyModel::copy(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let real = which::which("batchd-cuda").unwrap();
    write_script(&mismatched.path().join("batchd-cuda"), &format!("exec {real:?} \"$1\" 0.0.1+old"));
    let from = |folder: &TempDir| {
        let mut command = batchd_in(folder.path());
        command.args(Daemon::SERVE).arg("--model").arg(model.path());
        command
    };
    let mut hidden = serve_on("auto", &model);
    hidden.env("CUDA_VISIBLE_DEVICES", "");

    for (mut command, reason, cure) in [
        (from(&alone), "neither beside batchd nor on PATH", "install batchd-cuda"),
        (from(&mismatched), "batchd is 0.0.1+old", "from the same source"),
        (hidden, "CUDA_VISIBLE_DEVICES", "unset it"),
    ] {
        let daemon = Daemon::spawn(&mut command);
        assert_eq!(devices_in_use(&daemon), json!(["cpu"]));
        assert_mentions(&daemon.status()["cpu_fallback"]["reason"], &[reason]);
        assert_mentions(&daemon.status()["cpu_fallback"]["cure"], &["this machine's", cure]);
        assert!(daemon.log().contains("WARN") && daemon.log().contains(cure));
    }
    assert_refused(&mut serve_on("cuda:99", &model), &["cuda:99", "the last visible GPU"]);
    assert_refused(serve_on("cuda", &model).env("CUDA_VISIBLE_DEVICES", ""), &["CUDA_VISIBLE_DEVICES", "unset it"]);
}

#[test]
fn a_model_that_fits_nowhere_is_refused_with_each_devices_numbers() {
    let model = TinyModel::copy().resized(1 << 19, 1 << 19);
    let on_gpu = "on cuda:0, cuda f16 needs 122.0 MiB for weights and 1.3 TiB for a batch of 524288 tokens";
    assert_refused(&mut serve_on("auto", &model), &["cannot load the model", on_gpu, "on cpu", "is free"]);
}

#[test]
fn a_killed_gpu_processor_is_replaced_and_its_requests_are_served() {
    let model = TinyModel::copy();
    let daemon = Daemon::spawn(&mut serve_on("cuda:0", &model));
    let processor = daemon.processor();
    daemon.close_gate();
    kill_process(processor, Signal::KILL).unwrap();
    let expected = in_f32_on_the_cpu(&model, &json!({"input": "gate"}));
    for id in ["gate-0", "gate-1"] {
        let answer = daemon.get(&format!("/v1/requests/{id}?wait=1h")).expect(200);
        assert!(worst_error(&vectors(&answer["output"]), &expected) < F16_ERROR);
    }
    assert_tuned(&daemon, 0);
}

#[test]
fn bench_times_the_gpu_and_shows_its_memory() {
    let (model, flags) = (TinyModel::copy(), ["bench", "--json", "--batch-sizes", "1,4", "--device", "cuda:0"]);
    let rows: Vec<Value> =
        serde_json::from_str(&stdout(batchd().args(flags).arg("--model").arg(model.path()))).unwrap();
    assert!(rows.len() == 2 && rows.iter().all(|row| row["gpu_memory_bytes"].as_u64().unwrap() > 0));
}
