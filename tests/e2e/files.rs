//! Config, key and certificate files as people really save them.

use std::fs;

use fixtures::{Ca, KeyType};

use crate::harness::{Origin, Setup, assert_contains, run, site};

/// Runs `openssl ARGUMENTS` in the scratch folder.
fn openssl(setup: &Setup, arguments: &str) -> Option<()> {
    let openssl = fixtures::tool("openssl")?;
    run(setup.program(openssl.get_program()).args(arguments.split(' '))).success();
    Some(())
}

fn as_notepad_saves(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn a_key_serves_in_every_form_that_openssl_writes() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    setup.write_leaf("ec", &ca.issue(&["*.a.test"], KeyType::P256));
    setup.write_leaf("rsa", &ca.issue(&["*.a.test"], KeyType::Rsa2048));
    let forms = [
        ("sec1-pem", "ec.crt", "ec -in ec.key"),
        ("sec1-der", "ec.der", "ec -in ec.key -outform DER"),
        ("sec1-alone", "ec.crt", "ec -in ec.key -no_public"),
        ("pkcs8-der", "ec.crt", "pkcs8 -topk8 -nocrypt -in ec.key -outform DER"),
        ("with-text", "ec.crt", "pkey -in ec.key -text"),
        ("parameters", "ec.crt", "ecparam -name prime256v1"),
        ("pkcs1-pem", "rsa.crt", "rsa -in rsa.key -traditional"),
        ("pkcs1-der", "rsa.crt", "rsa -in rsa.key -traditional -outform DER"),
    ];
    let Some(()) = openssl(&setup, "x509 -in ec.crt -outform DER -out ec.der") else { return };
    let sites = forms.map(|(name, cert, command)| {
        openssl(&setup, &format!("{command} -out {name}"));
        format!("{}cert = '{cert}'\nkey = '{name}'\n", site(&format!("{name}.a.test"), &origin))
    });
    let read = |name| fs::read_to_string(setup.path(name)).unwrap();
    setup.write("parameters", read("parameters") + &read("sec1-pem"));

    let phoenix = setup.up(&sites.concat());
    for (name, ..) in forms {
        let visitor = phoenix.visitor(&format!("{name}.a.test")).trusting(&ca.pem());
        assert_eq!(visitor.get("/").ok(), "hello", "{name}");
    }
}

#[test]
fn marks_crlf_and_text_around_the_blocks_change_nothing_and_paths_follow_the_config() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    let leaf = ca.issue(&["a.test"], KeyType::P256);
    let bundle =
        format!("Bag Attributes\n{}\nissuer:\n{}{}the end", leaf.key_pem, ca.pem(), leaf.cert_pem);
    let config =
        format!("[edge]\nlisten = '127.0.0.1:0'\n{}cert = 'tls/all.pem'", site("a.test", &origin));
    setup.write("my site/tls/all.pem", as_notepad_saves(&bundle));
    setup.write("my site/phoenix.toml", as_notepad_saves(&config));
    let phoenix = setup.up_with(&["my site/phoenix.toml"]);
    let visitor = phoenix.visitor("a.test").trusting(&ca.pem());
    assert_eq!(visitor.get("/").ok(), "hello");
    assert_eq!(visitor.certificate(), leaf.cert);
}

#[test]
fn an_unusable_key_or_certificate_is_named_before_anything_changes() {
    let (setup, ca, origin) = (Setup::new(), Ca::generate(), Origin::saying("hello"));
    setup.write_leaf("good", &ca.issue(&["a.test"], KeyType::P256));
    setup.write_leaf("other", &ca.issue(&["b.test"], KeyType::P256));
    setup.write_leaf("old", &ca.issue_expired(&["a.test"]));
    let mut faults = vec![
        ("good.crt", "other.key", "does not match"),
        ("old.crt", "old.key", "expired"),
        ("other.crt", "other.key", "does not cover the domain a.test"),
        ("good.crt", "absent.key", "absent.key"),
        ("good.key", "good.crt", "no certificate"),
    ];
    if openssl(&setup, "pkey -in good.key -aes128 -passout pass:word -out locked.key").is_some() {
        openssl(&setup, "ec -in good.key -aes128 -passout pass:word -out legacy.key");
        faults.extend([
            ("good.crt", "locked.key", "encrypted"),
            ("good.crt", "legacy.key", "encrypted"),
        ]);
    }
    for (cert, key, cause) in faults {
        setup.write_config(&format!("{}cert = '{cert}'\nkey = '{key}'", site("a.test", &origin)));
        for command in [&["check", "phoenix.toml"][..], &["up", "phoenix.toml", "--state", "state"]]
        {
            let error = setup.run(command).failure(2);
            assert_contains(&error, "phoenix.toml:");
            assert_contains(&error, cause);
        }
        assert!(!setup.state().exists());
    }
}

#[test]
fn a_domain_in_unicode_capitals_or_with_a_final_dot_is_its_plain_ascii_form() {
    let (books, shop) = (Origin::saying("books"), Origin::saying("shop"));
    let phoenix = Setup::new().up(&(site("Bücher.test", &books) + &site("SHOP.Test.", &shop)));
    assert_eq!(phoenix.visitor("xn--bcher-kva.test").get("/").ok(), "books");
    for name in ["shop.test", "Shop.TEST", "shop.test."] {
        assert_eq!(phoenix.visitor(name).get("/").ok(), "shop");
    }
}

#[test]
fn an_origin_may_have_a_final_slash_a_path_or_a_name() {
    let origin = Origin::saying("hello");
    let port = origin.address.port();
    let forms = [
        ("slash.test", format!("http://127.0.0.1:{port}/"), "/a?b=c"),
        ("path.test", format!("http://127.0.0.1:{port}/app"), "/app/a?b=c"),
        ("both.test", format!("http://127.0.0.1:{port}/app/"), "/app/a?b=c"),
        ("name.test", format!("http://localhost:{port}"), "/a?b=c"),
    ];
    let table = |(domain, url, _): &(_, _, _)| {
        format!("[[site]]\ndomains = '{domain}'\norigin = '{url}'\n")
    };
    let phoenix = Setup::new().up(&forms.iter().map(table).collect::<String>());
    for (domain, _, target) in forms {
        assert_eq!(phoenix.visitor(domain).get("/a?b=c").ok(), "hello");
        assert_eq!(origin.last().target(), target);
    }
}

#[test]
fn an_origin_may_have_an_ipv6_address() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return fixtures::skip("this machine has no IPv6 loopback");
    }
    let origin = Origin::options().address("[::1]:0").start(|x| x.reply(200, &[], "six"));
    let phoenix = Setup::new().up_with(&["--listen", "127.0.0.1:0", "--origin", &origin.url()]);
    assert_eq!(phoenix.get("/").ok(), "six");
}
