//! Promises 1, 2 and 3: the test plays the host, and looks through all that a host can reach.

use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use fixtures::{Ca, KeyType, Leaf};
use rustls::version::{TLS12, TLS13};

use crate::harness::{
    Haystack, Http, Origin, Phoenix, Request, Setup, assert_contains, canary, files_under, site,
};

/// The contents of the DER values that follow each other in `der`.
fn der_values(mut der: &[u8]) -> Vec<&[u8]> {
    let mut values = Vec::new();
    while let [_tag, first, rest @ ..] = der {
        let (length, rest) = match usize::from(*first) {
            short @ ..0x80 => (short, rest),
            long => {
                let (digits, rest) = rest.split_at(long - 0x80);
                (digits.iter().fold(0, |sum, &digit| sum << 8 | usize::from(digit)), rest)
            }
        };
        values.push(&rest[..length]);
        der = &rest[length..];
    }
    values
}

/// A piece of each private number, as a file has it and as a big-number library does, and a line
/// of the PEM that holds private bytes.
pub(crate) fn traces_of(leaf: &Leaf, kind: KeyType) -> Vec<Vec<u8>> {
    let pkcs8 = der_values(der_values(leaf.key.secret_der())[0]);
    let inner = der_values(pkcs8[2])[0];
    let (numbers, pem_line) = match kind {
        KeyType::Ed25519 => (vec![inner], 1),
        KeyType::P256 | KeyType::P384 => (vec![der_values(inner)[1]], 2),
        // RFC 8017, A.1.2: all that follows the version, the modulus and the public exponent.
        _ => (der_values(inner).split_off(3), 12),
    };
    let mut traces = vec![leaf.key_pem.lines().nth(pem_line).unwrap().into()];
    for number in numbers {
        let piece = &number[number.len() - 24..];
        traces.extend([piece.to_vec(), piece.iter().rev().copied().collect()]);
    }
    traces
}

#[test]
fn after_traffic_no_private_key_is_in_the_edge_or_init_and_the_same_search_finds_it_in_the_keyserver()
 {
    if !fixtures::root("read a member's memory") {
        return;
    }
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    let kinds = [KeyType::P256, KeyType::P384, KeyType::Ed25519, KeyType::Rsa2048];
    let sites = kinds.map(|kind| {
        let domain = format!("{kind:?}.test").to_lowercase();
        let leaf = ca.issue(&[&domain], kind);
        (site(&domain, &origin) + &setup.write_leaf(&domain, &leaf), domain, traces_of(&leaf, kind))
    });
    let phoenix = setup.up(&sites.iter().map(|(table, ..)| table.as_str()).collect::<String>());
    let mut open = Vec::new();
    for (_, domain, _) in &sites {
        for (version, http) in [(&TLS12, Http::H1), (&TLS13, Http::H1), (&TLS13, Http::H2)] {
            let mut client = phoenix.visitor(domain).trusting(&ca.pem());
            client.versions = vec![version];
            let mut connection = client.connect(http);
            assert_eq!(connection.get("/").ok(), "hello");
            open.push(connection);
        }
    }

    let keys_in = |process| {
        let memory = Haystack::memory_of(process);
        let found =
            sites.iter().filter(|(.., traces)| traces.iter().any(|trace| memory.holds(trace)));
        found.map(|(_, domain, _)| domain.as_str()).collect::<Vec<_>>()
    };
    assert_eq!(keys_in(phoenix.member("keyserver")).len(), kinds.len());
    let edge = phoenix.member("edge");
    for process in [edge, edge.parent(), phoenix.member("provisioner").parent()] {
        assert_eq!(keys_in(process), [""; 0], "in the {:?}", process.role());
    }
}

#[derive(Debug, Default)]
struct SessionSecrets(Mutex<Vec<(String, Vec<u8>)>>);

impl rustls::KeyLog for SessionSecrets {
    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        self.0.lock().unwrap().push((label.to_owned(), secret.to_vec()));
    }
}

#[test]
fn session_secrets_and_plaintext_are_in_the_edge_and_in_no_other_process_or_file() {
    if !fixtures::root("read a member's memory") {
        return;
    }
    let [path, cookie, upload, page] = [(); 4].map(|()| canary());
    let body = page.clone();
    let origin = Origin::start(move |x| x.reply(200, &["cache-control: max-age=600"], &body));
    let phoenix = Phoenix::proxy(&origin);
    let secrets = Arc::new(SessionSecrets::default());
    let _open = [(&TLS12, Http::H1), (&TLS13, Http::H2)].map(|(version, http)| {
        let mut client = phoenix.client();
        client.versions = vec![version];
        client.key_log = Some(secrets.clone());
        let mut connection = client.connect(http);
        connection.send(Request::post("/form", &upload).header("cookie", &cookie)).ok();
        assert_eq!(connection.get(&format!("/{path}")).ok(), page);
        connection
    });
    let secrets = secrets.0.lock().unwrap().clone();

    let edge = phoenix.member("edge");
    let memory = Haystack::memory_of(edge);
    assert!(memory.holds(&page));
    for kept in ["CLIENT_RANDOM", "SERVER_TRAFFIC_SECRET_0"] {
        let (_, secret) = secrets.iter().find(|(label, _)| label == kept).unwrap();
        assert!(memory.holds(secret), "the search does not find {kept} even in the edge");
    }

    let others = phoenix.process().descendants().into_iter().chain([phoenix.process()]);
    let mut places: Vec<_> = others
        .filter(|process| *process != edge)
        .map(|process| (format!("{:?}", process.role()), Haystack::memory_of(process)))
        .collect();
    assert!(places.len() >= 5, "up, two inits, the keyserver and the provisioner");
    places.push(("the files".into(), Haystack::files(files_under(&phoenix.setup.path("")))));
    for (name, place) in places {
        for (label, secret) in &secrets {
            assert!(!place.holds(secret) && !place.holds(hex::encode(secret)), "{label} in {name}");
        }
        assert!(![&path, &cookie, &upload, &page].iter().any(|text| place.holds(text)), "{name}");
    }
}

#[test]
fn the_state_folder_holds_no_key_origin_or_domain_in_the_clear() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    let (domain, base) = (canary() + ".test", canary());
    let leaf = ca.issue(&[&domain], KeyType::Rsa2048);
    let table = format!("[[site]]\ndomains = '{domain}'\norigin = '{}/{base}'\n", origin.url());
    let mut phoenix = setup.up(&(table + &setup.write_leaf("site", &leaf)));
    phoenix.visitor(&domain).trusting(&ca.pem()).get("/").ok();
    let running = files_under(&setup.state());
    let owners = |path: &std::path::PathBuf| path.starts_with(setup.state().join("owner"));
    let hosts = || Haystack::files(files_under(&setup.state()).into_iter().filter(|p| !owners(p)));
    let before = hosts();
    phoenix.stop();

    let traces = traces_of(&leaf, KeyType::Rsa2048);
    assert!(Haystack::files([setup.path("site.key")]).holds(&traces[0]));
    assert!(running.iter().any(|path| !owners(path) && !path.ends_with("ca.pem")), "{running:?}");
    for disk in [before, hosts()] {
        assert!(!traces.iter().any(|trace| disk.holds(trace)), "the key");
        assert!(!disk.holds(&base), "the origin");
        assert!(!disk.holds(&domain), "the domain");
    }
    for path in running.iter().filter(|path| owners(path)) {
        let closed =
            |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o77 == 0;
        assert!(closed(path) && closed(path.parent().unwrap()), "{path:?} is open to others");
    }
}

#[test]
fn the_hosts_environment_reveals_and_redirects_nothing() {
    let (ca, decoy, plain) = (Ca::generate(), Origin::saying("decoy"), Origin::saying("plain"));
    let leaf = ca.issue(&["127.0.0.1"], KeyType::P256);
    let secure = Origin::options().tls(&leaf).start(|x| x.reply(200, &[], "secure"));
    let mut setup = Setup::new();
    setup.write("roots/ca.pem", ca.pem());
    for (name, file) in [
        ("SSLKEYLOGFILE", "keys.log"),
        ("SSL_CERT_FILE", "roots/ca.pem"),
        ("SSL_CERT_DIR", "roots"),
    ] {
        let path = setup.path(file);
        setup = setup.env(name, path.display());
    }
    for name in ["http_proxy", "https_proxy", "all_proxy"] {
        setup = setup.env(name, decoy.url()).env(&name.to_uppercase(), decoy.url());
    }
    let setup = setup.env("RUST_LOG", "trace").env("RUST_BACKTRACE", "full");
    let phoenix = setup.up(&format!(
        "{}{}{}origin_ca = 'roots/ca.pem'",
        site("plain.test", &plain),
        site("unpinned.test", &secure),
        site("pinned.test", &secure),
    ));

    let path = format!("/{}", canary());
    assert_eq!(phoenix.visitor("unpinned.test").get(&path).status(), 502);
    assert!(secure.requests().is_empty(), "the host's CA store was trusted");
    assert_eq!(phoenix.visitor("pinned.test").get(&path).ok(), "secure");
    assert_eq!(phoenix.visitor("plain.test").get(&path).ok(), "plain");
    assert_eq!(decoy.connections(), 0);
    assert!(!setup.path("keys.log").exists());
    assert!(!(phoenix.stdout() + &phoenix.stderr()).contains(&path));
}

#[test]
fn failed_requests_leave_nothing_of_themselves_in_the_hosts_log() {
    let word = canary();
    let garbage = format!("{word}\r\n\r\n");
    let origin = Origin::start(move |x| _ = x.wire.send(&garbage));
    let mut phoenix = Phoenix::proxy(&origin);
    for request in [
        format!("GET /{word} HTTP/1.1\r\nhost: localhost\r\ncookie: {word}\r\n\r\n"),
        format!("GET / HTTP/1.1\r\nhost: {word}.test\r\n\r\n"),
        format!("GET /{word} HTTP/1.1\r\n{word}\r\n\r\n"),
    ] {
        assert!(phoenix.client().wire(Http::H1).send(request).response().status() >= 400);
    }
    phoenix.stop();
    let output = phoenix.stdout() + &phoenix.stderr();
    assert!(!output.contains(&word), "{output}");
}

#[test]
fn members_have_no_environment_no_core_dumps_and_a_system_call_filter() {
    if !fixtures::root("read a member's environment") {
        return;
    }
    let phoenix = Setup::new().env("HOSTS", "word").up_with(&["--listen", "127.0.0.1:0"]);
    assert_contains(&phoenix.process().read("environ"), "HOSTS=word");
    for role in ["keyserver", "edge", "provisioner"] {
        let member = phoenix.member(role);
        assert_eq!(member.read("environ"), "", "{role}");
        let limits = member.read("limits");
        let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size")).unwrap();
        assert_eq!(core.split_whitespace().collect::<Vec<_>>(), ["0", "0", "bytes"], "{role}");
        assert_eq!(member.status("NoNewPrivs"), 1, "{role}");
        // The test itself may run under a container's filter.
        let filters = phoenix.process().status("Seccomp_filters");
        assert!(member.status("Seccomp_filters") > filters, "{role}");
    }
}

#[test]
fn a_plain_origin_off_this_machine_needs_the_owners_word() {
    let setup = Setup::new();
    let check = |origin: &str| {
        setup.write_config(&format!("[[site]]\ndomains = 'a.test'\norigin = {origin}"));
        setup.run(&["check", "phoenix.toml"])
    };
    assert_contains(&check("'http://origin.invalid'").failure(2), "allow_plain");
    check("{ url = 'http://origin.invalid', allow_plain = true }").success();
}
