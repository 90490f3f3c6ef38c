//! Request bodies: a `Content-Type` on the first line, then the body. Each value that comes out
//! also goes through the decoders and libinjection.

use std::sync::{Arc, LazyLock};

use waf::Firewall;

use crate::waf_rules::{compile, inspect};

const RULES: &str = r#"
    SecRule REQBODY_ERROR "@eq 1" id:1
    SecRule ARGS_POST|ARGS_POST_NAMES|FILES|MULTIPART_PART_HEADERS|XML:/*|XML://@* @detectSQLi id:2
    SecRule ARGS_POST|XML:/* @detectXSS \
        id:3,t:utf8toUnicode,t:urlDecodeUni,t:htmlEntityDecode,t:jsDecode,t:cssDecode
    SecRule ARGS_POST "!@streq a" "id:4,t:escapeSeqDecode,t:replaceComments,t:removeComments,\
        t:normalizePathWin,t:cmdLine,t:sqlHexDecode,t:base64Decode"
"#;

static FIREWALL: LazyLock<Arc<Firewall>> =
    LazyLock::new(|| compile(RULES.as_bytes()).expect("the rules are sound"));

pub fn run(input: &[u8]) {
    let mut lines = input.splitn(2, |byte| *byte == b'\n');
    let (content_type, body) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let (mut transaction, _) = inspect(FIREWALL.clone(), content_type, body);
    let is_malformed = transaction.take_matches().iter().any(|found| found.rule == Some(1));
    // JSON that an origin would accept must have been read.
    if content_type == b"application/json"
        && serde_json::from_slice::<serde_json::Value>(body).is_ok()
    {
        assert!(!is_malformed);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "application/json\n{\"a\":[1.5e3,true,null,{\"b\":\"\\u00e9\\ud83d\\ude00 <a href='x'>\"}],\"c\":{}}",
        "application/x-www-form-urlencoded\na=1'+or+2/*c*/--&b%5B%5D=%u0041%26%2365;\\x41\\41+../0x41&c=QUJD",
        "text/xml\n<?xml version='1.0' encoding='utf-8'?><!DOCTYPE a SYSTEM 'a'><a k=\"&#x41;\">é&lt;<!-- c --><b/><![CDATA[<]]></a>",
        "multipart/form-data; boundary=\"b\"\n--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n1\r\n--b\r\n\
         Content-Disposition: form-data; name=f; filename=\"a\\\"\"; filename*=utf-8''%41\r\nA: b\r\n c\r\n\r\nx\r\n--b--\r\n",
    ]
    .map(Vec::from)
    .into()
}
