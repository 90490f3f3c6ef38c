//! The firewall, from the owner's rule files to the visitor's block page and the owner's log.

use std::fs;
use std::path::Path;
use std::thread;

use fixtures::eventually;
use serde_json::{Value, json};

use crate::harness::{
    Gate, Http, Message, Origin, Phoenix, Request, Setup, assert_contains, canary, files_under,
    noise, site,
};

const RULES: &str = r#"
    SecRule ARGS|REQUEST_COOKIES|REQUEST_HEADERS:X-Note|FILES|XML:/* "@pmFromFile words.data" \
        "id:10,phase:2,deny,t:lowercase,msg:'A bad word'"
    SecRule REQUEST_HEADERS:Host "!@beginsWith localhost" "id:11,phase:1,deny,status:409"
    SecRule &REQUEST_HEADERS:Host "!@eq 1" "id:12,phase:1,deny,status:409"
    SecRule ARGS:old "@streq 1" "id:13,redirect:/new"
    SecRule RESPONSE_HEADERS:X-Debug "@rx ." "id:14,phase:3,deny,status:502"
    SecRule RESPONSE_BODY "@contains stack trace" "id:15,phase:4,deny,status:502"
"#;
const WAF: &str = "waf = { rules = '*.conf' }\n";
const FORM: &str = "application/x-www-form-urlencoded";

fn setup(more_rules: &str) -> Setup {
    let setup = Setup::new();
    setup.write("rules.conf", format!("{RULES}\n{more_rules}\n")).write("words.data", "evil\n");
    setup
}

fn guarded(origin: &Origin, more_rules: &str) -> Phoenix {
    setup(more_rules).up(&(site("localhost", origin) + WAF))
}

fn cacheable() -> Origin {
    Origin::start(|x| x.reply(200, &["cache-control: max-age=600"], "hello"))
}

fn post(content_type: &str, body: impl AsRef<[u8]>) -> Request {
    Request::post("/", body).header("content-type", content_type)
}

fn upload(name: &str, content: &[u8]) -> Request {
    let head = format!(
        "--part\r\nContent-Disposition: form-data; name=\"f\"; filename=\"{name}\"\r\n\r\n"
    );
    post(
        "multipart/form-data; boundary=\"part\"",
        [head.as_bytes(), content, b"\r\n--part--\r\n"].concat(),
    )
}

fn logged(phoenix: &Phoenix, count: usize) -> Vec<Value> {
    eventually("the log's entries", || {
        let text = phoenix.setup.run(&["site", "logs", "localhost", "--state", "state"]).success();
        let entries: Vec<Value> =
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        (entries.len() >= count).then_some(entries)
    })
}

#[test]
fn a_blocked_request_never_reaches_the_origin() {
    let origin = cacheable();
    let phoenix = guarded(&origin, "");
    for http in Http::BOTH {
        for request in [
            Request::get("/?q=%45vil"),
            Request::get("/").header("cookie", "a=1").header("cookie", "b=evil"),
            post(FORM, "a=1&b=evil"),
            post(FORM, format!("a={}evil", "x".repeat(300_000))),
            post("application/json", r#"{"a":[{"b":"ev\u0069l"}]}"#),
            post("text/xml", "<a>e<b>&#118;</b>il</a>"),
            upload("evil.txt", b"x"),
        ] {
            assert_eq!(phoenix.client().connect(http).send(request).status(), 403, "{http:?}");
        }
        let moved = phoenix.client().connect(http).get("/?old=1");
        assert_eq!((moved.status(), moved.header("location")), (302, Some("/new")));
    }
    let mut wire = phoenix.client().wire(Http::H1);
    wire.send(format!("POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM}\r\nTransfer-Encoding: chunked\r\n\r\n"));
    assert_eq!(wire.send_chunk("a=ev").send_chunk("il").send_chunk("").response().status(), 403);
    assert_eq!(origin.connections(), 0);
}

#[test]
fn what_passes_reaches_the_origin_unchanged_and_rules_see_the_authority_as_host() {
    let origin = cacheable();
    let phoenix = guarded(&origin, "");
    let content = noise(2 << 20);
    for http in Http::BOTH {
        let mut connection = phoenix.client().connect(http);
        assert_eq!(connection.send(post(FORM, "a=%20b")).ok(), "hello");
        assert_eq!(origin.last().text(), "a=%20b");
        assert_eq!(connection.send(upload("photo.jpg", &content)).ok(), "hello");
        assert!(origin.last().body.ends_with(&[&content[..], b"\r\n--part--\r\n"].concat()));
    }
}

#[test]
fn a_hit_is_screened_like_a_miss() {
    let origin = cacheable();
    let phoenix = guarded(&origin, "");
    phoenix.get("/").ok();
    for http in Http::BOTH {
        let mut connection = phoenix.client().connect(http);
        assert_eq!(connection.send(Request::get("/").header("x-note", "evil")).status(), 403);
        assert!(connection.send(Request::get("/").header("x-note", "fine")).is_hit());
    }
}

#[test]
fn a_blocked_response_is_neither_sent_nor_stored_and_new_rules_see_old_replies() {
    let origin = Origin::start(|x| {
        let mut headers =
            vec!["cache-control: max-age=600", "content-type: text/html; charset=utf-8"];
        headers.extend((x.request.target() == "/debug").then_some("x-debug: 1"));
        let body = match x.request.target() {
            "/leak" => "a stack trace".into(),
            "/long" => "0123456789".repeat(100_000),
            _ => "a secret".into(),
        };
        x.reply(200, &headers, body);
    });
    let phoenix = guarded(&origin, "");
    for http in Http::BOTH {
        for path in ["/leak", "/debug"] {
            let response = phoenix.client().connect(http).get(path);
            assert!(
                response.status() == 502
                    && !response.text().contains("trace")
                    && response.header("x-debug").is_none()
            );
        }
        assert_eq!(phoenix.client().connect(http).get("/long").ok(), "0123456789".repeat(100_000));
    }
    phoenix.get("/").ok();
    assert!(phoenix.get("/").is_hit());
    phoenix
        .setup
        .write("words.data", "other\n")
        .write("z.conf", "SecRule RESPONSE_BODY secret id:20,phase:4,deny");
    assert!(phoenix.reload(&(site("localhost", &origin) + WAF)));
    assert_eq!(phoenix.get("/").status(), 403);
}

#[test]
fn each_match_is_in_the_owners_log_under_the_id_on_the_block_page_and_the_host_sees_none() {
    let (origin, word) = (cacheable(), canary());
    let waf = "waf = { rules = '*.conf', mode = 'detect', block = [10] }\n";
    let mut phoenix = setup("").up(&(site("localhost", &origin) + waf));
    assert_eq!(phoenix.get("/?old=1").ok(), "hello");
    let page = phoenix.client().connect(Http::H2).get(&format!("/a?{word}=evil%22%0a"));
    let id = page.header("phoenix-request-id").unwrap();
    assert!(page.status() == 403 && page.text().contains(id) && !page.text().contains(&word));

    let entries = logged(&phoenix, 2);
    let entry = |rule: u32| entries.iter().find(|entry| entry["rule"] == rule).unwrap();
    assert_eq!(entry(13)["blocked"], false);
    let fields =
        ["request_id", "blocked", "variables", "message", "host"].map(|name| &entry(10)[name]);
    assert_eq!(
        json!(fields),
        json!([id, true, [format!("ARGS:{word}")], "A bad word", "localhost"])
    );
    assert!(entry(10)["place"].as_str().unwrap().ends_with("rules.conf:2"));

    phoenix.stop();
    let mut seen = phoenix.stdout() + &phoenix.stderr();
    for file in files_under(&phoenix.setup.state()) {
        seen += &String::from_utf8_lossy(&fs::read(file).unwrap_or_default());
    }
    assert!(!seen.contains(&word) && !seen.contains("A bad word"));
}

#[test]
fn each_limit_has_its_status_and_reason() {
    let origin = cacheable();
    let limits = "SecRequestBodyLimit 5000\nSecArgumentsLimit 5\nSecRequestBodyJsonDepthLimit 3\nSecRule ARGS:slow ^(a+)+\\1$ id:20";
    let phoenix = guarded(&origin, limits);
    for http in Http::BOTH {
        for (request, status, reason) in [
            (upload("a.txt", &[b'x'; 6000]), 413, "larger"),
            (post(FORM, "a&b&c&d&e&f=evil"), 400, "more arguments"),
            (post("application/json", "[[[[1]]]]"), 400, "nested"),
            (
                post("text/xml", "<!DOCTYPE a [<!ENTITY e SYSTEM 'words.data'>]><a>&e;</a>"),
                400,
                "entities",
            ),
            (Request::get(&format!("/?slow={}b", "a".repeat(60))), 422, "more work"),
        ] {
            let response = phoenix.client().connect(http).send(request);
            assert_eq!(response.status(), status);
            assert_contains(&response.text(), reason);
        }
    }
    let mut wire = phoenix.client().wire(Http::H1);
    wire.send(format!("POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM}\r\nTransfer-Encoding: chunked\r\n\r\n"));
    assert_eq!(wire.send_chunk("x".repeat(6000)).response().status(), 413);
    assert_eq!(origin.connections(), 0);
}

#[test]
fn a_body_of_which_only_the_start_is_inspected_arrives_whole() {
    let origin = cacheable();
    let phoenix =
        guarded(&origin, "SecRequestBodyLimit 1000\nSecRequestBodyLimitAction ProcessPartial");
    let body = format!("a={}", "0123456789".repeat(50_000));
    for http in Http::BOTH {
        phoenix.client().connect(http).send(post(FORM, &body)).ok();
        assert_eq!(origin.last().text(), body);
        assert_eq!(
            phoenix.client().connect(http).send(post(FORM, format!("b=evil&{body}"))).status(),
            403
        );
    }
}

#[test]
fn an_event_stream_and_a_websocket_have_their_headers_inspected_and_then_stream() {
    let gate = Gate::default();
    let held = gate.clone();
    let origin = Origin::start(move |x| {
        if x.request.header("upgrade").is_some() {
            x.wire.send("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
            let ping = x.wire.try_bytes(4).unwrap();
            x.wire.send(ping);
            x.close = true;
        } else {
            x.head(200, &["content-type: text/event-stream", "transfer-encoding: chunked"]);
            x.wire.send_chunk("data: 1\n\n");
            held.wait();
            x.wire.send_chunk("");
        }
    });
    let phoenix = guarded(&origin, "SecResponseBodyMimeType text/event-stream");
    for http in Http::BOTH {
        let mut connection = phoenix.client().connect(http);
        let mut events =
            connection.try_start(Request::get("/").header("cache-control", "no-store")).unwrap();
        assert_eq!(events.try_piece().unwrap().unwrap(), "data: 1\n\n");
    }
    gate.open();
    let open = |note: &str| {
        let mut wire = phoenix.client().wire(Http::H1);
        wire.send(format!("GET / HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\nX-Note: {note}\r\n\r\n"));
        (wire.try_head().unwrap().status(), wire)
    };
    assert_eq!(open("evil").0, 403);
    let (status, mut wire) = open("fine");
    assert_eq!((status, wire.send("ping").try_bytes(4).unwrap()), (101, b"ping".into()));
}

#[test]
fn one_sites_slow_rules_do_not_hold_up_the_worker() {
    let origin = cacheable();
    // The first rule tells the test that the inspection has begun, and the second takes seconds.
    let slow = "SecAction id:20,phase:1,log\nSecRule ARGS:slow ^(a+)+\\1$ id:21";
    let sites = site("localhost", &origin) + WAF + &site("other.test", &origin);
    let phoenix = setup(slow).up(&sites);
    let (client, other) = (phoenix.client(), phoenix.visitor("other.test"));
    let request = post(FORM, format!("slow={}b", "a".repeat(150_000)));
    let heavy = thread::spawn(move || client.connect(Http::H1).send(request));

    logged(&phoenix, 1);
    // New connections, so that each worker gets some.
    (0..8).for_each(|_| assert_eq!(other.get("/").ok(), "hello"));
    assert!(!cfg!(debug_assertions) || !heavy.is_finished());
    assert_eq!(heavy.join().map(|response: Message| response.status()).unwrap(), 422);
}

#[test]
fn the_preset_finds_the_systems_core_rule_set() {
    if !Path::new("/usr/share/modsecurity-crs").exists() {
        return fixtures::skip("modsecurity-crs is not installed");
    }
    let (origin, setup) = (cacheable(), Setup::new());
    setup.write("own.conf", "SecRuleUpdateTargetByTag attack-sqli !ARGS:query");
    let phoenix =
        setup.up(&(site("localhost", &origin) + "waf = { preset = 'crs', rules = 'own.conf' }\n"));
    for http in Http::BOTH {
        let status = |request: Request| {
            phoenix.client().connect(http).send(request.header("user-agent", "test")).status()
        };
        assert_eq!(status(Request::get("/?q=garden+tools")), 200);
        assert_eq!(status(upload("photo.jpg", b"x")), 200);
        assert_eq!(status(Request::get("/?q=1'+or+'1'='1")), 403);
        assert_eq!(status(Request::get("/?query=1'+or+'1'='1")), 200);
        assert_eq!(status(post("application/json", r#"{"a":"<script>f()</script>"}"#)), 403);
    }
}

#[test]
fn a_bad_rule_is_reported_with_its_file_and_line_and_a_reload_keeps_the_old_ones() {
    let origin = cacheable();
    let phoenix = guarded(&origin, "");
    phoenix
        .setup
        .write("z.conf", "SecAuditLog audit.log\nSecRule ARGS \"@inspectFile scan\" id:30");
    assert_contains(
        &phoenix.setup.run(&["check", "phoenix.toml"]).failure(2),
        "z.conf:2: the operator @inspectFile",
    );
    assert!(!phoenix.reload(&(site("localhost", &origin) + WAF)));
    assert_eq!(phoenix.get("/?q=evil").status(), 403);
    phoenix.setup.write("z.conf", "SecAuditLog audit.log");
    assert_contains(
        &phoenix.setup.run(&["check", "phoenix.toml"]).stderr,
        "warning: z.conf:1: SecAuditLog has no effect",
    );
}

#[test]
fn waf_test_explains_a_request_and_its_exclusions_let_it_through() {
    let setup = Setup::new();
    let rules = r#"SecRule ARGS "@contains evil" "id:1,msg:'A bad word',setvar:tx.score=+5"
                   SecRule &REQUEST_HEADERS:Accept "@eq 0" "id:2,setvar:tx.score=+1"
                   SecRule TX:score "@ge 5" "id:3,deny""#;
    setup.write("rules.conf", rules).write("good", "GET /?q=fine HTTP/1.1\nAccept: */*\n");
    setup.write("bad", "GET /?q=evil&a%22%7C%0Ab=evil HTTP/1.1\r\nHost: a\r\n\r\n");
    setup.write("other", "GET /?r=evil HTTP/1.1\n");
    let verdicts = || -> Vec<Value> {
        let text = setup
            .run(&["waf", "test", "--json", "--rules", "*.conf", "bad", "good", "other"])
            .success();
        text.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .map(|v| json!([v["matched"], v["status"]]))
            .collect()
    };
    assert_eq!(json!(verdicts()), json!([[[1, 2, 3], 403], [[], null], [[1, 2, 3], 403]]));

    let text = setup.run(&["waf", "test", "--rules", "*.conf", "bad"]).success();
    assert_contains(&text, "bad: blocked with 403\n  1 A bad word\n      ARGS:q = evil\n");
    setup.write("z.conf", text.split_once("whole site:").unwrap().1);
    assert_eq!(json!(verdicts()), json!([[[], null], [[], null], [[1, 3], 403]]));
}
