//! A Roughtime packet, as a request to our server and as a reply to our client.

use clock::Time;
use roughtime::{Query, Server};
use secret::{Key, Secret};

const NOW: Time = Time::from_secs(2_000_000_000);

fn pair() -> (Server, Query) {
    let server = Server::new(&Key::try_from(Secret::new(vec![1; 32])).expect("a key has 32 bytes"));
    let query = Query::new(server.public_key(), [2; 32]);
    (server, query)
}

pub fn run(input: &[u8]) {
    let (mut server, query) = pair();
    if let Some(reply) = server.answer(input, NOW) {
        assert!(reply.len() < input.len());
        assert_eq!(query.check(&reply).is_ok(), input == query.packet());
    }
    if let Ok(signed) = query.check(input) {
        assert_eq!(signed.earliest.as_secs(), NOW.as_secs() - 3);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut server, query) = pair();
    let reply = server.answer(query.packet(), NOW).expect("the request is sound");
    vec![query.packet().to_vec(), reply]
}
