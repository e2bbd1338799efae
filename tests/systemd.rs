//! What the daemon tells systemd, through a socket of the test's.

use std::{os::unix::net::UnixDatagram, time::Duration};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn next_message(socket: &UnixDatagram) -> String {
    let mut message = [0; 256];
    let length = socket.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).trim().to_owned()
}

#[test]
fn it_is_ready_only_once_its_models_are_then_feeds_the_watchdog_and_says_when_it_stops() {
    let script = Scripted::new();
    let socket = UnixDatagram::bind(script.file("notify")).unwrap();
    script.write("slow-import", "");
    script.write("scripted.py", &format!("open('importing', 'w')\n{}", include_str!("fixtures/scripted.py")));
    let serve = script.command(&Scripted::model("f"));
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#]).arg(serve.get_program()).args(serve.get_args());
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("BATCHD_DEVICE", "cpu");
    command.env("NOTIFY_SOCKET", script.file("notify")).env("WATCHDOG_USEC", "300000");

    let starting = std::thread::spawn(move || Daemon::spawn(&mut command));
    eventually("the function began to load", || script.file("importing").exists());
    socket.set_nonblocking(true).unwrap();
    assert!(socket.recv(&mut [0; 256]).is_err());
    script.remove("slow-import");

    socket.set_nonblocking(false).and(socket.set_read_timeout(Some(Duration::from_mins(1)))).unwrap();
    assert_eq!([(); 3].map(|()| next_message(&socket)), ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    let mut daemon = starting.join().unwrap();
    assert_eq!(daemon.infer(json!({"input": [{"evaluate": "os.environ.get('NOTIFY_SOCKET')"}]})), json!([null]));
    daemon.signal(Signal::TERM);
    let last = std::iter::repeat_with(|| next_message(&socket)).find(|message| message != "WATCHDOG=1");
    assert!(last.unwrap() == "STOPPING=1" && daemon.wait().success());
}
