//! What one end of a line reads: its ring, which the host changes, and its socket.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use channel::{Line, Route};
use notation::Size;

const LIMIT: Size = Size(200);
const CALLS: [&[u8]; 4] = [b"", b"one", &[2; 64], &[3; 200]];

pub fn run(input: &[u8]) {
    match input.split_first() {
        Some((0, changes)) => change_the_ring(changes),
        _ => write_to_the_socket(input),
    }
}

/// Each change is three bytes: a word near the ring's start, a shift, and the bits to flip there.
fn change_the_ring(changes: &[u8]) {
    let sockets: [_; 2] = UnixStream::pair().expect("a socket pair").into();
    let [mut caller, mut callee] = sockets.map(|it| Line::new(it, LIMIT).expect("a line"));
    thread::scope(|scope| {
        scope.spawn(|| callee.receive(None).expect("the first call"));
        caller.send(Route::Ring, b"").expect("a ring");
    });
    for call in CALLS {
        caller.send(Route::Ring, call).expect("room in the ring");
    }
    let words = caller.shared_memory().expect("a ring").words();
    for &[word, shift, bits] in changes.as_chunks().0 {
        words[usize::from(word) % 96].fetch_xor(u64::from(bits) << (shift % 64), Relaxed);
    }
    let mut expected = CALLS.into_iter();
    while let Ok(Some(message)) = callee.try_receive() {
        assert_eq!(Some(&*message), expected.next());
    }
    _ = caller.send(Route::Ring, b"more");
}

fn write_to_the_socket(bytes: &[u8]) {
    let (mut peer, socket) = UnixStream::pair().expect("a socket pair");
    peer.write_all(&bytes[..bytes.len().min(2048)]).expect("room in the socket");
    let mut line = Line::new(socket, LIMIT).expect("a line");
    while let Ok(Some(message)) = line.try_receive() {
        assert!(message.len() <= LIMIT.as_usize().min(bytes.len()));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frames = b"\x01\x00\0\0\0\x02hi\x01\x01\0\0\0\0\x01\x02\0\0\0\0".to_vec();
    vec![vec![0], vec![0, 0, 0, 1], vec![0, 38, 3, 1, 8, 0, 2], frames]
}
