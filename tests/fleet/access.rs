//! Credentials and TLS, between a node and its broker.

use serde_json::json;

use crate::*;

const SECRET: &str = "s3cr@t/word";

fn command(script: &Scripted, fleet: &str) -> std::process::Command {
    script.command(&format!("log_level = 'debug'\n{}[fleet]\n{fleet}", Scripted::model("f")))
}

#[track_caller]
fn assert_joins(script: &Scripted, fleet: &str) {
    let node = joined(Daemon::spawn(&mut command(script, fleet)));
    let id = node.submit(json!({"input": 1}))["id"].take();
    assert_eq!(node.result(id.as_str().unwrap())["output"], json!([1]));
    let checked = stdout(batchd().arg("check").arg(script.file("batchd.toml")));
    for shown in [node.text("/v1/config"), node.text("/v1/status"), node.log(), checked] {
        assert!(!shown.contains("s3cr"), "{shown}");
    }
}

#[test]
fn a_password_comes_from_a_file_or_the_url_and_is_never_shown() {
    let (nats, script) =
        (Nats::start(1, &format!("authorization {{ user: ann, password: {SECRET:?} }}")), Scripted::new());
    let address = nats.address(0);
    script.write("password", &format!("\u{feff}{SECRET}\r\n"));
    assert_joins(&script, &format!("nats = '{address}'\nuser = 'ann'\npassword_file = 'password'"));
    assert_joins(&script, &format!("nats = ['nats://ann:s3cr%40t%2Fword@{address}']"));
    for url in [format!("nats://ann:s3cr-wrong@{address}"), format!("nats://{address}"), "http://ann:s3cr@host".into()]
    {
        let refusal = Daemon::try_spawn(&mut command(&script, &format!("nats = '{url}'"))).err().unwrap();
        assert!(
            (refusal.contains("authorization") || refusal.contains("must be URLs")) && !refusal.contains("s3cr"),
            "{refusal}"
        );
    }
    for broken in [format!("nats = 'nats://ann:s3cr@{address}"), format!("url = 'nats://ann:s3cr@{address}'")] {
        let refusal = Daemon::try_spawn(&mut command(&script, &broken)).err().unwrap();
        assert!(refusal.contains("line 6") && !refusal.contains("s3cr"), "{refusal}");
    }
}

#[test]
fn a_token_or_an_nkey_comes_from_a_file() {
    let (nats, script) = (Nats::start(1, &format!("authorization {{ token: {SECRET:?} }}")), Scripted::new());
    script.write("token", SECRET);
    assert_joins(&script, &format!("nats = '{}'\ntoken_file = 'token'", nats.url()));

    let key = nkeys::KeyPair::new_user();
    let nats = Nats::start(1, &format!("authorization {{ users: [{{ nkey: {} }}] }}", key.public_key()));
    script.write("seed", &key.seed().unwrap());
    assert_joins(&script, &format!("nats = '{}'\ncredentials_file = 'seed'", nats.url()));
    script.write("seed", "not credentials");
    assert_refused(&mut command(&script, &format!("nats = '{}'\ncredentials_file = 'seed'", nats.url())), &["seed"]);
}

#[test]
fn tls_is_checked_both_ways_and_never_dropped() {
    let script = Scripted::new();
    for name in ["server", "client", "other"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        script.write(&format!("{name}.pem"), &made.cert.pem());
        script
            .write(&format!("{name}-from-notepad.pem"), &format!("\u{feff}{}", made.cert.pem().replace('\n', "\r\n")));
        script.write(&format!("{name}.key"), &made.signing_key.serialize_pem());
    }
    let [cert, key, ca] = ["server.pem", "server.key", "client.pem"].map(|name| script.file(name));
    let nats =
        Nats::start(1, &format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}"));
    let fleet = |address: &str, ca: &str| {
        format!("nats = '{address}'\nca_cert = '{ca}.pem'\nclient_cert = 'client.pem'\nclient_key = 'client.key'")
    };
    assert_joins(&script, &fleet(&nats.address(0), "server-from-notepad"));
    assert_refused(&mut command(&script, &fleet(&nats.address(0), "other")), &["cannot join", "certificate"]);
    assert_refused(&mut command(&script, &fleet(&nats.address(0), "missing")), &["missing.pem"]);
    let plain = Nats::one();
    assert_refused(&mut command(&script, &fleet(&plain.address(0), "server")), &["cannot join", "TLS"]);
}
