//! Finding rule files, and what is said about bad ones.

use std::fs;

use super::{Disk, Exchange, from_files, from_text};
use crate::{Gatherer, Modes};

fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

#[test]
fn what_is_not_supported_is_an_error_with_its_line() {
    for (rule, cause) in [
        ("SecRuleScript a.lua", "directive `SecRuleScript`"),
        ("SecRuleEngin On", "is it `SecRuleEngine`?"),
        ("SecRule ARGZ a id:2", "is it `ARGS`?"),
        ("SecRule XML:/a/b a id:2", "XPath"),
        ("SecRule ENV:HOME a id:2", "ENV is not supported"),
        ("SecRule ARGS \"@rbl list.example\" id:2", "@rbl is not supported"),
        ("SecRule ARGS \"(a\" id:2", "never closed"),
        ("SecRule ARGS a id:2,t:md5", "transformation `md5`"),
        ("SecRule ARGS a id:2,exec:a.sh", "action `exec`"),
        (
            "SecRule IP:hits \"@gt 9\" id:2,deny\nSecRule ARGS a id:3,setvar:ip.hits=+1",
            "outlive a request",
        ),
        ("SecRule ARGS a \"id:2,msg:%{nothing}\"", "variable `nothing`"),
        ("SecRule MATCHED_VAR a id:2", "start of a chain"),
        ("SecRule ARGS a deny", "no id"),
        ("SecRule ARGS a id:1", "already used at rules.conf:2"),
        ("SecRule ARGS a id:2,chain", "must be followed"),
        ("SecRule ARGS \"a id:2", "never closed"),
        ("SecRule ARGS “a” id:2", "typographic"),
        ("SecRule ARGS \"@ipMatch 10.0.0\" id:2", "not an IP address"),
        ("SecXmlExternalEntity On", "never loaded"),
    ] {
        let error = from_text(&format!("# first\nSecAction \\\n id:1\n{rule}\n"), Modes::default())
            .unwrap_err()
            .to_string();
        assert!(error.starts_with("rules.conf:4: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn an_unsupported_rule_loads_only_while_nothing_can_reach_it() {
    let rules = r#"SecRule &TX:lookups "@eq 0" "id:2,nolog,skip:1"
                   SecRule REMOTE_ADDR "@rbl list.example" "id:3,deny""#;
    assert!(from_text(rules, Modes::default()).is_ok());
    let turned_on = format!("SecRule ARGS a id:1,setvar:tx.lookups=1\n{rules}");
    assert_eq!(from_text(&turned_on, Modes::default()).unwrap_err().line, Some(3));
    let uncovered =
        from_text(&format!("SecRule ARGS a id:1,ctl:ruleRemoveById=2\n{rules}"), Modes::default());
    assert_eq!(Exchange::get("/?x=a").through(&uncovered.unwrap().0).status(), Some(422));
}

#[test]
fn directives_for_the_hosts_files_give_a_warning() {
    let (_, warnings) =
        from_text("SecRuleEngine On\nSecAuditLog /var/log/audit.log", Modes::default()).unwrap();
    assert!(warnings[0].to_string().starts_with("rules.conf:2: SecAuditLog has no effect"));
}

#[test]
fn files_that_were_likely_saved_wrong_give_a_warning() {
    let rule = b"SecRule ARGS \"@pmf words\" id:1";
    for (rules, words, warning) in [
        (&b""[..], &b""[..], "no rules"),
        (rule, b"# none", "lists nothing"),
        (rule, b"a \nb \n", "ends in a space"),
    ] {
        let folder = folder(&[("main.conf", rules), ("words", words)]);
        let (_, warnings) = from_files(&[folder.path().join("main.conf")]).unwrap();
        assert!(warnings[0].text.contains(warning), "{warning}");
    }
}

#[test]
fn globs_includes_and_data_files_are_followed_in_order() {
    let utf16: Vec<u8> =
        "\u{feff}SecRule ARGS é id:3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = folder(&[
        ("main.conf", b"\xef\xbb\xbfInclude rules/[0-9]*.conf\r\nIncludeOptional absent.conf\r\nIncludeOptional none/*"),
        ("rules/2.conf", b"# SecAction \\\n  id:8\n#\\\nSecRule ARGS \"@pmFromFile words.data\" \\ \r\n \"id:2\"\r\n"),
        ("rules/1.conf", b"SecAction id:1,log"),
        ("rules/3.conf", &utf16),
        ("rules/1.conf.bak", b"broken"),
        ("rules/words.data", b"\xef\xbb\xbfbad word\r\n\r\n# comment\r\n"),
    ]);
    let (firewall, _) = from_files(&[folder.path().join("m*.conf")]).unwrap();
    assert_eq!(Exchange::get("/?x=BAD+word%c3%a9").through(&firewall).ids(), [1, 2, 3]);
    assert_eq!(Exchange::get("/?x=%23+comment").through(&firewall).ids(), [1]);
}

#[test]
fn a_missing_file_or_a_loop_is_blamed_on_the_line_that_names_it() {
    for (content, cause) in [
        ("\nInclude absent.conf", "cannot read"),
        ("\nInclude absent/*.conf", "no file matches"),
        ("\nSecRule ARGS \"@pmf absent.data\" id:1", "absent.data"),
        ("\nSecRule ARGS \"@pmf https://list.example/a\" id:1", "not fetched"),
        ("\nInclude main.conf", "16 files deep"),
    ] {
        let folder = folder(&[("main.conf", content.as_bytes())]);
        let error = from_files(&[folder.path().join("main.conf")]).unwrap_err().to_string();
        assert!(error.contains("main.conf:2: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn the_fingerprint_follows_the_rules_and_not_their_names() {
    let fingerprint = |name, text| {
        let mut gatherer = Gatherer::new(&Disk);
        gatherer.add_text(name, text);
        gatherer.finish().0.fingerprint()
    };
    assert_eq!(fingerprint("a", "SecAction id:1"), fingerprint("b", "SecAction id:1"));
    assert_ne!(fingerprint("a", "SecAction id:1"), fingerprint("a", "SecAction id:2"));
}

#[test]
fn a_list_operator_with_no_list_is_an_error() {
    for operator in ["pm", "pmFromFile", "ipMatch ", "ipMatchFromFile"] {
        let rules = format!("SecRule ARGS \"@{operator}\" id:1,deny");
        let error = from_text(&rules, Modes::default()).unwrap_err().to_string();
        assert!(error.contains("rules.conf:1") && error.contains("could never match"), "{error}");
    }
}
