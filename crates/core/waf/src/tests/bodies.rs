//! What rules see of each kind of body, and what happens at the limits.

use super::{Exchange, firewall};

const JSON: &str = "application/json";
const XML: &str = "text/xml";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=b";
const FIELD: &str = "--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n1\r\n";

fn seen(content_type: &str, body: &[u8]) -> String {
    let rules = firewall(
        r#"SecRule ARGS|FILES|XML:/*|XML://@* "@unconditionalMatch" "id:1,setvar:'tx.all=%{tx.all}[%{MATCHED_VAR_NAME}=%{MATCHED_VAR}]',msg:%{tx.all}""#,
    );
    let outcome = Exchange::post(content_type, body).through(&rules);
    assert_eq!(outcome.block, None);
    outcome.transaction.matches()[0].message.clone()
}

fn status(settings: &str, content_type: &str, body: impl Into<Vec<u8>>) -> Option<u16> {
    let rules = firewall(&format!("{settings}\nSecRule ARGS|XML:/* \"@contains evil\" id:1,deny"));
    Exchange::post(content_type, body).through(&rules).status()
}

#[test]
fn json_becomes_named_arguments() {
    assert_eq!(
        seen(
            "application/vnd.api+json",
            br#" {"a":[1.50,{"b":null},[true]],"a":"\u003c\ud83d\ude00\ud83d","c":{}} "#
        ),
        "[ARGS:json.a.array_0=1.50][ARGS:json.a.array_1.b=][ARGS:json.a.array_2.array_0=true][ARGS:json.a=<😀?]"
    );
}

#[test]
fn xml_gives_its_text_and_its_attributes() {
    let document = "<?xml version='1.0'?><!DOCTYPE a SYSTEM 'a.dtd'><a xmlns='n' k='&#x3c;'>e<!-- c --><b/>v<![CDATA[<i]]>&amp;</a>";
    assert_eq!(seen(XML, document.as_bytes()), "[XML:/*=ev<i&][XML://@*=<]");
    let utf16: Vec<u8> = "\u{feff}<a>é</a>".encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(seen(XML, &utf16), "[XML:/*=é]");
}

#[test]
fn a_multipart_boundary_may_be_quoted_and_both_file_names_are_seen() {
    let file = "--b\r\nContent-Disposition: form-data; name=f; filename=\"a\\\".txt\"; filename*=utf-8''b%2Ephp\r\n\r\nx\r\n";
    let body = format!("{FIELD}{file}--b--\r\n");
    assert_eq!(
        seen("multipart/form-data; boundary=\"b\"", body.as_bytes()),
        "[ARGS:a=1][FILES:f=a\".txt][FILES:f=b.php]"
    );
}

#[test]
fn a_body_that_the_rules_could_not_read_is_refused() {
    for (content_type, body) in [
        (JSON, r#"{"a":1,}"#.into()),
        (JSON, r#"{"a":1} {"b":2}"#.into()),
        (JSON, "[01]".into()),
        (XML, "<a><b></a></b>".into()),
        (XML, "<!DOCTYPE a [<!ENTITY e SYSTEM 'secret.txt'>]><a>&e;</a>".into()),
        (XML, "<!DOCTYPE a [<!ATTLIST a k CDATA 'v'>]><a/>".into()),
        (XML, "<?xml version='1.0' encoding='UTF-7'?><a>+ADw-</a>".into()),
        (MULTIPART, FIELD.to_owned()),
        (MULTIPART, format!("{FIELD}--b--\r\n{FIELD}")),
        (MULTIPART, format!("{FIELD}x--b--")),
        (MULTIPART, format!("{FIELD}--b--").replace("\r\n", "\n")),
        (MULTIPART, format!("{FIELD}--b--").replace("\"a\"", "a; name=c")),
        ("multipart/form-data; boundary=b; boundary=c", format!("{FIELD}--b--")),
    ] {
        assert_eq!(status("", content_type, body.as_str()), Some(400), "{body}");
    }
    assert_eq!(status("", JSON, ""), None);
    assert_eq!(status("SecRule REQBODY_ERROR \"@eq 1\" id:2,pass", JSON, "{"), None);
}

#[test]
fn each_limit_has_its_status() {
    let upload = format!(
        "--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\n{}\r\n--b--",
        "x".repeat(500)
    );
    assert_eq!(status("SecRequestBodyNoFilesLimit 100", MULTIPART, upload.as_str()), None);
    assert_eq!(status("SecRequestBodyLimit 100", MULTIPART, upload.as_str()), Some(413));
    assert_eq!(
        status("SecRequestBodyNoFilesLimit 100", MULTIPART, upload.replace("; filename=f", "")),
        Some(413)
    );
    assert_eq!(status("SecRequestBodyNoFilesLimit 7", FORM, "a=12345"), None);
    assert_eq!(status("SecRequestBodyNoFilesLimit 7", FORM, "a=123456"), Some(413));
    assert_eq!(status("SecArgumentsLimit 2", FORM, "a&b"), None);
    assert_eq!(status("SecArgumentsLimit 2", FORM, "a&b&c=evil"), Some(400));
    assert_eq!(status("", JSON, "[".repeat(512) + &"]".repeat(512)), None);
    assert_eq!(status("", JSON, "[".repeat(513) + &"]".repeat(513)), Some(400));
    assert_eq!(status("", XML, "<a>".repeat(513) + &"</a>".repeat(513)), Some(400));
    assert_eq!(
        status("", JSON, format!("{{\"{}\":[{}1]}}", "k".repeat(100_000), "1,".repeat(5000))),
        Some(400)
    );
}

#[test]
fn the_owner_may_have_only_the_start_of_a_large_body_inspected() {
    let partial = "SecRequestBodyLimit 12\nSecRequestBodyLimitAction ProcessPartial";
    assert_eq!(status(partial, JSON, r#"["evil","and more"]"#), Some(403));
    assert_eq!(status(partial, JSON, r#"["and more","evil"]"#), None);
    assert_eq!(
        status(
            "SecRequestBodyLimit 12\nSecRuleEngine DetectionOnly",
            JSON,
            r#"["and more","evil"]"#
        ),
        None
    );
}

#[test]
fn a_rule_that_adds_to_what_is_parsed_leaves_the_usual_types_parsed() {
    let rule = |test: &str, processor: &str| {
        format!("SecRule {test} id:2,phase:1,pass,nolog,ctl:requestBodyProcessor={processor}")
    };
    let (json, xml) = (r#"["\u0065vil"]"#, "<a>&#101;vil</a>");
    for test in ["REQUEST_HEADERS:Content-Type ^application/rare", "REQUEST_URI ^/api/"] {
        assert_eq!(status(&rule(test, "JSON"), JSON, json), Some(403), "{test}");
        assert_eq!(status(&rule(test, "XML"), XML, xml), Some(403), "{test}");
    }
    // Rules that take the choice on themselves get just what they ask for, as in ModSecurity.
    let usual = rule("REQUEST_HEADERS:Content-Type ^application/json", "JSON");
    assert_eq!(status(&usual, JSON, json), Some(403));
    assert_eq!(status(&usual, "application/rare+json", json), None);
}
