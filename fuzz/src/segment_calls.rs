//! The requests that a memserver gets from one handle.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use channel::unix::Credentials;
use channel::{Line, Route};
use memserver::{Memserver, Settings};
use notation::Size;
use segment::protocol::{Change, FORMAT, MESSAGE_LIMIT, Open, Reply, Request, SEAL, Turn};
use segment::{Form, PAGE};

const SIZE: usize = 2 * PAGE;

/// Each request follows a byte with its length.
pub fn run(mut input: &[u8]) {
    let (near, far) = UnixStream::pair().expect("a socket pair");
    let users = vec![Credentials::of(&near).expect("credentials").uid];
    let mut line = Line::new(near.try_clone().expect("a socket"), MESSAGE_LIMIT).expect("a line");
    for _ in 0..8 {
        let next = input.split_first().and_then(|(&n, rest)| rest.split_at_checked(n.into()));
        let Some((request, rest)) = next else { break };
        line.send(Route::Socket, request).expect("room in the socket");
        input = rest;
    }
    near.shutdown(Shutdown::Write).expect("a connected socket");
    let server = Memserver::new(Settings { users, memory: Size(SIZE as u64) });
    server.admit(far).expect("its own user")();
    while let Ok(reply) = line.receive(None) {
        match FORMAT.decode(&reply).expect("a reply") {
            Reply::Pages(bytes) => assert!(bytes.len() <= SIZE),
            Reply::Changes { changes, .. } => assert!(changes.iter().all(|it| it.0 < SIZE / PAGE)),
            _ => {}
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let open = |form| Request::Open(Open { name: "a".into(), size: SIZE, form, again: None });
    let lock = |turn| Request::Lock { turn, since: 0 };
    let write = |changes| Request::Write { changes, unlock: true };
    let read = Request::Read { first: 1, count: 1 };
    let sealed = write(vec![Change(1, vec![0; SEAL])]);
    let framed = |request: &Request| {
        let bytes = FORMAT.encode(request);
        [vec![bytes.len().try_into().expect("a short request")], bytes].concat()
    };
    [
        [open(Form::VericryptBasic), lock(Turn::Awaited(None)), read, write(vec![])],
        [open(Form::Vericrypt), lock(Turn::Claimed(0)), sealed, lock(Turn::Claimed(1))],
    ]
    .map(|requests| requests.iter().flat_map(framed).collect())
    .into()
}
