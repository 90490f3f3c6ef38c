//! An edge that follows more than one keyserver.

use fixtures::eventually;
use secret::Signer;
use site::{Site, SiteId};

use super::{LEASE, OWNER, Rig};

#[test]
fn an_owners_keyserver_cannot_supply_anothers_site() {
    let (rig, bob) = (Rig::start(), Signer::generate());
    rig.owners.send_replace(vec![bob.public_key()]);
    let anothers = rig.keyserver.leased(SiteId::new(&OWNER.public_key(), "a"));
    let refusal = rig.owners_keyserver.offer(anothers.clone());
    assert_eq!(refusal.as_deref(), Some("it came from a keyserver that is not its owner's"));
    rig.owners_keyserver.remove(anothers.site.id());
    assert_eq!(rig.metric("sites", ""), 1.0);

    let (own, _) = Site::sample(&bob, "b.test", Default::default());
    let own = own.sign(&bob).verify(|_| None).unwrap();
    rig.owners_keyserver.lease(own, &[], rig.clock.now() + LEASE);
    assert_eq!(rig.metric("sites", ""), 2.0);
    rig.owners.send_replace(Vec::new());
    eventually("the owner's site to go", || (rig.metric("sites", "") == 1.0).then_some(()));
    rig.connect("a.test");
}
