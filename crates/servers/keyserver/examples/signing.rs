//! Signs with one key in this process and through a keyserver, by turns. `bench/keys` runs it.
//!
//! Usage: `signing KEY STUB CALLS ROUNDS SIGNATURES`. For each round it prints the microseconds that
//! one signature took here, and through the keyserver.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, fs};

use protocol::keys::{Client, Input, Sign, Stub};
use secret::{KeyKind, TlsKey};

/// Short turns, so that a change in the machine's speed reaches both alike.
const TURN: u32 = 10;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, key, stub, calls, rounds, signatures] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: signing KEY STUB CALLS ROUNDS SIGNATURES".into());
    };
    let (key, stub) = (TlsKey::read_all(&fs::read(key)?)?, Stub::parse(&fs::read(stub)?)?);
    let scheme = KeyKind::of(&stub.public_key).ok_or("an unknown kind of key")?.schemes()[0];
    let local = key[0].load()?.choose_scheme(&[scheme]).ok_or("the stub is of another key")?;
    let client = Client::connect(&stub.address, Duration::from_secs(10))?;
    let (mut client, id) = (client.with_routing(calls.parse()?), stub.id());
    let message = [&[b' '; 64][..], b"TLS 1.3, server CertificateVerify\0", &[9; 32]].concat();
    // AWS-LC seeds its generator on first use.
    local.sign(&message)?;
    let turns = signatures.parse::<u32>()?.div_ceil(TURN);
    for _ in 0..rounds.parse()? {
        let (mut here, mut there) = (Duration::ZERO, Duration::ZERO);
        for _ in 0..turns {
            let start = Instant::now();
            (0..TURN).try_for_each(|_| local.sign(&message).map(drop))?;
            let middle = Instant::now();
            for _ in 0..TURN {
                let input = Input::Message(message.clone().into());
                client.call(&Sign { key: id, scheme: scheme.into(), input, pass: None })?;
            }
            (here, there) = (here + (middle - start), there + middle.elapsed());
        }
        let each = |all: Duration| all.as_secs_f64() * 1e6 / f64::from(turns * TURN);
        println!("{} {}", each(here), each(there));
    }
    Ok(())
}
