//! Origins that are encrypted, dead, slow or rude.

use fixtures::{Ca, KeyType, eventually};

use crate::harness::{Exchange, Http, Origin, Phoenix, Request, Setup, closed_port, run, site};

#[test]
fn an_https_origin_needs_a_valid_certificate_for_its_name_from_the_sites_ca() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let cases = [
        ("good.test", ca.issue(&["127.0.0.1"], KeyType::P256), 200),
        ("misnamed.test", ca.issue(&["misnamed.test"], KeyType::P256), 502),
        ("expired.test", ca.issue_expired(&["127.0.0.1"]), 502),
        ("foreign.test", Ca::generate().issue(&["127.0.0.1"], KeyType::P256), 502),
    ]
    .map(|(domain, leaf, status)| {
        (domain, Origin::options().tls(&leaf).start(|x| x.reply(200, &[], "hello")), status)
    });
    let sites =
        cases.each_ref().map(|(domain, origin, _)| site(domain, origin) + "origin_ca = 'ca.pem'\n");
    let phoenix = setup.write("ca.pem", ca.pem()).up(&sites.concat());
    for (domain, origin, status) in cases {
        assert_eq!(phoenix.visitor(domain).get("/").status(), status, "{domain}");
        assert_eq!(origin.requests().len(), usize::from(status == 200), "{domain}");
    }
}

#[test]
fn an_origin_can_be_given_an_address_and_a_host_of_its_own() {
    let (setup, ca) = (Setup::new(), Ca::generate());
    let leaf = ca.issue(&["origin.invalid"], KeyType::P256);
    let origin = Origin::options().tls(&leaf).start(|x| x.reply(200, &[], "hello"));
    let phoenix = setup.write("ca.pem", ca.pem()).up(&format!(
        "[[site]]\ndomains = 'localhost'\norigin_ca = 'ca.pem'\n\
         origin = {{ url = 'https://origin.invalid', address = '{}', host = 'inner.test' }}",
        origin.address
    ));
    assert_eq!(phoenix.get("/").ok(), "hello");
    assert_eq!(origin.last().header("host"), Some("inner.test"));
}

#[test]
fn connections_to_the_origin_are_reused() {
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    for _ in 0..30 {
        phoenix.get("/").ok();
    }
    assert!(origin.connections() <= 4, "{}", origin.connections());
}

#[test]
fn a_dead_origin_gets_502_which_does_not_name_it() {
    let (address, _held) = closed_port();
    let phoenix =
        Setup::new().up(&format!("[[site]]\ndomains = 'localhost'\norigin = 'http://{address}'"));
    for http in Http::BOTH {
        let response = phoenix.client().connect(http).get("/");
        assert_eq!(response.status(), 502);
        assert!(!response.is_hit() && !response.text().contains(&address.to_string()));
    }
}

#[test]
fn a_silent_origin_gets_504() {
    let origin = Origin::start(|_| {});
    let phoenix = Phoenix::proxy_with(&origin, "timeouts = { response = '200ms' }");
    for http in Http::BOTH {
        assert_eq!(phoenix.client().connect(http).get("/").status(), 504);
    }
}

#[test]
fn an_origin_that_does_not_speak_http_gets_502() {
    let huge = format!("HTTP/1.1 200 OK\r\nx: {}\r\n\r\n", "x".repeat(2 << 20));
    let replies = [
        "",
        "SSH-2.0-OpenSSH\r\n",
        "HTTP/1.1 200 OK\r\ncut",
        "HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\ntransfer-encoding: gzip\r\n\r\na",
        &huge,
    ]
    .map(str::to_owned);
    let count = replies.len();
    let origin = Origin::start(move |x| {
        x.wire.send(&replies[x.request.target()[1..].parse::<usize>().unwrap()]);
        x.close = true;
    });
    let phoenix = Phoenix::proxy(&origin);
    for index in 0..count {
        assert_eq!(phoenix.get(&format!("/{index}")).status(), 502, "reply {index}");
    }
}

#[test]
fn a_body_that_is_cut_or_stalls_never_looks_whole_and_is_not_stored() {
    let origin = Origin::start(|x| {
        let chunked = x.request.target().contains("chunked");
        let framing = if chunked { "transfer-encoding: chunked" } else { "content-length: 100" };
        x.head(200, &["cache-control: max-age=600", framing]);
        x.wire.send_chunk("half");
        x.close = x.request.target().contains("cut");
    });
    let phoenix = Phoenix::proxy_with(&origin, "timeouts = { idle = '200ms' }");
    for path in ["/cut", "/cut-chunked", "/stalls", "/stalls-chunked"] {
        for http in Http::BOTH {
            let before = origin.requests().len();
            let outcome = phoenix.client().connect(http).try_send(Request::get(path));
            assert!(!outcome.is_ok_and(|response| response.status() < 500), "{path} {http:?}");
            assert!(origin.requests().len() > before, "{path} {http:?}");
        }
    }
}

#[test]
fn when_the_origin_closes_a_reused_connection_a_get_is_tried_again_and_a_post_is_not() {
    let origin = Origin::start(|x: &mut Exchange| match x.earlier {
        0 => x.reply(200, &[], "hello"),
        _ => x.close = true,
    });
    let phoenix = Phoenix::proxy(&origin);
    // One connection stays with one worker, and so with one pool.
    let mut connection = phoenix.client().connect(Http::H2);
    let seen = |path: &str| origin.requests().iter().filter(|seen| seen.target() == path).count();
    // A connection returns to the pool a moment after its reply, so a request may miss it.
    let retried = (0..20).any(|round| {
        let path = format!("/get/{round}");
        assert_eq!(connection.get(&path).ok(), "hello");
        seen(&path) > 1
    });
    let refused = (0..20).any(|round| {
        let path = format!("/post/{round}");
        let status = connection.send(Request::post(&path, "")).status();
        assert_eq!(seen(&path), 1);
        status == 502
    });
    assert!(retried && refused);
}

#[test]
fn names_are_looked_up_in_a_hosts_file_that_was_renamed_into_place_after_the_start() {
    let Some(mut unshare) = fixtures::tool("unshare") else { return };
    if run(unshare.args(["-Urm", "mount", "-t", "tmpfs", "none", "/etc"])).code != Some(0) {
        return fixtures::skip("it takes a user namespace to have an /etc of one's own");
    }
    let (setup, origin) = (Setup::new(), Origin::saying("hello"));
    let url = origin.url().replace("127.0.0.1", "origin.test");
    setup.write("etc/nsswitch.conf", "hosts: files\n").write("etc/hosts", "").write_config(
        &format!(
            "[[site]]\ndomains = 'localhost'\norigin = {{ url = '{url}', allow_plain = true }}"
        ),
    );
    let script = r#"mount --bind etc /etc && exec "$0" up --state state phoenix.toml"#;
    let mut command = setup.program("unshare");
    command.args(["-Urm", "sh", "-c", script, env!("CARGO_BIN_EXE_phoenix")]);
    let phoenix = Phoenix::start(&setup, command);
    assert_eq!(phoenix.get("/").status(), 502);

    setup.write("etc/hosts.new", "127.0.0.1 origin.test\n");
    std::fs::rename(setup.path("etc/hosts.new"), setup.path("etc/hosts")).unwrap();
    eventually("the new address", || (phoenix.get("/").status() == 200).then_some(()));
}
