//! Mistakes in a config or on the command line.

use std::net::TcpListener;

use crate::harness::{Origin, Phoenix, Setup, assert_contains, site};

#[test]
fn bad_config_gets_status_2_with_the_file_the_line_and_the_cause() {
    let setup = Setup::new();
    let site = "[[site]]\ndomains = ['a.test']\n";
    for (text, line, cause) in [
        (format!("{site}orign = 'https://o.test'"), 3, "did you mean `origin`"),
        (format!("{site}origin = 'o.test'"), 3, "https://"),
        (format!("{site}origin = 'https://o.test"), 3, "string"),
        (format!("{site}origin = “https://o.test”"), 3, "curly quotes"),
        (format!("{site}{site}"), 4, "a.test already belongs"),
        ("[[site]]\ndomains = ['https://a.test']".into(), 2, "not a domain"),
        ("\n[[site]]\norigin = 'https://o.test'".into(), 2, "domains"),
        (format!("[egde]\n{site}"), 1, "did you mean `edge`"),
        (format!("[edge]\nlisten = 'nowhere'\n{site}"), 2, "address"),
        (format!("[edge]\nworkers = 0\n{site}"), 2, "from 1 to"),
        (format!("[edge]\nworkers = '2'\n{site}"), 2, "`workers` must be a whole number, not text"),
        (format!("[edge]\ncache = '1GiB'\n{site}"), 2, "`cache` must be a table"),
        (format!("[edge]\nlimits = {{ streams = 0 }}\n{site}"), 2, "`streams` must be a whole"),
        (format!("{site}cert = 1"), 3, "`cert` must be a path in quotes"),
        (format!("[edge]\ncache = {{ memory = 'lots' }}\n{site}"), 2, "not a size"),
    ] {
        setup.write("bad.toml", &text);
        let up = ["up", "bad.toml", "--state", "state", "--listen", "127.0.0.1:0"];
        for command in [&["check", "bad.toml"][..], &up] {
            let error = setup.run(command).failure(2);
            assert_contains(&error, &format!("bad.toml:{line}: "));
            assert_contains(&error, cause);
        }
    }
    assert!(!setup.state().exists());
}

#[test]
fn a_file_that_is_missing_a_folder_or_not_text_gets_status_2() {
    let setup = Setup::new();
    setup.write("folder/binary.toml", [0x7f, b'E', b'L', b'F', 0, 0xff, 0x1b]);
    for name in ["absent.toml", "folder", "folder/binary.toml"] {
        assert_contains(&setup.run(&["check", name]).failure(2), name);
    }
}

#[test]
fn check_accepts_a_good_file_and_touches_neither_the_origin_nor_the_disk() {
    let (setup, origin) = (Setup::new(), Origin::saying("hello"));
    setup.write_config(&site("a.test", &origin)).run(&["check", "phoenix.toml"]).success();
    assert_eq!(origin.connections(), 0);
    assert_eq!(std::fs::read_dir(setup.path("")).unwrap().count(), 1);
    let checked = setup.write("p.toml", "[provisioner]").run(&["check", "p.toml"]).success();
    assert_eq!(checked, "ok: [provisioner], for `phoenix provisioner`\n");
}

#[test]
fn wrong_usage_gets_status_2() {
    let setup = Setup::new();
    for (arguments, cause) in [
        (&["upp"][..], "upp"),
        (&["check"], "FILE"),
        (&["up", "http://localhost:3000"], "--origin"),
        (&["up", "--listen", "nowhere"], "nowhere"),
        (&["up", "--listen", "127.0.0.1:0", "--origin", "ftp://127.0.0.1"], "https://"),
        (&["up", "--listen", "127.0.0.1:0", "--domain", "a b"], "not a domain"),
    ] {
        assert_contains(&setup.run(arguments).failure(2), cause);
    }
}

#[test]
fn a_port_that_is_taken_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let error = Setup::new().run(&["up", "--listen", &address]).failure(1);
    assert_contains(&error, &address);
    assert_contains(&error, "in use");
}

#[test]
fn a_second_phoenix_takes_neither_the_port_nor_the_state_of_the_first() {
    let first = Phoenix::demo();
    let same_port = Setup::new().run(&["up", "--listen", &first.address.to_string()]);
    assert_contains(&same_port.failure(1), "in use");
    let same_state = first.setup.run(&["up", "--listen", "127.0.0.1:0", "--state", "state"]);
    assert_contains(&same_state.failure(1), "state");
    first.get("/").ok();
}
