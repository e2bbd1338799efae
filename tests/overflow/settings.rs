//! Keys, certificates, and settings that cannot work.

use super::*;

#[test]
fn a_private_certificate_and_a_key_file_are_read_again_at_a_reload() {
    let script = Scripted::new();
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    script.write("cert.pem", &own.cert.pem());
    script.write("key.pem", &own.signing_key.serialize_pem());
    let far = format!("tls_cert = 'cert.pem'\ntls_key = 'key.pem'\napi_key = 'right'\n{}", tiny(""));
    let far = Daemon::spawn(&mut script.command(&far));
    let near = suspended(Daemon::spawn(&mut script.command(&tiny(""))));
    let url = far.address.replace("127.0.0.1", "https://localhost");
    script.write_config(&tiny(&format!("overflow_url = '{url}'\noverflow_ca_cert = 'ca'\noverflow_key_file = 'key'")));
    for (certificate, key, status) in [(&other, "right", 503), (&own, "wrong", 503), (&own, "right\n", 200)] {
        script.write("ca", &certificate.cert.pem());
        script.write("key", key);
        near.post("/v1/admin/reload", json!({})).expect(200);
        near.post("/v1/infer", json!({"input": "a"})).expect(status);
    }
}

#[test]
fn settings_that_cannot_work_are_refused_without_showing_a_secret() {
    let (script, url) = (Scripted::new(), "overflow_url = 'http://127.0.0.1:1/v1'");
    let cases = [
        (tiny("overflow_model = 'm'"), "needs `overflow_url`"),
        (tiny("overflow_url = 'user:secret@127.0.0.1'"), "must be a URL"),
        (tiny("overflow_url = 'http://user:secret@127.0.0.1"), "line 3"),
        (tiny("overflow_url = 'http://user:secret@127.0.0.1'\noverflow_key_file = 'key'"), "only one of"),
        (tiny(&format!("{url}\noverflow_key = 'secret'")), "overflow_key_file"),
        (tiny(&format!("{url}\noverflow_key_env = 'secret'")), "starts with BATCHD_"),
        (tiny(&format!("{url}\noverflow_key_env = 'BATCHD_UNSET'")), "is empty"),
        (tiny(&format!("{url}\noverflow_ca_cert = 'ca'")), "https"),
        (tiny(&format!("{url}\noverflow_timeout = '0s'")), "more than zero"),
        (Scripted::model("f") + url, "embeds text"),
        (tiny(&format!("[pipelines.p]\nonly.model = 'm'\n{url}\noverflow_key = 'secret'")), "overflow_key_file"),
    ];
    for (toml, words) in cases {
        let Err(message) = Daemon::try_spawn(&mut script.command(&toml)) else { panic!("{toml} was taken") };
        assert!(message.contains(words) && !message.contains("secret"), "{message}");
    }
    let url = "overflow_url = 'http://user:secret@127.0.0.1:1/?secret'";
    let file = script.write_config(&tiny(&format!("{url}\n[pipelines.p]\nonly.model = 'm'\n{url}")));
    let printed = stdout(batchd().arg("check").arg(file));
    assert_eq!(printed.matches("overflow_url = \"http://127.0.0.1:1\"\n").count(), 2, "{printed}");
}
