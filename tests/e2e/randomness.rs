//! A host that fixes what the kernel's random source returns.

use std::collections::HashSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use fixtures::Ca;
use rustls::ClientConnection;
use secret::Certificate;

use crate::harness::{Http, LyingHost, Phoenix, Setup, run};

/// The random and the extensions of the ServerHello. All that varies in those is the key share.
fn server_hello(phoenix: &Phoenix, client_hello: &[u8]) -> [Vec<u8>; 2] {
    let mut socket = TcpStream::connect(phoenix.address).unwrap();
    socket.set_read_timeout(Some(fixtures::PATIENCE)).unwrap();
    socket.write_all(client_hello).unwrap();
    let mut head = [0; 5];
    socket.read_exact(&mut head).unwrap();
    let mut record = vec![0; u16::from_be_bytes([head[3], head[4]]).into()];
    socket.read_exact(&mut record).unwrap();
    assert_eq!((head[0], record[0]), (22, 2));
    [record[6..38].to_vec(), record[38..].to_vec()]
}

#[test]
fn with_the_kernels_randomness_fixed_two_runs_make_different_keys_and_tls_randoms() {
    let folder = Setup::new();
    let host = LyingHost::new(&folder);
    host.fix_randomness();
    let mut head = host.under(&folder).program("head");
    assert_eq!(run(head.args(["-c4", "/dev/urandom"])).success(), "\0\0\0\0");

    // Both runs get the very same bytes.
    let mut client_hello = Vec::new();
    let (config, name) = (Ca::generate().client_config(), "localhost".try_into().unwrap());
    ClientConnection::new(config.into(), name).unwrap().write_tls(&mut client_hello).unwrap();

    let mut seen = HashSet::new();
    for _ in 0..2 {
        let phoenix = host.under(&Setup::new()).up_with(&["--listen", "127.0.0.1:0"]);
        let public_key =
            |file: &[u8]| Certificate::read_all(file).unwrap()[0].public_key().to_vec();
        let kept = |name| fs::read(phoenix.setup.state().join(name)).unwrap();
        let mut made = server_hello(&phoenix, &client_hello).to_vec();
        made.extend(["owner/owner.key", "owner/sim.key", "owner/time.key"].map(kept));
        made.extend([public_key(&kept("ca.pem")), public_key(&phoenix.client().certificate())]);
        assert!(made.into_iter().all(|value| seen.insert(value)));
        phoenix.client().connect(Http::H2).get("/").ok();
    }
    assert!(host.has_lied_about_chance());
}

/// This is why hardware needs RDRAND, and it shows that the host here really has all else in hand.
#[test]
fn rdrand_alone_keeps_keys_apart_and_without_it_the_host_decides_them() {
    if let Err(cause) = conclave::check_randomness() {
        return fixtures::skip(&cause);
    }
    let folder = Setup::new();
    let host = LyingHost::new(&folder);
    host.fix_randomness();
    host.turn_off_jitter();
    let key = |cpu_mask: &str| {
        let setup = host.under(&Setup::new()).env("OPENSSL_ia32cap", cpu_mask);
        let command = setup.command(&["timeserver", "--state", "state", "--listen", "127.0.0.1:0"]);
        Phoenix::start(&setup, command).line_after("key = ")
    };
    let (all, no_rdrand) = ("~0x0", "~0x4000000000000000");
    assert_ne!(key(all), key(all));
    assert_eq!(key(no_rdrand), key(no_rdrand));
}
