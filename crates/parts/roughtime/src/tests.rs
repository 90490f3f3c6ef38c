//! The client against our own server, honest and not.

use std::net::UdpSocket;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use clock::{Clock, Interval, Time};
use manifest::TimeTrust;
use roughenough_merkle::MerkleTree;
use roughenough_protocol::wire::ToFrame;
use secret::{Key, PublicKey};

use crate::query::VERSIONS;
use crate::quorum::{agree, ask};
use crate::{Follower, Query, ReplyError, Server, follow};

const NOW: Time = Time::from_secs(4_000_000_000);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

fn server_and_query() -> (Server, Query) {
    let server = Server::new(&Key::generate());
    let query = Query::new(server.public_key(), secret::random());
    (server, query)
}

fn holds(interval: Interval, time: Time) -> bool {
    (interval.earliest..=interval.latest).contains(&time)
        && interval.latest - interval.earliest < Duration::from_secs(15)
}

/// A server on loopback whose replies pass through `answer`.
fn listen(
    seed: &Key,
    mut answer: impl FnMut(&mut Server, &[u8]) -> Option<Vec<u8>> + Send + 'static,
) -> (PublicKey, String) {
    let (mut server, socket) = (Server::new(seed), UdpSocket::bind("127.0.0.1:0").unwrap());
    let place = (server.public_key(), socket.local_addr().unwrap().to_string());
    thread::spawn(move || {
        let mut packet = [0; 2048];
        while let Ok((length, client)) = socket.recv_from(&mut packet) {
            answer(&mut server, &packet[..length]).map(|reply| socket.send_to(&reply, client));
        }
    });
    place
}

fn saying(time: Time) -> (PublicKey, String) {
    listen(&Key::generate(), move |server, packet| server.answer(packet, time))
}

fn trusting(servers: &[(PublicKey, String)]) -> TimeTrust {
    TimeTrust::new(servers.iter().map(|server| server.0).collect(), None).unwrap()
}

#[test]
fn a_server_answers_whatever_its_clock_has_done_and_with_less_than_it_was_sent() {
    let (mut server, query) = server_and_query();
    for now in [NOW, NOW + YEAR, NOW - YEAR] {
        let reply = server.answer(query.packet(), now).unwrap();
        assert!(holds(query.check(&reply).unwrap(), now));
        assert!(reply.len() < query.packet().len() / 2);
    }
    let mut short = query.packet()[..600].to_vec();
    short[8..12].copy_from_slice(&588u32.to_le_bytes());
    assert_eq!(server.answer(&short, NOW), None);
    assert_eq!(server.answer(server_and_query().1.packet(), NOW), None);
}

#[test]
fn a_replayed_reply_is_refused_even_with_the_new_nonce_written_in() {
    let (mut server, _) = server_and_query();
    // No two bytes of a nonce are alike, so the search cannot begin in the signature before it.
    let nonces = [*b"abcdefghijklmnopqrstuvwxyz012345", *b"ABCDEFGHIJKLMNOPQRSTUVWXYZ6789+/"];
    let [old, new] = nonces.map(|nonce| Query::new(server.public_key(), nonce));
    let mut reply = server.answer(old.packet(), NOW).unwrap();
    assert_eq!(new.check(&reply), Err(ReplyError::Replayed));
    let at = reply.windows(32).position(|bytes| bytes == nonces[0]).unwrap();
    reply[at..at + 32].copy_from_slice(&nonces[1]);
    assert_eq!(new.check(&reply), Err(ReplyError::Replayed));
}

/// A reply to `query` from the middle of a batch, as busy servers send.
fn batched(server: &mut Server, query: &Query, version: usize, at: Time, radius: u32) -> Vec<u8> {
    let mut tree = MerkleTree::new();
    [b"a", b"b", query.packet(), b"d", b"e"].iter().for_each(|leaf| tree.push_leaf(leaf));
    let mut response = server.online(NOW).sign(VERSIONS[version], tree.compute_root(), at, radius);
    response.set_path(tree.get_paths(2));
    response.set_indx(2);
    response.as_frame_bytes().unwrap()
}

#[test]
fn a_reply_counts_only_from_the_named_key_within_its_delegation() {
    let (mut server, query) = server_and_query();
    let mut check =
        |version, at, radius| query.check(&batched(&mut server, &query, version, at, radius));
    assert!(holds(check(0, NOW, 3).unwrap(), NOW) && holds(check(1, NOW, 3).unwrap(), NOW));
    assert_eq!(check(0, NOW - YEAR, 3), Err(ReplyError::Undelegated));
    assert_eq!(check(0, NOW + YEAR, 3), Err(ReplyError::Undelegated));
    assert_eq!(check(0, NOW, 31), Err(ReplyError::Vague));
    let forged = batched(&mut server_and_query().0, &query, 0, NOW, 3);
    assert_eq!(query.check(&forged), Err(ReplyError::Forged));
}

#[test]
fn no_changed_bit_or_cut_changes_the_time() {
    let (mut server, query) = server_and_query();
    let reply = batched(&mut server, &query, 0, NOW, 3);
    let (truth, mut accepted) = (query.check(&reply).unwrap(), 0);
    for bit in 0..reply.len() * 8 {
        let mut changed = reply.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        accepted += query.check(&changed).map_or(0, |read| {
            assert_eq!(read, truth);
            1
        });
        assert!(query.check(&reply[..bit / 8]).is_err());
    }
    // The echo of the nonce is not signed. The whole request is, through the tree.
    assert_eq!(accepted, 32 * 8);
}

#[test]
fn a_lying_minority_never_moves_the_time_outside_an_honest_interval() {
    let interval = |from: u64, to: u64| Interval {
        earliest: Time::from_secs(from),
        latest: Time::from_secs(to),
    };
    let honest = [interval(8, 12), interval(9, 14)];
    for (from, to) in (0..24).flat_map(|from| (from..24).map(move |to| (from, to))) {
        let agreed = agree(&[honest[0], interval(from, to), honest[1]], 2).unwrap();
        assert!((8..=9).contains(&agreed.earliest.as_secs()));
        assert!((12..=14).contains(&agreed.latest.as_secs()));
        // Nor when the host drops one honest reply.
        if let Some(agreed) = agree(&[honest[0], interval(from, to)], 2) {
            assert!(agreed.earliest >= honest[0].earliest && agreed.latest <= honest[0].latest);
        }
    }
}

#[test]
fn a_majority_decides_and_one_server_may_lie_or_be_silent() {
    let lossy = {
        let mut first = true;
        listen(&Key::generate(), move |server, packet| {
            server.answer(packet, NOW).filter(|_| !std::mem::take(&mut first))
        })
    };
    for odd in [saying(NOW - YEAR), listen(&Key::generate(), |_, _| None)] {
        let servers = [odd, saying(NOW), lossy.clone()];
        assert!(holds(ask(&trusting(&servers), &servers).unwrap(), NOW));
    }
    let split = [saying(NOW - YEAR), saying(NOW), saying(NOW + YEAR)];
    let error = ask(&trusting(&split), &split).unwrap_err().to_string();
    assert!(error.contains("2 of 3") && error.contains(&format!("says {NOW}")), "{error}");
}

#[test]
fn the_host_gets_no_votes_by_listing_more_addresses_or_keys() {
    let seed = Key::generate();
    let liar = || listen(&seed, |server, packet| server.answer(packet, NOW - YEAR));
    let trust = trusting(&[liar(), saying(NOW), saying(NOW)]);
    assert!(ask(&trust, &[liar(), liar(), saying(NOW - YEAR)]).is_err());
}

#[test]
fn work_ends_when_replies_are_only_replayed_and_goes_on_when_they_are_fresh() {
    let (replaying, lines) = (Arc::new(Mutex::new(true)), Arc::new(Mutex::new(String::new())));
    let (switch, log, mut first) = (replaying.clone(), lines.clone(), None);
    let servers = vec![listen(&Key::generate(), move |server, packet| {
        let fresh = server.answer(packet, Clock::host().now())?;
        Some(if *switch.lock().unwrap() { first.get_or_insert(fresh).clone() } else { fresh })
    })];
    let follower = Follower {
        trust: trusting(&servers),
        work: 1000,
        addresses: Box::new(move || servers.clone()),
        log: Box::new(move |line| log.lock().unwrap().push_str(line)),
    };
    let clock = follow(follower, 1).unwrap();
    assert!((0..1000).all(|_| clock.spend().is_ok()));
    let logged = |words| lines.lock().unwrap().contains(words).then_some(());
    fixtures::eventually("the complaint", || logged("answers another request"));
    assert!(clock.spend().is_err());
    *replaying.lock().unwrap() = false;
    fixtures::eventually("signed time", || clock.spend().ok());
}

#[test]
fn over_tcp_a_server_is_heard_and_a_packet_that_claims_too_much_is_not_awaited() {
    let listen = || {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        (format!("tcp://{}", listener.local_addr().unwrap()), listener)
    };
    let (server, (address, listener)) = (Server::new(&Key::generate()), listen());
    let mut servers = [(server.public_key(), address)];
    thread::spawn(move || server.serve_tcp(&listener, &Clock::host()));
    let before = Clock::host().now();
    let signed = ask(&trusting(&servers), &servers).unwrap();
    assert!(before <= signed.latest && signed.earliest <= Clock::host().now());

    let (address, listener) = listen();
    servers[0].1 = address;
    let liar = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        std::io::Write::write_all(&mut stream, b"ROUGHTIM\0\0\x01\0").map(|()| stream)
    });
    let error = ask(&trusting(&servers), &servers).unwrap_err().to_string();
    assert!(error.contains("too long") && liar.join().is_ok(), "{error}");
}
