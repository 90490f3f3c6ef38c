//! A local caller's calls to a keyserver, each behind two bytes of length. Every one is answered.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use channel::Call;
use clock::Clock;
use keyserver::lone::{Caller, Connection, Keys};
use notation::Format;
use protocol::keys::session::{Close, Derive, Finished, Open, Seal, SessionId, Side, Start};
use protocol::keys::{Address, Claim, Input, KeyId, List, Principal, Rules, Sign};
use secret::{Key, Secret};

static KEYS: LazyLock<(Arc<Keys>, KeyId)> = LazyLock::new(|| {
    let keys = Keys::new(Address::new(Path::new("/socket")), Clock::host(), None);
    let key = Key::try_from(Secret::new(vec![7; 32])).expect("32 bytes").to_p256_pkcs8();
    let rules = Rules { callers: vec![Principal::User(1)], ..Rules::default() };
    let id = keys.hold(&key.into(), rules).expect("it is in range").id();
    (keys, id)
});

pub fn run(mut input: &[u8]) {
    let mut connection = Connection::new(KEYS.0.clone(), Caller { user: 1, groups: Vec::new() });
    while let Some((length, rest)) = input.split_first_chunk() {
        let (call, mut reply);
        (call, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*length).into()));
        reply = Vec::new();
        connection.answer(call, &mut reply);
        assert!(!reply.is_empty());
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (key, session, side) = (KEYS.1, SessionId(1), Side::Server);
    let bytes = |length| vec![9; length].into();
    let exchange = [&[9; 64][..], &[3, 0, 29, 32], &[9; 32]].concat();
    let sign = Sign { key, scheme: 0x0403, input: Input::Message(exchange.into()), pass: None };
    let derive = Derive {
        session,
        suite: 0xc02b,
        peer_share: bytes(32),
        client_random: [1; 32],
        server_random: [2; 32],
        session_hash: Some(bytes(32)),
    };
    let tls = [
        framed(&Start { key, side, group: 29, pass: None }),
        framed(&derive),
        framed(&Finished { session, side, transcript_hash: bytes(32) }),
        framed(&Seal { session, content_type: 23, plaintext: bytes(5) }),
        framed(&Open { session, content_type: 23, fragment: bytes(29) }),
        framed(&Close(session)),
    ];
    vec![[framed(&List), framed(&Claim(key)), framed(&sign)].concat(), tls.concat()]
}

fn framed<C: Call>(call: &C) -> Vec<u8> {
    let body = Format::new("message", C::VERSION).encode(call);
    let [method, ..] = C::METHOD.len().to_le_bytes();
    let [low, high, ..] = (1 + C::METHOD.len() + body.len()).to_le_bytes();
    [&[high, low, method], C::METHOD.as_bytes(), &body].concat()
}
