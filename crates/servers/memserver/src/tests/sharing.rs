use std::thread;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use segment::protocol::{Change, Turn};
use segment::{Refusal, Routing};

use super::*;

/// Not a whole number of pages.
const SIZE: usize = 5 * PAGE + 100;

fn offsets() -> impl Strategy<Value = usize> {
    prop_oneof![0..=SIZE, (0..6usize).prop_map(|page| page * PAGE), Just(SIZE)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn handles_see_what_one_plain_array_would_hold(
        sections in vec((0..3usize, 0..4u8, vec((0..4u8, offsets(), offsets(), 0..3u8), 0..4)), 30),
    ) {
        for form in Form::ALL {
            let (server, mut published) = (Server::start(), vec![0; SIZE]);
            let mut handles = [Routing::Auto, Routing::Socket, Routing::Ring].map(|routing| {
                Segment::open(Options { routing, ..server.options(form, SIZE) }).unwrap()
            });
            for (handle, ending, steps) in &sections {
                let (mut held, mut model) = (handles[*handle].lock().unwrap(), published.clone());
                for &(step, one, other, byte) in steps {
                    let range = one.min(other)..one.max(other);
                    let mut bytes = vec![byte; range.len()];
                    match step {
                        0 => held.read(range.start, &mut bytes).unwrap(),
                        1 => held.map().unwrap()[range.clone()].fill(byte),
                        _ => held.write(range.start, &bytes).unwrap(),
                    }
                    prop_assert!(step != 0 || bytes == model[range.clone()], "{form}");
                    model[range].copy_from_slice(&bytes);
                }
                if *ending != 0 {
                    held.unlock().unwrap();
                    published = model;
                }
            }
            for handle in &mut handles {
                prop_assert!(*handle.lock().unwrap().map().unwrap() == *published, "{form}");
            }
        }
    }
}

#[test]
fn no_update_is_lost_among_many_holders() {
    for form in Form::ALL {
        let server = Server::start();
        let mut reader = server.open(form, 2);
        let count = || {
            let mut segment = server.open(form, 2);
            for _ in 0..50 {
                let (mut held, mut count) = (segment.lock().unwrap(), [0]);
                held.read(0, &mut count).unwrap();
                held.write(0, &[count[0] + 1; 2 * PAGE]).unwrap();
                held.unlock().unwrap();
            }
        };
        thread::scope(|scope| (0..5).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(get(&mut reader).unwrap(), [250, 250], "{form}");
    }
}

#[test]
fn more_changes_than_one_message_or_the_log_holds_all_arrive() {
    for form in Form::ALL {
        let (server, count) = (Server::start(), 4200);
        let [mut writer, mut reader] = [(); 2].map(|()| server.open(form, count));
        let bytes: Vec<u8> = (1..=251).cycle().take(count).collect();
        put(&mut writer, &bytes.iter().copied().enumerate().collect::<Vec<_>>());
        assert!(get(&mut reader).unwrap() == bytes, "{form}");
    }
}

#[test]
fn a_pure_lock_excludes_and_those_who_give_up_do_not_stall_it() {
    for form in Form::ALL {
        let server = Server::start();
        let [mut one, mut other] = [(); 2].map(|()| server.open(form, 0));
        let held = one.lock().unwrap();
        for patience in [0, 1, 0, 1].map(Duration::from_millis) {
            assert!(matches!(other.lock_within(patience), Err(Error::TimedOut)), "{form}");
        }
        held.unlock().unwrap();
        assert!(other.lock_within(Duration::ZERO).unwrap().map().unwrap().is_empty());
    }
}

#[test]
fn a_segment_lives_while_a_handle_is_open() {
    let server = Server::start();
    let [mut one, mut other] = [(); 2].map(|()| server.open(Form::Vericrypt, 1));
    put(&mut one, &[(0, 7)]);
    drop(one);
    assert_eq!(get(&mut server.open(Form::Vericrypt, 1)).unwrap(), [7]);
    assert_eq!(get(&mut other).unwrap(), [7]);
    drop(other);
    // Only once it is gone can its name, and all of the memory, go to another.
    let open = || Segment::open(server.options(Form::Crypt, 64 << 20)).ok();
    let mut byte = [1];
    fixtures::eventually("the segment to end", open).lock().unwrap().read(0, &mut byte).unwrap();
    assert_eq!(byte, [0]);
}

#[test]
fn each_refusal_names_its_cause() {
    let server = Server::start();
    let mut open = server.open(Form::Vericrypt, 1);
    let refusal = |name: &str, form, size| {
        let options = Options { name: name.into(), ..server.options(form, size) };
        Segment::open(options).unwrap_err().to_string()
    };
    let differs = "a segment of this name is open with 4096 bytes, as vericrypt";
    assert_eq!(refusal("table", Form::Crypt, PAGE), differs);
    assert_eq!(refusal("table", Form::Vericrypt, 1), differs);
    assert!(refusal("other", Form::Crypt, 64 << 20).contains("exceed 64MiB; raise its --memory"));
    assert!(refusal("other", Form::Crypt, usize::MAX).contains("at most 1GiB"));
    assert!(refusal("", Form::Crypt, 0).contains("1 to 255 bytes"));
    let mut held = open.lock().unwrap();
    for offset in [PAGE - 1, usize::MAX] {
        assert!(matches!(held.write(offset, &[0; 2]), Err(Error::OutOfRange { .. })));
        assert!(matches!(held.read(offset, &mut [0; 2]), Err(Error::OutOfRange { .. })));
    }
}

#[test]
fn a_user_who_is_not_named_gets_nothing() {
    let own = rustix::process::geteuid().as_raw();
    let server = Server::for_user(own + 1);
    let refused = Segment::open(server.options(Form::Crypt, PAGE));
    assert!(matches!(refused, Err(Error::Refused(Refusal::Stranger(user))) if user == own));
}

#[test]
fn a_call_that_the_library_would_not_make_ends_only_its_own_handle() {
    let (server, form) = (Server::start(), Form::VericryptBasic);
    let mut segment = server.open(form, 2);
    put(&mut segment, &[(0, 1), (1, 1)]);
    let lock = || Request::Lock { turn: Turn::Awaited(None), since: 0 };
    let write = |page, length, unlock| Request::Write {
        changes: vec![Change(page, vec![9; length])],
        unlock,
    };
    for unlocked in [write(0, PAGE, true), Request::Read { first: 0, count: 1 }] {
        assert!(server.raw(form, 2).0.call(&unlocked).is_none());
    }
    let beyond = Request::Read { first: usize::MAX, count: 2 };
    for wrong in [write(2, PAGE, true), write(1, 10, true), beyond, lock()] {
        let (mut raw, _) = server.raw(form, 2);
        assert!(raw.call(&lock()).is_some() && raw.call(&write(0, PAGE, false)).is_some());
        assert!(raw.call(&wrong).is_none());
        assert_eq!(get(&mut segment).unwrap(), [1, 1]);
    }
}
