use std::sync::Arc;
use std::time::Duration;

use channel::{Attester, PlatformAttester};
use manifest::Role;
use protocol::visitor::{Exporter, PATH, Proof};
use rustls::ClientConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use secret::{Digest, Key};
use tee::Sim;

use super::client::{fetch, http2};
use super::{CA, Client, OWNER, Rig};

const NONCE: Digest = Digest([7; 32]);

pub(super) fn attester() -> Arc<dyn Attester> {
    Arc::new(PlatformAttester::new(Arc::new(Sim::new(Key::generate(), NONCE)), Role::Edge))
}

fn target() -> String {
    format!("{PATH}?nonce={NONCE}")
}

#[test]
fn the_well_known_path_is_the_origins_until_the_operator_turns_it_on() {
    let rig = Rig::start();
    assert!(rig.get(&target()).text().starts_with(&format!("GET {PATH}")));
}

#[test]
fn evidence_binds_the_session_the_nonce_the_owner_and_the_site() {
    let rig = Rig::with("evidence = true");
    let [mut asking, mut other] = [(); 2].map(|()| rig.connect("a.test"));
    other.get("/");
    let Proof { owner, site, evidence } = Proof::decode(&asking.get(&target()).body).unwrap();
    let said = evidence.verify(rig.clock.now()).unwrap().report_data;
    let holds = |client: &Client, nonce, owner, site| {
        said.has_binding(&Exporter::of(client.session(), nonce).unwrap().binding(owner, site))
    };
    assert_eq!(owner, OWNER.public_key());
    assert!(holds(&asking, &NONCE, &owner, &site));
    let (stranger, wrong) = (secret::PublicKey([1; 32]), Digest([1; 32]));
    assert!(!holds(&other, &NONCE, &owner, &site));
    assert!(!holds(&asking, &wrong, &owner, &site));
    assert!(!holds(&asking, &NONCE, &stranger, &site));
    assert!(!holds(&asking, &NONCE, &owner, &wrong));

    rig.publish("a", &["a.test"], |site| site.origins[0].url.path = "/new".into());
    let url = format!("https://a.test{}", target());
    let reply = rig.block_on(async { fetch(&http2(&rig, "a.test").await, &url).await });
    assert_ne!(Proof::decode(&reply.body).unwrap().site, site);
}

#[test]
fn evidence_takes_a_get_a_nonce_and_tls_1_3() {
    let rig = Rig::with("evidence = true");
    assert_eq!(rig.get(PATH).status, 400);
    assert_eq!(rig.get(&format!("{}0", target())).status, 400);
    assert_eq!(rig.connect("a.test").ask(&format!("DELETE {}", target()), "").reply().status, 405);
    let old = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[&rustls::version::TLS12])
        .unwrap()
        .with_root_certificates(CA.roots())
        .with_no_client_auth();
    let reply = Client::connect(rig.address, "a.test", old.into()).unwrap().get(&target());
    assert!(reply.status == 400 && reply.text().contains("TLS 1.3"));
}

#[test]
fn the_rate_of_evidence_is_limited_and_one_site_cannot_take_it_all() {
    let rig = Rig::with("evidence = true\nlimits.evidence = 4");
    rig.publish("b", &["b.test"], |_| {});
    rig.publish("c", &["c.test"], |_| {});
    let statuses = |name| [(); 3].map(|()| rig.connect(name).get(&target()).status);
    assert_eq!(statuses("a.test"), [200, 200, 429]);
    assert_eq!(statuses("b.test"), [200, 200, 429]);
    assert_eq!(statuses("c.test"), [429; 3]);
    assert_eq!(rig.get("/").status, 200);
    (rig.advance)(Duration::from_secs(1));
    assert_eq!(statuses("c.test"), [200, 200, 429]);
}
