//! A keyserver, with the test as its provisioner.

use channel::{Call, PlatformAttester, Request};
use clock::Clock;
use manifest::Role;
use notation::Period;
use protocol::FRAME_LIMIT;
use protocol::feed::Board;
use protocol::keyserver::EdgeSecrets;
use secret::{Digest, Key, Signer};
use site::{File, Site, SiteId};
use tee::{Policy, Sim};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::*;

const NOW: Time = Time::from_secs(1_800_000_000);

struct World {
    root: Key,
    offered: Arc<Board<Grant>>,
    keyserver: Keyserver,
}

impl World {
    fn new(clock: Clock) -> Self {
        Self { root: Key::generate(), offered: Board::new(), keyserver: Keyserver::new(clock) }
    }

    fn lease(&self, domain: &str, lease: Period, file: Vec<u8>) -> (SiteId, Lease<Grant>) {
        let (owner, build) = (Signer::generate(), Digest::of(b""));
        let policy = Policy::sim(Sim::public_root(&self.root), build, build);
        let (mut site, key) = Site::sample(&owner, domain, policy);
        let file = File::from(bytes::Bytes::from(file));
        (site.lease, site.content.files) = (lease, [file.digest()].into());
        let site = Arc::new(site.sign(&owner).verify(|_| Some(file.clone())).unwrap());
        let edge =
            EdgeSecrets { key: Key::generate(), log_key: Key::generate(), managed: Arc::default() };
        let (secrets, end) = (Arc::new(Grant { keys: vec![key], edge }), NOW + lease.0 * 100);
        (site.id(), Lease { site, secrets, end, purges: Arc::default() })
    }

    fn attester(&self, role: Role) -> PlatformAttester {
        PlatformAttester::new(Arc::new(Sim::new(self.root.clone(), Digest::of(b""))), role)
    }

    /// Runs both ends until `test` is done. The provisioner fails every audit.
    async fn run(&self, test: impl Future) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addresses = vec![listener.local_addr().unwrap()];
        let sources = vec![Source { addresses, token: None, domains: Vec::new() }];
        let settings = watch::Sender::new(Settings { sources, ..Settings::default() });
        let own = Credential::attested(self.attester(Role::Provisioner), None);
        let provisioner = async {
            while let Ok((stream, _)) = listener.accept().await {
                let accepted = channel::accept(stream, &own, &self.keyserver.clock).await;
                let reader = self.offered.reader();
                let next = async |call| Ok(reader.next(call, |it| Ok(it.secrets.clone())).await);
                let answer = async |request: Request| match request.method() {
                    Join::METHOD => request.answer_now(|_: Join| Ok(())),
                    Watch::<Grant>::METHOD => request.answer::<Watch<Grant>, _>(&next).await,
                    _ => request.unknown(),
                };
                let _ = channel::serve(accepted.unwrap().0, FRAME_LIMIT, &answer).await;
            }
        };
        let attester = Arc::new(self.attester(Role::Keyserver));
        tokio::select! {
            _ = self.keyserver.follow(settings.subscribe(), attester) => {}
            () = provisioner => panic!("the listener failed"),
            done = tokio::time::timeout(fixtures::PATIENCE, test) => drop(done.unwrap()),
        }
    }

    /// The sites that the keyserver holds after its next post.
    async fn held_after(&self, revision: u64) -> Vec<SiteId> {
        self.keyserver.board.changed_since(revision).await;
        self.keyserver.board.look(|all| all.keys().copied().collect())
    }
}

#[tokio::test]
async fn the_first_post_has_every_site_however_many_replies_they_take() {
    let world = World::new(Clock::manual(NOW).0);
    let large = [1, 2].map(|n| world.lease("a.test", Site::DEFAULT_LEASE, vec![n; 9 << 20]));
    world.offered.post(|all| all.extend(large));
    world.run(async { assert_eq!(world.held_after(0).await.len(), 2) }).await;
}

#[tokio::test]
async fn a_removal_is_not_lost_with_a_link_that_fails_just_after_it() {
    let (clock, advance) = Clock::manual(NOW);
    let world = World::new(clock);
    let removed = world.lease("a.test", Site::DEFAULT_LEASE, Vec::new());
    // Its lease is so short that it needs an audit before it is posted.
    let (id, short) = world.lease("b.test", Period::seconds(10), Vec::new());
    world.offered.post(|all| all.extend([removed]));
    let test = async {
        assert_eq!(world.held_after(0).await.len(), 1);
        advance(Duration::from_secs(5));
        world.offered.post(|all| *all = [(id, short)].into());
        assert_eq!(world.held_after(1).await, [id]);
    };
    world.run(test).await;
}
