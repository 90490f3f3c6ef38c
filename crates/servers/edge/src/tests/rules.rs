use std::time::Duration;

use super::Rig;
use super::origin::Origin;

#[test]
fn a_denial_and_a_redirect_come_before_the_cache_and_the_origin() {
    let rig = Rig::start();
    assert_eq!(rig.get("/bytes/1").status, 200);
    rig.set_rules(
        "[[rule]]\nresponse_headers.set.x-always = 'yes'
        [[rule]]\nmatch = { path = '/bytes/*', client = '127.0.0.0/8' }\ndeny = true
        [[rule]]\nmatch.path = '/old'\nredirect = '/new'\nstatus = 308",
    );
    for (path, status) in
        [("/bytes/1", 403), ("//%62ytes/1", 403), ("/x/../bytes/1", 400), ("/old", 308)]
    {
        let reply = rig.get(path);
        assert_eq!(reply.status, status, "{path}");
        assert!(reply.field("cache-status").starts_with("phoenix"));
        assert!(status == 400 || reply.field("x-always") == "yes");
    }
    assert_eq!((rig.get("/old").field("location"), rig.origin.requests()), ("/new", 1));
    assert_eq!(rig.metric("cache_requests_total", "none"), 5.0);
}

#[test]
fn header_rules_have_the_last_word_both_ways_and_on_hits() {
    let rig = Rig::start();
    rig.set_rules(
        "[[rule]]
        request_headers = { remove = ['x-real-ip', 'x-role'], set.x-forwarded-proto = 'owner' }
        response_headers = { remove = 'cache-control', add.x-added = 'once' }",
    );
    let mut client = rig.connect("a.test");
    let seen = client.ask("GET /echo", "X-Role: admin\r\n").reply();
    assert!(
        seen.text().contains("x-forwarded-proto: owner\n")
            && seen.text().contains("x-forwarded-for")
    );
    assert!(!seen.text().contains("x-real-ip") && !seen.text().contains("admin"));
    for is_hit in [false, true] {
        let reply = client.get("/bytes/1");
        assert_eq!((reply.is_hit(), reply.field("cache-control")), (is_hit, ""));
        assert_eq!(reply.headers.get_all("x-added").iter().count(), 1);
    }
}

#[test]
fn cache_rules_set_lifetime_bypass_and_key() {
    let rig = Rig::start();
    rig.set_rules(
        "[[rule]]\nttl = '1h'\ncache_key.ignore_query = 'utm_*'
        [[rule]]\nmatch.cookie = 'logged_in_*'\ncache = 'bypass'",
    );
    let mut client = rig.connect("a.test");
    client.get("/bytes/1?utm_source=a");
    (rig.advance)(Duration::from_secs(3000));
    assert!(client.get("/bytes/1?utm_source=b").is_hit() && !client.get("/bytes/1?v=2").is_hit());
    assert!(!client.ask("GET /bytes/1", "Cookie: logged_in_7=1\r\n").reply().is_hit());
}

#[test]
fn a_rule_chooses_an_origin_whose_replies_no_other_visitor_gets() {
    let rig = Rig::start();
    let beta = Origin::start(rig.runtime.handle());
    let origin = format!("{{ url = 'http://{}', allow_plain = true }}", beta.address);
    rig.set_rules(&format!("[[rule]]\nmatch.cookie = 'beta'\norigin = {origin}"));
    let mut client = rig.connect("a.test");
    for is_hit in [false, true] {
        assert_eq!(client.ask("GET /bytes/1", "Cookie: beta=1\r\n").reply().is_hit(), is_hit);
        assert_eq!(client.get("/bytes/1").is_hit(), is_hit);
    }
    assert_eq!((beta.requests(), rig.origin.requests()), (1, 1));
}

#[test]
fn rules_set_the_body_size_and_the_timeouts_and_dress_the_errors() {
    let rig = Rig::start();
    rig.set_rules(
        "[[rule]]\nmax_body = '2B'\nerror_pages = { 401 = PAGE, 5xx = PAGE }
        [[rule]]\nmatch.path = '/upload'\nmax_body = '3B'
        [[rule]]\nmatch.path = '/held'\ntimeouts.response = '100ms'",
    );
    let post =
        |line| rig.connect("a.test").ask(line, "Content-Length: 3\r\n").send("abc").reply().status;
    assert_eq!(["POST /echo", "POST /upload"].map(post), [413, 200]);

    let [slow, unauthorized, missing] =
        ["/held", "/status/401", "/status/404"].map(|path| rig.get(path));
    assert_eq!((slow.status, slow.text()), (504, "the owner's page"));
    assert_eq!((unauthorized.status, unauthorized.text()), (401, "the owner's page"));
    let fields = ["www-authenticate", "etag", "content-type"].map(|name| unauthorized.field(name));
    assert_eq!(fields, ["Basic", "", "text/plain; charset=utf-8"]);
    assert_eq!(missing.text(), "the origin's page");
}

#[test]
fn a_rate_counts_hits_too_over_all_workers_and_says_how_long_to_wait() {
    let rig = Rig::with("workers = 2");
    rig.set_rules("[[rule]]\nmatch.path = '/bytes/*'\nrate = { requests = 2, per = '1m' }");
    let [mut first, mut second] = [(); 2].map(|()| rig.connect("a.test"));
    assert_eq!((first.get("/bytes/1").status, second.get("/bytes/1").status), (200, 200));
    let refused = first.get("/bytes/1");
    assert_eq!((refused.status, refused.field("retry-after")), (429, "30"));
    assert_eq!(first.get("/echo").status, 200);
    (rig.advance)(Duration::from_secs(30));
    assert_eq!((second.get("/bytes/1").status, second.get("/bytes/1").status), (200, 429));
}
