//! The files in `packaging/` that speak of the binary. `packaging/lint` checks their own syntax.

use std::fs;

use fixtures::{Ca, KeyType};

use crate::harness::{Origin, Setup, Wire, assert_contains, checkout, site};

fn read(name: &str) -> String {
    fs::read_to_string(checkout("packaging").join(name)).unwrap()
}

#[test]
fn every_metric_and_label_value_that_an_alert_reads_is_on_the_edges_page() {
    let origin = Origin::start(|x| x.reply(500, &[], ""));
    let phoenix = Setup::new().edge("admin = '127.0.0.1:0'").up(&site("localhost", &origin));
    phoenix.get("/");
    let mut admin = Wire::connect(phoenix.line_after("admin on ").trim().parse().unwrap());
    let page = admin.send("GET /metrics HTTP/1.0\r\n\r\n").response().ok();
    let alerts = read("prometheus/alerts.yaml");
    let words = alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("phoenix_")).collect();
    assert!(names.len() > 8);
    names.iter().for_each(|name| assert_contains(&page, &format!("# TYPE {name} ")));
    for label in [r#"status="5xx""#, r#"limit="connections""#, r#"limit="waiting""#] {
        assert_contains(&page, label);
    }
}

#[test]
fn the_packaged_configs_pass_the_check_once_their_blanks_are_filled() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let leaf = ca.issue(&["etcd"], KeyType::P256);
    setup.write("etcd/ca.crt", ca.pem()).write_leaf("etcd/tls", &leaf);
    let key = secret::Signer::generate().public_key().to_string();
    let token = protocol::fleet::JoinToken::generate().expose();
    let files = ["debian/up", "debian/keyserver", "kubernetes/edge", "kubernetes/provisioner"];
    for name in files.map(|name| format!("{name}.toml")) {
        let text = read(&name).replace("OPERATOR_KEY", &key).replace("TIME_KEY", &key);
        let mut text = text.replace("JOIN_TOKEN", &token);
        for n in 0..3 {
            for host in [format!("p{n}.cdn.example.net"), format!("provisioner-{n}")] {
                text = text.replace(&host, "127.0.0.1");
            }
        }
        setup.write(&name, text).run(&["check", &name]).success();
    }
}
