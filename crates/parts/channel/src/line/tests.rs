use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::ring::{DATA, TAKEN, WORDS, WRITTEN};
use super::*;

const LIMIT: Size = Size::mib(1);
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
/// Where the callee's direction starts.
const BACK: usize = WORDS / 2;

fn pair() -> (Line, Line) {
    let (one, other) = UnixStream::pair().unwrap();
    (Line::new(one, LIMIT).unwrap(), Line::new(other, LIMIT).unwrap())
}

/// A caller and a callee. An empty message, which takes three words, has passed by ring.
fn pair_with_ring() -> (Line, Line) {
    let (mut caller, mut callee) = pair();
    thread::scope(|scope| {
        scope.spawn(|| caller.send(Route::Ring, b"").unwrap());
        callee.receive(PATIENCE).unwrap();
    });
    assert!(caller.shared_memory().is_some());
    (caller, callee)
}

fn snapshot(line: &Line) -> Vec<u64> {
    line.shared_memory().unwrap().words().iter().map(|word| word.load(SeqCst)).collect()
}

fn set(line: &Line, word: usize, value: u64) {
    line.shared_memory().unwrap().words()[word].store(value, SeqCst);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn calls_of_any_size_come_back_whole_by_the_route_that_they_took(
        calls in vec(
            (any::<bool>(), prop_oneof![0..40usize, 16_370..16_400usize, 100_000..400_000usize]),
            1..16,
        ),
    ) {
        let (mut caller, mut callee) = pair();
        let echo = thread::spawn(move || loop {
            match callee.receive(PATIENCE) {
                Ok(request) => callee.reply(&request).unwrap(),
                Err(error) => return error,
            }
        });
        for (by_ring, length) in calls {
            let route = if by_ring { Route::Ring } else { Route::Socket };
            let request: Vec<u8> = (0..=250).cycle().skip(length % 251).take(length).collect();
            prop_assert!(*caller.call(route, &request, PATIENCE).unwrap() == *request);
            prop_assert_eq!(caller.route, route);
        }
        drop(caller);
        prop_assert!(matches!(echo.join().unwrap(), LinkError::Closed));
    }
}

#[test]
fn the_host_sees_no_plaintext_and_no_record_twice() {
    let (mut caller, mut callee) = pair_with_ring();
    callee.reply(b"").unwrap();
    for _ in 0..2 {
        caller.send(Route::Ring, &[7; 64]).unwrap();
        callee.reply(&[7; 64]).unwrap();
    }
    let words = snapshot(&caller);
    let starts = [0, 11, BACK, BACK + 11].map(|record| record + DATA + 4);
    let mut seen: Vec<u64> = starts.iter().flat_map(|&at| words[at..at + 10].to_vec()).collect();
    seen.push(u64::from_ne_bytes([7; 8]));
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen.len(), 41);
}

#[test]
fn a_change_to_any_word_of_a_record_ends_the_line() {
    // The length, four words of ciphertext and the tag.
    for word in (DATA + 3..).take(7) {
        for bit in [0, 4, 19, 63] {
            let (mut caller, mut callee) = pair_with_ring();
            caller.send(Route::Ring, &[1; 32]).unwrap();
            caller.shared_memory().unwrap().words()[word].fetch_xor(1 << bit, SeqCst);
            let error = callee.try_receive().unwrap_err();
            assert!(matches!(error, LinkError::Tampered | LinkError::TooLarge { .. }), "{error}");
            caller.send(Route::Socket, b"more").unwrap();
            assert!(matches!(callee.try_receive(), Err(LinkError::Closed)));
        }
    }
}

#[test]
fn a_record_that_is_replayed_or_reflected_is_refused() {
    // The host puts the caller's first record in place of its second, and of the callee's first.
    let (mut caller, mut callee) = pair_with_ring();
    caller.send(Route::Ring, b"").unwrap();
    callee.reply(b"").unwrap();
    let words = snapshot(&caller);
    for (word, &value) in words.iter().enumerate().skip(DATA).take(3) {
        set(&caller, word + 3, value);
        set(&caller, word + BACK, value);
    }
    assert!(matches!(callee.try_receive(), Err(LinkError::Tampered)));
    assert!(matches!(caller.try_receive(), Err(LinkError::Tampered)));
}

#[test]
fn positions_that_cannot_be_true_are_refused() {
    for written in [0, 4, 1 << 20, u64::MAX] {
        let (mut caller, mut callee) = pair_with_ring();
        caller.send(Route::Ring, b"hello").unwrap();
        set(&caller, WRITTEN, written);
        assert!(matches!(callee.try_receive(), Err(LinkError::Tampered)), "{written}");
    }
    for taken in [4, 1 << 63] {
        let (mut caller, _callee) = pair_with_ring();
        set(&caller, TAKEN, taken);
        assert!(matches!(caller.send(Route::Ring, b""), Err(LinkError::Tampered)), "{taken}");
    }
}

#[test]
fn a_later_record_cannot_claim_more_than_its_message_has_left() {
    let (mut caller, mut callee) = pair_with_ring();
    caller.send(Route::Ring, &[1; 16_384 + 8]).unwrap();
    set(&caller, DATA + 3 + 2051, 800);
    set(&caller, WRITTEN, 3000);
    assert!(matches!(callee.try_receive(), Err(LinkError::Tampered)));
}

#[test]
fn a_peers_death_ends_a_wait_for_a_reply_or_for_room() {
    let (mut caller, callee) = pair_with_ring();
    drop(callee);
    assert!(matches!(caller.call(Route::Ring, b"hello", None), Err(LinkError::Closed)));
    let (mut caller, callee) = pair_with_ring();
    drop(callee);
    assert!(matches!(caller.send(Route::Ring, &vec![0; 1 << 20]), Err(LinkError::Closed)));
    assert!(caller.peer_is_gone());
}

#[test]
fn a_caller_that_does_not_block_is_woken_through_the_descriptor() {
    let (mut caller, mut callee) = pair_with_ring();
    assert!(caller.try_receive().unwrap().is_none());
    callee.reply(b"done").unwrap();
    caller.socket.wait(PollFlags::IN, Some(Instant::now())).unwrap();
    assert_eq!(*caller.try_receive().unwrap().unwrap(), *b"done");
}

#[test]
fn a_reply_that_comes_too_late_answers_no_later_call() {
    let (mut caller, mut callee) = pair_with_ring();
    let error = caller.receive(Some(Duration::from_millis(1))).unwrap_err();
    assert_eq!(error.to_string(), "timed out");
    callee.reply(b"late").unwrap();
    assert!(matches!(caller.call(Route::Ring, b"next", PATIENCE), Err(LinkError::Closed)));
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let (mut caller, mut callee) = pair();
    let file = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, WORDS as u64 * 8).unwrap();
    caller.socket.send(Kind::Offer, &[], &[file.as_fd()], Instant::now()).unwrap();
    assert!(callee.try_receive().unwrap().is_none() && callee.shared_memory().is_none());
    assert!(caller.socket.fill().unwrap());
    assert!(matches!(caller.socket.take(), Ok(Some((Kind::Acceptance, key))) if key.is_empty()));
    let small = SharedMemory::create("small", 8).unwrap();
    assert!(SharedMemory::map(small, WORDS).is_err());
}

#[test]
fn calls_take_the_socket_when_the_ring_is_refused() {
    let (mut caller, mut callee) = pair();
    callee.allow_ring(false);
    thread::scope(|scope| {
        scope.spawn(|| caller.send(Route::Ring, b"hello").unwrap());
        assert_eq!(*callee.receive(PATIENCE).unwrap(), *b"hello");
    });
    assert!(caller.shared_memory().is_none() && callee.shared_memory().is_none());
}

#[test]
fn a_second_offer_of_a_ring_ends_the_line() {
    let (caller, mut callee) = pair();
    for is_first in [true, false] {
        caller.socket.send(Kind::Offer, &[], &[], Instant::now()).unwrap();
        assert_eq!(callee.try_receive().is_ok(), is_first);
    }
}

#[test]
fn a_frame_is_refused_by_its_header_alone() {
    let refusal = |bytes: &[u8]| {
        let (mut peer, socket) = UnixStream::pair().unwrap();
        peer.write_all(bytes).unwrap();
        Line::new(socket, LIMIT).unwrap().receive(PATIENCE).unwrap_err().to_string()
    };
    assert!(refusal(&[1, 0, 0, 16, 0, 1]).contains("1048577 bytes, but the limit"));
    assert!(refusal(b"GET / HTTP/1.1\r\n").contains("format version 71"));
    assert!(refusal(&[1, 2, 255, 255, 255, 255]).contains("damaged"));
}
