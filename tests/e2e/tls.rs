//! Versions, key types, key exchange, resumption and the choice of a site by name.

use fixtures::{Ca, KeyType};
use rustls::NamedGroup;

use crate::harness::{Http, Origin, Phoenix, Setup, assert_contains, run, site};

/// Fetches `/` with `openssl s_client`, and returns all that it printed, or `None` for a skip.
pub fn s_client(phoenix: &Phoenix, domain: &str, options: &str) -> Option<String> {
    let openssl = fixtures::tool("openssl")?;
    let request = format!("GET / HTTP/1.1\r\nhost: {domain}\r\nconnection: close\r\n\r\n");
    phoenix.setup.write("request", request);
    let script = format!(
        "\"$0\" s_client -connect {} -servername {domain} -verify_hostname {domain} \
         -verify_return_error -ign_eof {options} <request 2>&1",
        phoenix.address
    );
    Some(run(phoenix.setup.program("sh").args(["-c", &script]).arg(openssl.get_program())).stdout)
}

#[test]
fn openssl_loads_a_site_with_every_type_of_key_over_both_versions() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("the page"));
    let kinds = [
        (KeyType::P256, "p256.test", "ECDSA"),
        (KeyType::P384, "p384.test", "ECDSA"),
        (KeyType::Ed25519, "ed25519.test", "ed25519"),
        (KeyType::Rsa2048, "rsa2048.test", "RSA"),
        (KeyType::Rsa3072, "rsa3072.test", "RSA"),
        (KeyType::Rsa4096, "rsa4096.test", "RSA"),
    ];
    let sites = kinds.map(|(kind, domain, _)| {
        site(domain, &origin) + &setup.write_leaf(domain, &ca.issue(&[domain], kind))
    });
    let phoenix = setup.write("ca.pem", ca.pem()).up(&sites.concat());
    for (_, domain, signature) in kinds {
        for (option, version) in [("-tls1_2", "TLSv1.2"), ("-tls1_3", "TLSv1.3")] {
            let Some(output) = s_client(&phoenix, domain, &format!("-CAfile ca.pem {option}"))
            else {
                return;
            };
            assert_contains(&output, &format!("New, {version}"));
            assert_contains(
                &output.to_lowercase(),
                &format!("signature type: {signature}").to_lowercase(),
            );
            assert_contains(&output, "the page");
        }
    }
}

#[test]
fn a_site_with_two_certificates_shows_the_one_that_the_visitor_can_use() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("the page"));
    setup.write_leaf("rsa", &ca.issue(&["a.test"], KeyType::Rsa2048));
    setup.write_leaf("ec", &ca.issue(&["a.test"], KeyType::P256));
    let pairs = "cert = ['rsa.crt', 'ec.crt']\nkey = ['rsa.key', 'ec.key']";
    let phoenix = setup.write("ca.pem", ca.pem()).up(&(site("a.test", &origin) + pairs));
    for (options, signature) in [
        ("-tls1_3", "ECDSA"),
        ("-tls1_2", "ECDSA"),
        ("-tls1_3 -sigalgs rsa_pss_rsae_sha256", "RSA"),
        ("-tls1_2 -sigalgs rsa_pkcs1_sha256", "RSA"),
        ("-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256", "RSA"),
    ] {
        let Some(output) = s_client(&phoenix, "a.test", &format!("-CAfile ca.pem {options}"))
        else {
            return;
        };
        assert_contains(&output, &format!("signature type: {signature}"));
        assert_contains(&output, "the page");
    }
}

#[test]
fn openssl_resumes_a_session_on_any_worker_and_after_a_reload() {
    let origin = Origin::saying("the page");
    let phoenix = Phoenix::proxy(&origin);
    for version in ["-tls1_2", "-tls1_3"] {
        let visit = |session| {
            s_client(
                &phoenix,
                "localhost",
                &format!("-CAfile state/ca.pem {version} {session} s.pem"),
            )
        };
        let Some(first) = visit("-sess_out") else { return };
        assert_contains(&first, "\nNew, ");
        for round in 0..6 {
            assert!(round != 3 || phoenix.reload(&site("localhost", &origin)));
            let again = visit("-sess_in").unwrap();
            assert_contains(&again, "\nReused, ");
            assert_contains(&again, "the page");
        }
    }
}

#[test]
fn a_hello_retry_works_and_old_versions_and_ciphers_are_refused() {
    let phoenix = Phoenix::demo();
    let visit =
        |options| s_client(&phoenix, "localhost", &format!("-CAfile state/ca.pem {options}"));
    // The first key share is for a group that the edge lacks.
    let Some(retried) = visit("-tls1_3 -groups X448:P-256") else { return };
    assert_contains(&retried, "HTTP/1.1 200");
    for options in ["-tls1_1 -cipher ALL:@SECLEVEL=0", "-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA"] {
        let output = visit(options).unwrap();
        assert_contains(&output, "SSL alert number");
        assert!(!output.contains("HTTP/1.1"), "{output}");
    }
}

#[test]
fn the_key_exchange_is_post_quantum_when_the_visitor_offers_it() {
    let phoenix = Phoenix::demo();
    let tls = phoenix.client().try_handshake(Http::H2).unwrap().conn;
    assert_eq!(tls.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519MLKEM768);
}

#[test]
fn the_name_picks_the_site_and_an_exact_name_beats_a_wildcard() {
    let (exact, wild) = (Origin::saying("exact"), Origin::saying("wild"));
    let phoenix = Setup::new().up(&(site("*.a.test", &wild) + &site("www.a.test", &exact)));
    assert_eq!(phoenix.visitor("www.a.test").get("/").ok(), "exact");
    assert_eq!(phoenix.visitor("img.a.test").get("/").ok(), "wild");
    for stranger in ["a.test", "x.y.a.test", "b.test"] {
        // An alert from the edge, and not the visitor's refusal of some other site's certificate.
        let error = phoenix.visitor(stranger).try_handshake(Http::H1).unwrap_err();
        assert_contains(&error.to_string(), "received fatal alert");
    }
}

#[test]
fn a_site_named_by_its_address_is_served_with_no_sni() {
    let origin = Origin::saying("by address");
    let phoenix =
        Setup::new().up(&(site("a.test", &Origin::saying("a")) + &site("127.0.0.1", &origin)));
    assert_eq!(phoenix.visitor("127.0.0.1").get("/").ok(), "by address");
}
