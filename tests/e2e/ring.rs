//! Calls by shared-memory ring, to members inside their sandboxes.

use channel::Routing;
use segment::{Options, Segment};

use crate::harness::{Keyserver, Process, Setup};
use crate::keyserver::sign;
use crate::segments::memserver;

fn rings_in(member: Process) -> usize {
    member.read("maps").matches("phoenix-ring").count()
}

#[test]
fn a_keyserver_signs_by_ring_for_those_who_choose_it_and_gives_a_stranger_none() {
    if !fixtures::root("read a member's mappings") {
        return;
    }
    let keyserver = Keyserver::start(&Setup::new());
    let stub = keyserver.stub("a", "generate --type p256");
    let mut stranger = Keyserver::caller_as(&stub, 61_002, &[]).with_routing(Routing::Ring);
    assert!((0..3).all(|_| sign(&mut stranger, &stub, None).is_err()));
    for (routing, rings) in [(Routing::Auto, 0), (Routing::Socket, 0), (Routing::Ring, 1)] {
        let mut caller = Keyserver::caller(&stub).with_routing(routing);
        (0..3).for_each(|_| sign(&mut caller, &stub, None).unwrap());
        assert_eq!(rings_in(keyserver.member("keyserver")), rings, "{routing}");
    }
}

#[test]
fn a_memserver_answers_by_ring_for_those_who_choose_it() {
    if !fixtures::root("read a member's mappings") {
        return;
    }
    let setup = Setup::new();
    let memserver = memserver(&setup, &[]);
    for (routing, rings) in [(Routing::Socket, 0), (Routing::Ring, 1)] {
        let options = Options::new(setup.state().join(segment::SOCKET), "lock", 0);
        let mut segment = Segment::open(Options { routing, ..options }).unwrap();
        segment.lock().unwrap().unlock().unwrap();
        assert_eq!(rings_in(memserver.member("memserver")), rings, "{routing}");
    }
}
