//! The `openssl` command, with the provider and without.

use std::fs;
use std::path::PathBuf;

use fixtures::{Ca, KeyType, Leaf};

use super::{configure, with_provider};
use crate::harness::{Finished, Keyserver, Library, Phoenix, Setup, assert_contains, noise, run};

struct Desk {
    setup: Setup,
    keys: Option<Keyserver>,
    openssl: PathBuf,
}

impl Desk {
    fn new() -> Option<Self> {
        let (setup, openssl) = (Setup::new(), fixtures::tool("openssl")?.get_program().into());
        setup.write("short", "hello");
        Some(Self { keys: Some(Keyserver::start(&setup)), setup, openssl })
    }

    /// Writes `stub`, and `plain` with the same key in the usual form.
    fn import(&self, kind: KeyType, purpose: &str) -> (Leaf, String) {
        let leaf = Ca::generate().issue(&["localhost"], kind);
        let stub =
            self.keys.as_ref().unwrap().import("site", &leaf, &format!("--for {purpose}")).to_pem();
        self.setup.write("stub", &stub).write("plain", &leaf.key_pem);
        (leaf, stub)
    }

    fn with(&self, line: &str) -> Finished {
        run(with_provider(&self.setup, &self.openssl).args(line.split(' ')))
    }

    #[track_caller]
    fn without(&self, line: &str) -> String {
        run(self.setup.program(&self.openssl).args(line.split(' '))).success()
    }

    #[track_caller]
    fn signs(&self, options: &str, file: &str) {
        self.with(&format!("dgst {options} -sign stub -out signature {file}")).success();
        self.without(&format!("dgst {options} -prverify plain -signature signature {file}"));
    }
}

#[test]
fn every_scheme_gives_a_signature_that_plain_openssl_accepts() {
    let Some(desk) = Desk::new() else { return };
    desk.setup.write("long", noise(1_100_000));
    let pss = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen";
    for kind in [KeyType::P256, KeyType::P384, KeyType::Rsa2048] {
        desk.import(kind, "any");
        for (digest, file) in [("-sha256", "short"), ("-sha384", "short"), ("-sha512", "long")] {
            desk.signs(digest, file);
            if kind == KeyType::Rsa2048 {
                desk.signs(&format!("{digest} {pss}:digest"), file);
            }
        }
        desk.without("dgst -sha384 -binary -out digest short");
        desk.with("pkeyutl -sign -inkey stub -pkeyopt digest:sha384 -in digest -out signature")
            .success();
        desk.with("dgst -sha384 -prverify stub -signature signature short").success();
        desk.with("dgst -sha384 -prverify stub -signature signature long").failure(1);
    }
    assert_contains(&desk.with("dgst -sha1 -sign stub short").failure(1), "not SHA1");
    assert_contains(&desk.with(&format!("dgst {pss}:20 -sign stub short")).failure(1), "salt");
}

#[test]
fn a_stub_signs_certificates_and_shows_only_its_public_half() {
    let Some(desk) = Desk::new() else { return };
    for (kind, options) in [
        (KeyType::P256, "-sha256"),
        (KeyType::Ed25519, "-batch"),
        (KeyType::Rsa2048, "-sigopt rsa_padding_mode:pss"),
    ] {
        desk.import(kind, "any");
        desk.with(&format!("req -x509 -key stub -subj /CN=ca {options} -out ca.pem")).success();
        desk.without("verify -check_ss_sig -CAfile ca.pem ca.pem");
        let public = desk.with("pkey -in stub -pubout").success();
        assert_eq!(public, desk.without("x509 -in site.crt -noout -pubkey"));
        assert!(!desk.with("pkey -in stub").stdout.contains("PRIVATE"));
    }
}

#[test]
fn an_installed_keyserver_names_the_installed_library() {
    let Some(mut desk) = Desk::new() else { return };
    let Some(_) = Library::install(&desk.setup) else { return };
    desk.import(KeyType::P256, "any");
    desk.keys.take().unwrap().kill();
    let mut install = desk.setup.program("install");
    run(install.args(["-D", env!("CARGO_BIN_EXE_phoenix"), "bin/phoenix"])).success();
    let mut keyserver = desk.setup.program(desk.setup.path("bin/phoenix"));
    keyserver.args(["keyserver", "--state", "state"]);
    let keyserver = Phoenix::spawn(&desk.setup, keyserver);
    keyserver.line_after("phoenix: ready");
    let config = fs::read_to_string(desk.setup.state().join("openssl.cnf")).unwrap();
    assert_contains(&config, desk.setup.path("lib/libphoenix.so").to_str().unwrap());
    desk.signs("-sha256", "short");
}

#[test]
fn a_key_for_tls_signs_nothing_else() {
    let Some(desk) = Desk::new() else { return };
    desk.import(KeyType::P256, "tls-server");
    desk.without("dgst -binary -out digest short");
    for line in ["dgst -sign stub short", "pkeyutl -sign -inkey stub -in digest"] {
        assert_contains(&desk.with(line).failure(1), "phoenix: the key's rules do not let it");
    }
}

#[test]
fn a_stub_loads_however_it_was_saved_and_a_damaged_one_says_so() {
    let Some(desk) = Desk::new() else { return };
    let (leaf, stub) = desk.import(KeyType::P256, "any");
    for saved in [
        format!("\u{feff}{}", stub.replace('\n', "\r\n")),
        format!("{}{stub}{}", leaf.cert_pem, leaf.cert_pem),
        format!("{}\n{}", "A note. ".repeat(100), stub.trim_end().replace('\n', " \n  ")),
    ] {
        desk.setup.write("stub", saved);
        desk.signs("-sha256", "short");
    }
    desk.setup.write("stub", &stub[..stub.len() / 2]);
    assert_contains(&desk.with("dgst -sign stub short").failure(1), "damaged");
}

#[test]
fn the_config_can_name_another_socket_and_refuses_a_bad_timeout() {
    let Some(mut desk) = Desk::new() else { return };
    desk.import(KeyType::P256, "any");
    desk.keys.take().unwrap().kill();
    configure(&desk.setup, "socket = moved.sock");
    let error = desk.with("dgst -sign stub short").failure(1);
    assert_contains(&error, "cannot reach the keyserver at moved.sock");
    configure(&desk.setup, "timeout = soon");
    assert_contains(&desk.with("dgst -sign stub short").failure(1), "from 1ms to 1h");
}

#[test]
fn ordinary_keys_are_made_read_and_used_as_before() {
    let Some(desk) = Desk::new() else { return };
    assert_contains(&desk.with("list -providers").success(), "Phoenix keyserver");
    for algorithm in ["EC -pkeyopt group:P-256", "RSA"] {
        desk.with(&format!("genpkey -algorithm {algorithm} -out plain")).success();
        for form in ["-traditional", "-outform DER", "-aes128 -passout pass:word"] {
            desk.with(&format!("pkey -in plain {form} -out stub")).success();
            desk.signs("-passin pass:word", "short");
        }
    }
}
