//! Deposits and their marks.

use std::time::Duration;

use protocol::deposit::{
    Anchored, Deposit, DepositId, DrawError, Drawer, Intent, Put, StoreKeys, Terms,
};
use secret::Secret;

use super::*;
use crate::store::{Batch, Table};

type Drawn = (Drawer, Secret, Anchored);

impl World {
    /// The first owner's one deposit, for these builds of a provisioner and of a conclave.
    fn deposit(&self, [provisioner, conclave]: [&str; 2], secret: &str, intent: Intent) -> Put {
        let [one, other] = [provisioner, conclave].map(|build| Digest::of(build.as_bytes()));
        let policy = Policy::sim(Sim::public_root(&self.root), one, other);
        let record = self.root.derive("record", &[conclave.as_bytes()]);
        let keys = StoreKeys { record, mark: self.root.derive("mark", &[]) };
        let terms = Terms { owner: self.owners[0].public_key(), policy, keys: keys.name() };
        let signer = Signer::from_seed(&self.root.derive("terms", &[]));
        let deposit = Deposit::sign(&signer, &terms, Secret::new(secret.into()));
        Put { id: DepositId(signer.public_key()), deposit, keys, intent }
    }

    async fn put(&self, conclave: &str, secret: &str, intent: Intent) -> DepositId {
        let put = self.deposit(["good", conclave], secret, intent);
        self.as_owner(0, &put).await.map(|()| put.id).unwrap()
    }

    async fn draw(&self, id: DepositId, role: Role, build: &str) -> Result<Drawn, DrawError> {
        Drawer::open(id, &[self.address()], Arc::new(self.attester(role, build)), &self.clock).await
    }

    async fn anchored(&self, id: DepositId, build: &str) -> (Option<Vec<u8>>, bool) {
        let Anchored { mark, accepts } = self.draw(id, Role::Fsserver, build).await.unwrap().2;
        (mark.map(|mark| mark.into_vec()), accepts)
    }
}

#[tokio::test]
async fn a_deposit_goes_only_to_the_conclaves_and_roles_that_its_policy_accepts() {
    let mut world = World::start(Clock::manual(NOW).0).await;
    let id = world.put("good", "the secret of a deposit", Intent::Store).await;
    for role in [Role::Fsserver, Role::Keyserver] {
        let secret = world.draw(id, role, "good").await.unwrap().1;
        assert_eq!(secret.expose(), b"the secret of a deposit");
        let refused = world.draw(id, role, "changed").await.unwrap_err().to_string();
        assert!(refused.contains("policy refuses this conclave"), "{refused}");
    }
    for role in [Role::Edge, Role::Provisioner] {
        assert!(world.draw(id, role, "good").await.is_err());
    }
    // Narrowing the policy binds a link that is open.
    let credential =
        Credential::attested(world.attester(Role::Fsserver, "good"), Some(id.handle()));
    let (link, draw) = (world.connect(credential).await, protocol::deposit::Draw);
    call(&link, &draw).await.unwrap();
    world.put("changed", "the secret of a deposit", Intent::Renew).await;
    assert!(call(&link, &draw).await.unwrap_err().contains("policy refuses"));
    let swap = protocol::deposit::Swap { old: None, new: vec![1].into() };
    assert!(call(&link, &swap).await.unwrap_err().contains("policy refuses"));
    // An fsserver gets no site, whatever a policy says of its build.
    let fsserver = Credential::attested(world.attester(Role::Fsserver, "good"), None);
    assert!(
        call(&world.connect(fsserver).await, &Join::default())
            .await
            .unwrap_err()
            .contains("name a deposit")
    );

    drop(link);
    world.stop().await;
    let store = std::fs::read(world.folder.path().join("store.redb")).unwrap();
    assert!(!store.windows(19).any(|bytes| bytes == b"secret of a deposit"));
}

#[tokio::test]
async fn only_its_owner_puts_a_deposit_and_only_an_accepted_provisioner_is_believed() {
    let world = World::start(Clock::manual(NOW).0).await;
    let put = world.deposit(["good", "good"], "secret", Intent::Renew);
    assert!(world.as_owner(0, &put).await.unwrap_err().contains("does not know this volume"));
    let put = Put { intent: Intent::Store, ..put };
    assert!(world.as_owner(1, &put).await.unwrap_err().contains("not signed for you"));
    let stolen = Put { id: DepositId(world.owners[1].public_key()), ..put };
    assert!(world.as_owner(0, &stolen).await.unwrap_err().contains("not signed for you"));
    let large = world.deposit(["good", "good"], &"x".repeat((4 << 20) + 1), Intent::Store);
    assert!(world.as_owner(0, &large).await.unwrap_err().contains("at most 4MiB"));

    let put = world.deposit(["another", "good"], "secret", Intent::Store);
    world.as_owner(0, &put).await.unwrap();
    assert!(matches!(world.draw(put.id, Role::Fsserver, "good").await, Err(DrawError::Refused(_))));
}

#[tokio::test]
async fn a_mark_swaps_once_and_outlasts_restarts_upgrades_and_new_policies() {
    let mut world = World::start(Clock::manual(NOW).0).await;
    let id = world.put("good", "secret", Intent::Store).await;
    let mut drawer = world.draw(id, Role::Fsserver, "good").await.unwrap().0;
    for (old, new, swapped) in [
        (None, b"a", true),
        (None, b"a", true),
        (None, b"x", false),
        (Some(&b"a"[..]), b"b", true),
        (Some(b"a"), b"y", false),
    ] {
        assert_eq!(drawer.swap(old, new).await.unwrap(), swapped);
    }
    drop(drawer);
    world.restart("first").await;
    assert_eq!(world.anchored(id, "good").await, (Some(b"b".into()), false));

    world.restart("second").await;
    let locked = world.draw(id, Role::Fsserver, "good").await.unwrap_err();
    assert!(locked.to_string().contains("locked"));
    world.put("changed", "secret", Intent::Accept).await;
    assert_eq!(world.anchored(id, "changed").await, (Some(b"b".into()), true));
    let mut drawer = world.draw(id, Role::Fsserver, "changed").await.unwrap().0;
    assert!(drawer.swap(Some(b"b"), b"c").await.unwrap());
    assert_eq!(world.anchored(id, "changed").await, (Some(b"c".into()), false));
}

#[tokio::test]
async fn only_the_first_swap_of_an_outage_waits() {
    let world = World::start(Clock::manual(NOW).0).await;
    let id = world.put("good", "secret", Intent::Store).await;
    let mut drawer = world.draw(id, Role::Fsserver, "good").await.unwrap().0;
    world.put("changed", "secret", Intent::Renew).await;
    for patience in [Duration::ZERO, Duration::MAX] {
        drawer.patience = patience;
        let swap = tokio::time::timeout(Duration::from_secs(60), drawer.swap(None, b"a"));
        assert!(swap.await.expect("it must not wait again").is_err());
    }
    world.put("good", "secret", Intent::Renew).await;
    assert!(drawer.swap(None, b"a").await.unwrap());
}

#[tokio::test]
async fn replaying_older_rows_brings_back_neither_a_mark_nor_a_policy() {
    let world = World::start(Clock::manual(NOW).0).await;
    let id = world.put("good", "secret", Intent::Store).await;
    let provisioner = world.running.as_ref().unwrap().2.clone();
    let mut drawer = world.draw(id, Role::Fsserver, "good").await.unwrap().0;
    drawer.swap(None, b"old").await.unwrap();
    let older = provisioner.registry.lock().snapshot().unwrap();
    drawer.swap(Some(b"old"), b"new").await.unwrap();
    world.put("changed", "secret", Intent::Renew).await;

    let mut gone = Batch::default();
    gone.delete(Table::Marks, &id.handle().public_key().0);
    for batch in [older, gone] {
        let position = provisioner.position.borrow().next();
        provisioner.registry.lock().apply(batch, position).unwrap();
        assert_eq!(world.anchored(id, "changed").await.0, Some(b"new".into()));
        assert!(world.draw(id, Role::Fsserver, "good").await.is_err());
    }
}

#[tokio::test]
async fn a_replica_gets_a_deposits_keys_only_if_its_policy_accepts_that_replica() {
    let world = World::start(Clock::manual(NOW).0).await;
    let id = world.put("good", "secret", Intent::Store).await;
    let first = world.running.as_ref().unwrap().2.clone();
    // Another deposit is what lets the second build connect at all.
    let Put { deposit, keys, .. } = world.deposit(["changed", "good"], "other", Intent::Store);
    let ((terms, secret), signer) = (deposit.verify(&id).unwrap(), Signer::generate());
    let (deposit, other) =
        (Deposit::sign(&signer, &terms, secret.clone()), DepositId(signer.public_key()));
    world.as_owner(0, &Put { id: other, deposit, keys, intent: Intent::Store }).await.unwrap();
    for (build, accepted) in [("changed", false), ("good", true)] {
        let (folder, peers) = (tempfile::tempdir().unwrap(), vec![world.address()]);
        let (settings, attester) = (
            Settings { peers, ..first.settings.clone() },
            world.attester(Role::Provisioner, build),
        );
        let second =
            Provisioner::open(settings, folder.path(), attester, None, world.clock.clone())
                .unwrap();
        let (snapshot, position) =
            (first.registry.lock().snapshot().unwrap(), *first.position.borrow());
        second.registry.lock().apply(snapshot, position).unwrap();
        let handles = [id, other].map(|id| id.handle().public_key());
        second.ask_for_deposits(&handles).await;
        // The other's keys are given to "changed", which does not take them from a "good" giver.
        let open = handles.map(|handle| second.deposits.get(&handle).unwrap().open.is_some());
        assert_eq!(open, [accepted, false], "{build}");
    }
}
