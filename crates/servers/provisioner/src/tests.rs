//! A real provisioner on loopback, with the test as its owners, its keyservers and its host.

mod deposits;

use std::net::SocketAddr;

use bytes::Bytes;
use channel::{Call, Client, Nonce, PlatformAttester};
use clock::Time;
use manifest::Role;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Lease, Mirror};
use protocol::fleet::{Audit, Challenge, Join, Survey};
use protocol::provisioner::{
    Await, ChangeDelegates, Fetch, Grant, List, LogKind, PurgeCache, Push, Pushed, ReadLog,
    SiteState, dial,
};
use secret::{Digest, Signer};
use site::acme::{Acme, ChallengeKind};
use site::{File, OriginUrl, Site, SiteKey};
use tee::{Policy, Rule, Sim};
use tokio::task::JoinHandle;

use super::*;

const NOW: Time = Time::from_secs(1_800_000_000);

struct World {
    root: Key,
    owners: [Signer; 2],
    folder: tempfile::TempDir,
    clock: Clock,
    running: Option<(SocketAddr, JoinHandle<Infallible>, Arc<Provisioner>)>,
}

impl World {
    async fn start(clock: Clock) -> Self {
        let (root, owners) = (Key::generate(), [Signer::generate(), Signer::generate()]);
        let folder = tempfile::tempdir().unwrap();
        let mut world = Self { root, owners, folder, clock, running: None };
        world.restart("first").await;
        world
    }

    async fn stop(&mut self) {
        if let Some((_, task, old)) = self.running.take() {
            task.abort();
            while Arc::strong_count(&old) > 1 {
                tokio::task::yield_now().await;
            }
        }
    }

    /// The sealing key depends on `build`.
    async fn restart(&mut self, build: &str) {
        self.stop().await;
        let rule =
            |build: &str| Rule::sim(Sim::public_root(&self.root), Digest::of(build.as_bytes()));
        let settings = Settings {
            owners: self.owners.iter().map(Signer::public_key).collect(),
            conclaves: Policy {
                conclave: vec![rule("good"), rule("changed")],
                ..Policy::default()
            },
            ..Settings::default()
        };
        let (attester, clock) = (self.attester(Role::Provisioner, "good"), self.clock.clone());
        let sealing_key = Some(self.root.derive(build, &[]));
        let opened = Provisioner::open(settings, self.folder.path(), attester, sealing_key, clock);
        let (opened, listener) = (opened.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.local_addr().unwrap();
        self.running = Some((address, tokio::spawn(opened.clone().serve(vec![listener])), opened));
    }

    fn attester(&self, role: Role, build: &str) -> PlatformAttester {
        let sim = Sim::new(self.root.clone(), Digest::of(build.as_bytes()));
        PlatformAttester::new(Arc::new(sim), role)
    }

    fn site(&self, owner: usize, domain: &str) -> (Site, SiteKey) {
        let good = Digest::of(b"good");
        let policy = Policy::sim(Sim::public_root(&self.root), good, good);
        Site::sample(&self.owners[owner], domain, policy)
    }

    fn address(&self) -> SocketAddr {
        self.running.as_ref().unwrap().0
    }

    async fn connect(&self, credential: Credential) -> Client {
        let address = self.address();
        Client::new(dial(&[address], &credential, None, &self.clock).await.unwrap().0, FRAME_LIMIT)
    }

    async fn keyserver(&self, build: &str) -> Client {
        let credential = Credential::attested(self.attester(Role::Keyserver, build), None);
        let keyserver = self.connect(credential).await;
        let _ = call(&keyserver, &Join { name: build.into(), ..Join::default() }).await;
        keyserver
    }

    async fn as_owner<C: Call>(&self, owner: usize, request: &C) -> Result<C::Reply, String> {
        call(&self.connect(Credential::Owner(self.owners[owner].clone())).await, request).await
    }

    fn push(&self, owner: usize, (site, key): &(Site, SiteKey)) -> Push {
        let record_key = self.root.derive("record", &[site.id().as_bytes()]);
        let site = site.sign(&self.owners[owner]);
        let sites = vec![Pushed {
            site,
            keys: vec![key.clone()],
            acme: None,
            heir_of: None,
            epoch: 0,
            file_key: self.root.derive("files", &[]),
            record_key,
        }];
        Push { sites, remove: vec![], files: vec![], successor: None }
    }

    async fn leases(&self, build: &str) -> Vec<Lease<Grant>> {
        next(&self.keyserver(build).await, &mut Mirror::default()).await
    }
}

async fn call<C: Call>(client: &Client, request: &C) -> Result<C::Reply, String> {
    client.call(request, Duration::from_secs(30)).await.map_err(|error| error.to_string())
}

async fn next(keyserver: &Client, mirror: &mut Mirror<Grant>) -> Vec<Lease<Grant>> {
    let changes = call(keyserver, &mirror.watch()).await.unwrap();
    mirror.apply(changes, |_, end| Ok(end)).leased
}

#[tokio::test]
async fn a_key_goes_only_to_the_build_that_its_policy_names() {
    let world = World::start(Clock::host()).await;
    let site = world.site(0, "a.test");
    let revision = world.as_owner(0, &world.push(0, &site)).await.unwrap();
    assert_eq!(world.leases("good").await[0].secrets.keys, [site.1]);

    let changed = world.keyserver("changed").await;
    assert!(next(&changed, &mut Mirror::default()).await.is_empty());
    call(&changed, &Applied { revision: u64::MAX, problems: vec![] }).await.unwrap();
    let told = world.as_owner(0, &Await { revision, conclaves: 1 }).await.unwrap().problems;
    assert!(told[0].cause.contains(&Digest::of(b"changed").to_string()), "{}", told[0].cause);
    let others = world.as_owner(1, &Await { revision, conclaves: 1 }).await.unwrap().problems;
    assert!(others.is_empty());
}

#[tokio::test]
async fn owners_get_no_keys_keyservers_cannot_push_and_strangers_get_nothing() {
    let world = World::start(Clock::host()).await;
    let watch = Mirror::<Grant>::default().watch();
    assert!(world.as_owner(0, &watch).await.unwrap_err().contains("no method `watch`"));
    let push = world.push(0, &world.site(0, "a.test"));
    assert!(call(&world.keyserver("good").await, &push).await.unwrap_err().contains("no method"));
    let stranger = world.connect(Credential::Owner(Signer::generate())).await;
    assert!(call(&stranger, &List).await.unwrap_err().contains("is not admitted"));
    let stranger = world.keyserver("unknown").await;
    assert!(call(&stranger, &watch).await.unwrap_err().contains("is not admitted"));
}

#[tokio::test]
async fn a_bad_push_is_refused_with_the_reason_and_changes_nothing() {
    let world = World::start(Clock::host()).await;
    let (site, other) = (world.site(0, "a.test"), world.site(0, "b.test"));
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    let removal = Push { sites: vec![], remove: vec![site.0.id()], ..world.push(0, &site) };
    for (owner, push, cause) in [
        (0, world.push(0, &site), "version 1 of \"a.test\" is not newer than version 1"),
        (0, world.push(1, &other), "not signed by its owner"),
        (0, world.push(0, &(other.0.clone(), site.1.clone())), "not those of its certificates"),
        (1, world.push(0, &other), "belongs to another owner"),
        (1, removal, "belongs to another owner"),
        (1, world.push(1, &world.site(1, "a.test")), "the domain a.test belongs to another site"),
    ] {
        let error = world.as_owner(owner, &push).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let leases = world.leases("good").await;
    assert_eq!(leases.iter().map(|lease| &**lease.site).collect::<Vec<_>>(), [&site.0]);
}

#[tokio::test]
async fn the_store_is_ciphertext_and_outlives_a_restart_and_a_lost_seal() {
    let mut world = World::start(Clock::host()).await;
    let (mut site, file) = (world.site(0, "hidden.test"), File::from(Bytes::from("hidden rules")));
    site.0.content.origins.push("https://hidden.example".parse::<OriginUrl>().unwrap().into());
    site.0.content.files.insert(file.digest());
    let push = |world: &World, site: &_| Push { files: vec![file.clone()], ..world.push(0, site) };
    world.as_owner(0, &push(&world, &site)).await.unwrap();
    let disk = std::fs::read(world.folder.path().join("store.redb")).unwrap();
    let (key, hash) = (site.1.0.as_ref().expose().to_vec(), file.digest().to_string());
    for secret in [&b"hidden"[..], &key[40..56], hash.as_bytes(), &file.digest().0] {
        assert!(!disk.windows(secret.len()).any(|bytes| bytes == secret));
    }

    world.restart("first").await;
    assert_eq!(world.leases("good").await[0].site.files()[&file.digest()], file);

    world.restart("second").await;
    assert!(world.leases("good").await.is_empty());
    let listed = world.as_owner(0, &List).await.unwrap().sites.remove(0);
    assert_eq!((listed.version, listed.state), (1, SiteState::Locked));
    site.0.version = 2;
    world.as_owner(0, &push(&world, &site)).await.unwrap();
    assert_eq!(world.leases("good").await[0].secrets.keys, [site.1]);
}

#[tokio::test]
async fn a_removed_site_cannot_be_replayed() {
    let mut world = World::start(Clock::host()).await;
    let site = world.site(0, "a.test");
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    let removal = Push { sites: vec![], remove: vec![site.0.id()], ..world.push(0, &site) };
    world.as_owner(0, &removal).await.unwrap();
    world.restart("first").await;
    assert!(world.as_owner(0, &world.push(0, &site)).await.unwrap_err().contains("not newer"));
    assert!(world.leases("good").await.is_empty());
}

#[tokio::test]
async fn only_an_audit_with_fresh_evidence_renews_a_lease_and_never_past_the_sites_expiry() {
    let (clock, advance) = Clock::manual(NOW);
    let (world, lease) = (World::start(clock).await, Site::DEFAULT_LEASE.0);
    let mut site = world.site(0, "a.test");
    site.0.expires = Some(NOW + lease * 7 / 4);
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    let own = Credential::attested(world.attester(Role::Keyserver, "good"), None);
    let (stream, _) = dial(&[world.address()], &own, None, &world.clock).await.unwrap();
    let (session, keyserver) = (stream.session().clone(), Client::new(stream, FRAME_LIMIT));
    call(&keyserver, &Join { name: "edge".into(), ..Join::default() }).await.unwrap();
    let mut mirror = Mirror::default();
    assert_eq!(next(&keyserver, &mut mirror).await[0].end, NOW + lease);
    for end in [lease * 3 / 2, lease * 7 / 4] {
        advance(lease / 2);
        let old = session.prove(&own, &call(&keyserver, &Challenge).await.unwrap()).await.unwrap();
        call(&keyserver, &Challenge).await.unwrap();
        assert!(call(&keyserver, &Audit { proof: old, nonce: Nonce::generate() }).await.is_err());
        let push = world.push(0, &world.site(0, &format!("x{}.test", end.as_secs())));
        world.as_owner(0, &push).await.unwrap();
        assert!(next(&keyserver, &mut mirror).await.iter().all(|it| it.site.id() != site.0.id()));

        let proof =
            session.prove(&own, &call(&keyserver, &Challenge).await.unwrap()).await.unwrap();
        call(&keyserver, &Audit { proof, nonce: Nonce::generate() }).await.unwrap();
        let renewed = next(&keyserver, &mut mirror).await;
        assert_eq!(renewed.iter().find(|it| it.site.id() == site.0.id()).unwrap().end, NOW + end);
    }
}

#[tokio::test]
async fn nothing_is_ordered_for_a_site_that_has_lost_its_grant() {
    let (clock, advance) = Clock::manual(NOW);
    let mut world = World::start(clock).await;
    let mut site = world.site(0, "a.test");
    let acme = Acme {
        directory: format!("https://{}/dir", world.address()),
        ca: Vec::new(),
        account: "default".into(),
        contact: Vec::new(),
        binding_id: None,
        profile: None,
        challenges: vec![ChallengeKind::Http],
        dns: None,
        shared: Default::default(),
    };
    let keys = site::acme::Keys::new(&acme, Key::generate(), Default::default());
    site.0.content.acme = Some(acme);
    let mut push = world.push(0, &site);
    push.sites[0].acme = Some(keys);
    world.as_owner(0, &push).await.unwrap();
    world.stop().await;
    // Past the wait after an attempt, if one was made.
    advance(Duration::from_secs(300));
    let due = |owners| {
        let settings = Settings { owners, ..Settings::default() };
        let attester = world.attester(Role::Provisioner, "good");
        let (key, clock) = (Some(world.root.derive("first", &[])), world.clock.clone());
        Provisioner::open(settings, world.folder.path(), attester, key, clock).unwrap().due().len()
    };
    assert_eq!((due(Vec::new()), due(vec![world.owners[0].public_key()])), (0, 1));
}

#[tokio::test]
async fn a_replica_gets_the_keys_only_of_sites_whose_policy_accepts_it() {
    let world = World::start(Clock::host()).await;
    let site = world.site(0, "a.test");
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    let mut other = world.site(0, "b.test");
    other.0.policy.provisioner[0].identity.0.push(Digest::of(b"changed"));
    world.as_owner(0, &world.push(0, &other)).await.unwrap();
    let stranger = Credential::attested(world.attester(Role::Provisioner, "unknown"), None);
    let refused = call(&world.connect(stranger).await, &replicas::Share(vec![])).await;
    assert_eq!(refused.unwrap_err(), "no site here accepts this provisioner");
    for (build, shared) in [("good", 1), ("changed", 0)] {
        let replica = world
            .connect(Credential::attested(world.attester(Role::Provisioner, build), None))
            .await;
        assert!(call(&replica, &Survey).await.unwrap_err().contains("`peers`"));
        assert_eq!(
            call(&replica, &replicas::Share(vec![site.0.id()])).await.unwrap().len(),
            shared
        );
    }
    assert!(world.as_owner(0, &Survey).await.unwrap_err().contains("operator_key"));
}

fn fetch(site: SiteId) -> Fetch {
    Fetch { site, previous: false, record_key: None }
}

fn purge(site: &(Site, SiteKey)) -> PurgeCache {
    PurgeCache { site: site.0.id(), targets: vec![cache::Target::Tag("news".into())], soft: false }
}

#[tokio::test]
async fn a_delegate_purges_one_site_until_it_is_revoked_and_does_nothing_else() {
    let (world, key) = (World::start(Clock::host()).await, Signer::generate());
    let (a, b) = (world.site(0, "a.test"), world.site(0, "b.test"));
    for site in [&a, &b] {
        world.as_owner(0, &world.push(0, site)).await.unwrap();
    }
    let add = ChangeDelegates { site: a.0.id(), add: Some(key.public_key()), revoke: None };
    assert!(world.as_owner(1, &add).await.is_err());
    world.as_owner(0, &add).await.unwrap();

    let delegate = world.connect(Credential::Owner(key.clone())).await;
    call(&delegate, &purge(&a)).await.unwrap();
    assert!(call(&delegate, &purge(&b)).await.unwrap_err().contains("another owner"));
    assert_eq!(call(&delegate, &add).await.unwrap_err(), "this key is not an admitted owner's");
    assert_eq!(
        call(&delegate, &fetch(a.0.id())).await.unwrap_err(),
        "this key is not an admitted owner's"
    );

    world.as_owner(0, &ChangeDelegates { add: None, revoke: add.add, ..add }).await.unwrap();
    assert!(call(&delegate, &purge(&a)).await.unwrap_err().contains("another owner"));
}

#[tokio::test]
async fn an_owner_cannot_purge_fetch_or_read_the_log_of_anothers_site() {
    let world = World::start(Clock::host()).await;
    let site = world.site(0, "a.test");
    let id = site.0.id();
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    for owner in [0, 1] {
        assert_eq!(world.as_owner(owner, &purge(&site)).await.is_ok(), owner == 0);
        assert_eq!(world.as_owner(owner, &fetch(id)).await.is_ok(), owner == 0);
        let revoke = protocol::provisioner::RevokeCertificates(id);
        assert_eq!(world.as_owner(owner, &revoke).await.is_ok(), owner == 0);
        let read = ReadLog { site: id, kind: LogKind::Requests, from: 0, wait: false };
        assert_eq!(world.as_owner(owner, &read).await.is_ok(), owner == 0);
    }
}

#[tokio::test]
async fn purges_outlive_a_lost_seal_and_a_lost_log_changes_the_caches_key() {
    let mut world = World::start(Clock::host()).await;
    let mut site = world.site(0, "a.test");
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    world.as_owner(0, &purge(&site)).await.unwrap();
    let before = world.leases("good").await.remove(0);

    world.restart("second").await;
    site.0.version += 1;
    world.as_owner(0, &world.push(0, &site)).await.unwrap();
    let after = world.leases("good").await.remove(0);
    assert_eq!((after.purges.latest(), &after.secrets.edge.key), (1, &before.secrets.edge.key));

    world.stop().await;
    let mut batch = store::Batch::default();
    batch.delete(store::Table::Annexes, site.0.id().as_bytes());
    store::Store::open(&world.folder.path().join("store.redb")).unwrap().commit(batch).unwrap();
    world.restart("second").await;
    assert_ne!(world.leases("good").await[0].secrets.edge.key, before.secrets.edge.key);
}

#[tokio::test]
async fn a_push_that_skips_a_version_starts_the_purge_log_and_the_cache_afresh() {
    let world = World::start(Clock::host()).await;
    let (mut site, mut keys) = (world.site(0, "a.test"), Vec::new());
    for version in [1, 2, 4] {
        site.0.version = version;
        world.as_owner(0, &world.push(0, &site)).await.unwrap();
        keys.push(world.leases("good").await[0].secrets.edge.key.clone());
    }
    assert!(keys[0] == keys[1] && keys[1] != keys[2]);
}

#[tokio::test]
async fn files_move_to_a_new_file_key_without_being_sent_again() {
    let mut world = World::start(Clock::host()).await;
    let (mut site, file) = (world.site(0, "a.test"), File::from(Bytes::from("rules")));
    site.0.content.files.insert(file.digest());
    world.as_owner(0, &Push { files: vec![file.clone()], ..world.push(0, &site) }).await.unwrap();
    (site.0.version, site.0.content.files) = (2, Default::default());
    let mut push = world.push(0, &site);
    push.sites[0].file_key = Key::generate();
    world.as_owner(0, &push).await.unwrap();
    world.restart("first").await;
    let previous = Fetch { previous: true, ..fetch(site.0.id()) };
    assert_eq!(world.as_owner(0, &previous).await.unwrap().1, [file]);
}
