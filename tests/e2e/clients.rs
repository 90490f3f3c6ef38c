//! Outside programs as visitors and judges. `tls` has those for `openssl s_client`.

use std::fs;

use crate::harness::{Origin, Phoenix, Setup, assert_contains, run};

#[test]
fn the_printed_curl_line_fetches_the_demo_site() {
    let Some(_) = fixtures::tool("curl") else { return };
    let setup = Setup::new();
    // The line must survive a shell, whatever the folder is called.
    let state = setup.path("it's my $state");
    let arguments = ["up", "--listen", "127.0.0.1:0", "--state", state.to_str().unwrap()];
    let phoenix = Phoenix::start(&setup, setup.command(&arguments));
    let line = format!("curl {}", phoenix.line_after("curl "));
    assert!(!line.contains(" -k") && !line.contains("--insecure"), "{line}");
    assert_contains(&run(setup.program("sh").args(["-c", &line])).success(), "Phoenix");
}

#[test]
fn the_printed_curl_line_reaches_a_domain_that_is_in_no_dns() {
    let Some(_) = fixtures::tool("curl") else { return };
    let origin = Origin::saying("the page");
    let arguments = ["--listen", "127.0.0.1:0", "--origin", &origin.url(), "--domain", "shop.test"];
    let phoenix = Setup::new().up_with(&arguments);
    let line = format!("curl {}", phoenix.line_after("curl "));
    assert_contains(&line, "127.0.0.1");
    assert_contains(&run(phoenix.setup.program("sh").args(["-c", &line])).success(), "the page");
}

#[test]
fn curl_downloads_and_uploads_over_each_version_of_http() {
    let origin = Origin::start(|x| x.reply(200, &[], format!("{} bytes", x.request.body.len())));
    let phoenix = Phoenix::proxy(&origin);
    // Large enough for curl to send `Expect: 100-continue`.
    phoenix.setup.write("upload", vec![b'x'; 2 << 20]);
    for (option, version) in [("--http1.0", "1"), ("--http1.1", "1.1"), ("--http2", "2")] {
        let Some(curl) = fixtures::tool("curl") else { return };
        let mut curl = phoenix.setup.program(curl.get_program());
        curl.args(["-sSf", option, "--cacert", "state/ca.pem", "--data-binary", "@upload"]);
        let output = run(curl.args(["-w", " over %{http_version}", &phoenix.url("/")])).success();
        assert_contains(&output, &format!("2097152 bytes over {version}"));
    }
}

#[test]
fn h2load_gets_every_reply_on_many_streams_at_once() {
    let Some(mut h2load) = fixtures::tool("h2load") else { return };
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy(&origin);
    h2load.args(["-n1000", "-c4", "-m25", &format!("--connect-to={}", phoenix.address)]);
    assert_contains(&run(h2load.arg(phoenix.url("/"))).success(), "status codes: 1000 2xx");
}

#[test]
fn chromium_trusts_the_local_ca_and_loads_a_page_and_its_script_over_http2() {
    let Some(mut certutil) = fixtures::tool("certutil") else { return };
    let origin = Origin::start(|x| match x.request.target() {
        "/" => x.reply(200, &["content-type: text/html"], "<body><script src=/a.js></script>"),
        _ => x.reply(
            200,
            &["content-type: text/javascript"],
            "const [page] = performance.getEntriesByType('navigation');
             document.body.append(`${page.nextHopProtocol}, secure: ${isSecureContext}`)",
        ),
    });
    let phoenix = Phoenix::proxy(&origin);
    // The browser's home is the scratch folder, so this is a trust store of the test's own.
    let store = phoenix.setup.path(".pki/nssdb");
    fs::create_dir_all(&store).unwrap();
    certutil.args([
        "-A",
        "-n",
        "test",
        "-t",
        "C,,",
        "-d",
        &format!("sql:{}", store.display()),
        "-i",
    ]);
    run(certutil.arg(phoenix.ca())).success();

    let Some(mut chromium) = phoenix.setup.chromium() else { return };
    assert_contains(&run(chromium.arg(phoenix.url("/"))).success(), "h2, secure: true");
}

#[test]
fn testssl_finds_nothing_of_medium_severity_but_the_local_ca() {
    let Some(testssl) = fixtures::tool("testssl") else { return };
    let phoenix = Phoenix::demo();
    let mut testssl = phoenix.setup.program(testssl.get_program());
    testssl.args(["--nodns", "none", "--ip", "127.0.0.1", "--warnings", "off", "--quiet"]);
    // All of the default run but the simulation of clients, which grades nothing.
    testssl.args(["-p", "-s", "-f", "-P", "-S", "-h", "-U", "--add-ca", "state/ca.pem"]);
    let output = run(testssl.args(["--jsonfile", "report.json", &phoenix.url("/")])).stdout;

    let report = fs::read(phoenix.setup.path("report.json")).unwrap();
    let findings: Vec<serde_json::Value> = serde_json::from_slice(&report).expect(&output);
    for id in ["TLS1_3", "cert_chain_of_trust", "heartbleed", "RC4"] {
        let good = findings.iter().any(|found| found["id"] == id && found["severity"] == "OK");
        assert!(good, "{id} was not found to be in order:\n{output}");
    }
    let serious = findings.iter().filter(|found| {
        let grave = ["MEDIUM", "HIGH", "CRITICAL", "FATAL"].iter().any(|s| found["severity"] == *s);
        // A local CA publishes no revocation list.
        grave && found["id"] != "cert_revocation"
    });
    assert_eq!(serious.map(ToString::to_string).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn h2spec_passes_at_least_144_cases() {
    let Some(h2spec) = fixtures::find_tool("h2spec") else {
        return fixtures::skip("h2spec is not on PATH, and scripts/test does not install it");
    };
    let phoenix = Setup::new().up_with(&["--listen", "127.0.0.1:0", "--domain", "127.0.0.1"]);
    let port = phoenix.address.port().to_string();
    let output =
        run(phoenix.setup.program(h2spec).args(["-t", "-k", "-h", "127.0.0.1", "-p", &port]))
            .stdout;
    let passed = output.rsplit_once(" passed").and_then(|(before, _)| before.rsplit(' ').next());
    assert!(passed.and_then(|count| count.parse().ok()) >= Some(144), "{output}");
}

#[test]
fn curl_sees_the_refusal_of_an_upload_that_it_is_still_sending() {
    let Some(curl) = fixtures::tool("curl") else { return };
    let origin = Origin::saying("hello");
    let phoenix = Phoenix::proxy_with(&origin, "max_body = '1MiB'");
    phoenix.setup.write("upload", vec![0; 8 << 20]);
    for version in ["--http1.1", "--http2"] {
        let mut curl = phoenix.setup.program(curl.get_program());
        curl.args([version, "-sS", "--cacert", "state/ca.pem", "-T", "upload"]);
        assert_contains(&run(curl.arg(phoenix.url("/file"))).success(), "<h1>413");
    }
}
