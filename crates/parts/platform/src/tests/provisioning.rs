//! An owner, a provisioner and a keyserver, with each back end's driver behind their channels.

use std::convert::Infallible;

use channel::PlatformAttester;
use fixtures::{PATIENCE, Swtpm};
use keyserver::Keyserver;
use manifest::Role;
use owner::{Contact, Home, LocalCa, OwnerKeys, Session};
use provisioner::Provisioner;
use site::Draft;
use tee::{Policy, Rule};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::*;

fn provision(guest: Guest, table: &str) {
    let machine = Machine::new(guest);
    let [for_provisioner, good, changed] = ["provisioner", "good", "changed"]
        .map(|it| machine.open_with(table, it.as_bytes()).unwrap());
    let policy = |conclaves: &[&Arc<dyn Platform>]| Policy {
        provisioner: vec![Rule::pinning(&machine.claims(&for_provisioner))],
        conclave: conclaves.iter().map(|it| Rule::pinning(&machine.claims(it))).collect(),
    };
    // The operator lets both builds connect. The owner trusts one.
    let (conclaves, policy) = (policy(&[&good, &changed]), policy(&[&good]));
    let (home, clock) = (Home::in_state(machine.folder.path()), &machine.clock);
    let owners = vec![OwnerKeys::open(&home).unwrap().public_key()];
    let provisioner = Provisioner::open(
        provisioner::Settings { owners, conclaves, ..Default::default() },
        machine.folder.path(),
        PlatformAttester::new(for_provisioner.clone(), Role::Provisioner),
        for_provisioner.sealing_key("provisioner").unwrap(),
        clock.clone(),
    );
    let mut draft = Draft::new(vec!["a.test".parse().unwrap()], Vec::new());
    let (chain, key) =
        LocalCa::open(&home, NOW).unwrap().issue(&draft.content.domains, NOW).unwrap();
    (draft.content.chains, draft.keys) = (vec![chain], vec![key]);

    let steps = async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut contact = Contact { addresses: vec![listener.local_addr().unwrap()], policy };
        tokio::spawn(provisioner.unwrap().serve(vec![listener]));
        Session::open(&home, &contact, clock).await.unwrap().push(vec![draft]).await.unwrap();
        assert_eq!(leased_sites(good, &contact, clock).await, 1);
        assert_eq!(leased_sites(changed, &contact, clock).await, 0);
        contact.policy.provisioner = contact.policy.conclave.clone();
        assert_fails(Session::open(&home, &contact, clock).await, "identity is");
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, steps).await.unwrap() });
}

/// As an edge beside this keyserver sees them.
async fn leased_sites(platform: Arc<dyn Platform>, contact: &Contact, clock: &Clock) -> usize {
    let keyserver = Keyserver::new(clock.clone());
    let sources = vec![keyserver::Source {
        addresses: contact.addresses.clone(),
        token: None,
        domains: Vec::new(),
    }];
    let join = protocol::fleet::Join { name: "edge".into(), ..Default::default() };
    let settings = watch::Sender::new(keyserver::Settings { sources, join, networks: None });
    let attester = Arc::new(PlatformAttester::new(platform, Role::Keyserver));
    let serving = keyserver.clone();
    let edge = protocol::keyserver::Keyserver::new(move || {
        let ((near, far), serving) = (tokio::io::duplex(1 << 16), serving.clone());
        tokio::spawn(async move { serving.serve(far).await });
        async { Ok::<_, Infallible>(near) }
    });
    let mut sites = edge.sites();
    tokio::select! {
        changes = sites.next() => changes.leased.len(),
        never = keyserver.follow(settings.subscribe(), attester) => never,
    }
}

#[test]
fn on_sgx_a_site_reaches_only_the_pinned_build() {
    provision(Guest::intel(3), "pcs = 'URL'");
}

#[test]
fn on_tdx_a_site_reaches_only_the_pinned_build() {
    provision(Guest::intel(4), "pcs = 'URL'");
}

#[test]
fn on_snp_a_site_reaches_only_the_pinned_build() {
    provision(Guest::amd("Genoa", 3, false), "kds = 'URL'");
}

#[test]
fn on_a_tpm_a_site_reaches_only_the_pinned_build() {
    let folder = tempfile::tempdir().unwrap();
    let Some(tpm) = Swtpm::start(folder.path()) else { return };
    provision(Guest::intel(4), &format!("kind = 'tpm'\ndevice = {:?}", tpm.socket()));
}
