//! GPUs that fault, hang or vanish while they serve.

use rustix::process::{Signal, kill_process};

use super::rig::{Rig, served_by};
use crate::*;

#[test]
fn a_sticky_error_replaces_the_processor_and_a_lost_gpu_leaves_its_work_to_the_other() {
    let (rig, model, request) = (Rig::new("512,512"), TinyModel::copy(), random_request(4, 200, 30));
    let (daemon, expected) = (Daemon::spawn(&mut rig.serve("auto", &model)), in_f32_on_the_cpu(&model, &request));
    rig.set("gpu1.fault-once", "error");
    assert!(worst_error(&daemon.embed(request.clone()), &expected) < F16_ERROR);
    daemon.await_status("/processors/0/restarts", 1);
    assert_tuned(&daemon, 0);

    rig.set("gpu1.fault", "lost");
    assert!(worst_error(&daemon.embed(request.clone()), &expected) < F16_ERROR);
    daemon.await_status("/processors/0/state", "withdrawn");
    eventually("its readings went", || daemon.status()["devices"][0].get("memory_used_bytes").is_none());
    assert_eq!(served_by(&daemon, request), ["cuda:1"]);
    daemon.get("/health").expect(200);
    assert_eq!(devices_in_use(&daemon), json!(["cuda:0", "cuda:1"]));
}

#[test]
fn under_auto_the_cpu_takes_over_from_the_last_gpu_and_hands_back() {
    for fault in ["lost", "error", "hang"] {
        let (rig, model, request) = (Rig::new("512"), TinyModel::copy(), random_request(8, 20, 30));
        let flags = ["--batch-timeout", "5s", "--restart-wait", if fault == "hang" { "10s" } else { "1h" }];
        let (daemon, expected) =
            (Daemon::spawn(rig.serve("auto", &model).args(flags)), in_f32_on_the_cpu(&model, &request));
        rig.set("gpu0.fault", fault);
        assert!(worst_error(&daemon.embed(request.clone()), &expected) < F16_ERROR);
        let status = daemon.status();
        assert!(status["processors"][0]["state"] == "withdrawn" && status["devices"][1]["name"] == "cpu", "{status}");
        assert_mentions(&status["cpu_fallback"]["reason"], &["last GPU"]);
        daemon.get("/health").expect(200);

        rig.set("gpu0.fault", "");
        eventually("the CPU handed back", || {
            assert!(worst_error(&daemon.embed(request.clone()), &expected) < F16_ERROR);
            devices_in_use(&daemon) == json!(["cuda:0"])
        });
        eventually("its process ended", || has_ended(as_pid(&status["processors"][1]["pid"])));
        assert!(served_by(&daemon, request) == ["cuda:0"] && daemon.status()["cpu_fallback"].is_null());
        assert_tuned(&daemon, 0);
    }
}

#[test]
fn a_gpu_that_was_asked_for_has_no_standby_and_is_unready_until_it_recovers() {
    let (rig, model) = (Rig::new("512"), TinyModel::copy());
    let daemon = Daemon::spawn(&mut rig.serve("cuda:0", &model));
    rig.set("gpu0.fault", "error");
    daemon.submit(json!({"id": "kept", "input": "a"}));
    daemon.post("/v1/infer", json!({"input": "a"})).expect_error(503, "unavailable", "no processor");
    daemon.get("/health").expect(503);
    assert!(daemon.state("kept") == "running" && daemon.log().contains("ILLEGAL_ADDRESS"));
    rig.set("gpu0.fault", "");
    assert_eq!(daemon.result("kept")["served_by"]["devices"], json!(["cuda:0"]));
    daemon.get("/health").expect(200);
}

#[test]
fn a_kernel_that_hangs_once_costs_one_restart() {
    let (rig, model) = (Rig::new("512"), TinyModel::copy());
    let daemon = Daemon::spawn(rig.serve("auto", &model).args(["--batch-timeout", "5s"]));
    rig.set("gpu0.fault-once", "hang");
    assert_eq!(served_by(&daemon, json!({"input": "a"})), ["cuda:0"]);
    assert!(daemon.status()["processors"][0]["restarts"] == 1 && daemon.log().contains("batch_timeout"));
}

#[test]
fn a_gpu_that_keeps_dying_is_withdrawn_while_the_other_goes_on_and_is_tried_again() {
    let (rig, model) = (Rig::new("512,512"), TinyModel::copy());
    let daemon = Daemon::spawn(&mut rig.serve("auto", &model));
    for restarts in 0..5 {
        daemon.await_status("/processors/0/restarts", restarts);
        kill_process(daemon.processor(), Signal::KILL).unwrap();
    }
    daemon.await_status("/processors/0/state", "withdrawn");
    assert!(served_by(&daemon, json!({"input": "a"})) == ["cuda:1"] && daemon.log().contains("keeps dying"));
    daemon.get("/health").expect(200);
    daemon.await_status("/processors/0/state", "idle");
}

#[test]
fn a_gpu_that_hangs_at_the_start_is_passed_over_after_load_timeout() {
    let (rig, model) = (Rig::new("512"), TinyModel::copy());
    rig.set("gpu0.fault", "hang");
    let daemon = Daemon::spawn(rig.serve("auto", &model).args(["--load-timeout", "5s"]));
    assert_eq!(served_by(&daemon, json!({"input": "a"})), ["cpu"]);
    assert_mentions(&daemon.status()["cpu_fallback"]["reason"], &["load_timeout"]);
}

#[test]
fn a_suspended_gpu_frees_its_memory_and_leaves_its_work_to_the_other_and_then_the_cpu() {
    let (rig, model, mut request) = (Rig::new("512,512"), TinyModel::copy(), random_request(4, 20, 30));
    let toml = format!("[models.m]\nsource = {:?}\n", model.path());
    let daemon = Daemon::spawn(&mut rig.serve_config(&toml));
    let order = |device: &str, action: &str| {
        daemon.post(&format!("/v1/admin/devices/{device}/{action}"), json!({})).expect(200)
    };
    let (used, first) = (|| daemon.status()["devices"][0]["memory_used_bytes"].as_u64().unwrap(), daemon.processor());
    let before = used();
    assert_eq!(order("cuda:0", "suspend"), json!({"suspended": ["cuda:0"], "unserved": []}));
    assert!(has_ended(first) && served_by(&daemon, request.clone()) == ["cuda:1"]);
    eventually("NVML saw it", || used() < before);
    assert_eq!(order("cuda:1", "suspend")["unserved"], json!([]));
    assert_eq!(served_by(&daemon, request.clone()), ["cpu"]);
    let standby = daemon.status()["processors"][2]["pid"].take();
    rig.set("f.py", "def run(items): return items");
    rig.set("batchd.toml", format!("{toml}[models.f]\npython = 'f.py:run'\ndevices = ['cpu']"));
    daemon.post("/v1/admin/reload", json!({})).expect(200);
    assert_eq!(daemon.status()["processors"][2]["pid"], standby, "a function's start must not retire it");
    request["model"] = "m".into();
    order("cuda:0", "resume");
    eventually("the CPU handed back", || served_by(&daemon, request.clone()) == ["cuda:0"]);
    assert_eq!(daemon.status()["processors"][1]["state"], "suspended");
}

#[test]
fn a_reload_adds_and_drops_gpus_and_never_lets_a_model_fall_off_one() {
    let (rig, model) = (Rig::new("512,512"), TinyModel::copy());
    let file =
        |devices: &str, more: &str| format!("device = '{devices}'\n[models.m]\nsource = {:?}\n{more}", model.path());
    let daemon = Daemon::spawn(&mut rig.serve_config(&file("cuda:0", "")));
    let reload = |devices, more| {
        rig.set("batchd.toml", file(devices, more));
        daemon.post("/v1/admin/reload", json!({}))
    };
    let first = daemon.processor();
    assert_eq!(reload("cuda", "").expect(200)["processors_started"], 1);
    assert_eq!((devices_in_use(&daemon), daemon.processor()), (json!(["cuda:0", "cuda:1"]), first));
    assert_eq!(reload("cuda:1", "").expect(200)["processors_started"], 0);
    eventually("the first GPU was left", || has_ended(first));

    rig.set("gpu0.foreign-mb", 500);
    reload("auto", "precision = 'f32'").expect_error(422, "invalid_input", "would lose cuda:1");
    assert_eq!(served_by(&daemon, json!({"input": "a"})), ["cuda:1"]);
}
