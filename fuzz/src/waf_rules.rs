//! Rule files: parsing, compiling, and running what compiled.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;

use waf::{Files, Firewall, Gatherer, Modes, Notice, Phase, Request, RuleSet, Transaction};

/// One rule file, and a list of phrases under every other name.
struct Folder<'a>(&'a [u8]);

impl Files for Folder<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(if path == Path::new("main.conf") { self.0.into() } else { b"# words\none\ntwo".into() })
    }

    fn list(&self, _: &Path) -> io::Result<Vec<OsString>> {
        Ok(vec!["a.conf".into()])
    }
}

pub(crate) fn compile(rules: &[u8]) -> Result<Arc<Firewall>, Notice> {
    let folder = Folder(rules);
    let mut gatherer = Gatherer::new(&folder);
    gatherer.add(Path::new("main.conf"))?;
    let (bundle, contents) = gatherer.finish();
    let (rules, _) = RuleSet::compile(&bundle, |digest| contents.get(digest).map(Vec::as_slice))?;
    Ok(Firewall::new(rules, bundle, Modes::default()).into())
}

/// Also says whether the request was blocked.
pub(crate) fn inspect(
    firewall: Arc<Firewall>,
    content_type: &[u8],
    body: &[u8],
) -> (Transaction, bool) {
    let request = Request {
        method: b"POST",
        target: b"/a/b.php?x=One+two&y=%3Cb%3E",
        protocol: b"HTTP/1.1",
        client: ([192, 0, 2, 1], 1).into(),
        server_port: 443,
        id: b"1",
        time: 0,
    };
    let mut transaction =
        Transaction::new(firewall, &request, || [(&b"content-type"[..], content_type)].into_iter());
    let blocked = Phase::ALL.into_iter().any(|phase| {
        if phase == Phase::RequestBody {
            transaction.set_request_body(body, true);
        }
        transaction.run(phase).is_some()
    });
    (transaction, blocked)
}

pub fn run(input: &[u8]) {
    match compile(input) {
        Ok(firewall) => {
            let (mut transaction, blocked) =
                inspect(firewall, b"application/json", br#"{"a":["aab"]}"#);
            assert_eq!(blocked, transaction.take_matches().iter().any(|found| found.blocked));
        }
        Err(error) => {
            assert!(error.line.is_some() && !error.text.contains(char::is_control), "{error}")
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "SecRule ARGS|!ARGS:/^y/ \"@rx (?i)^(o[m-o]e)\\s+(?:t{1,2}wo|\\x41)$\" \\\n \"id:1,capture,t:urlDecodeUni,msg:'%{TX.1}',chain\"\nSecRule MATCHED_VAR \"@pmf w\"",
        "SecAction id:1,phase:1,nolog,setvar:tx.a=+2,skipAfter:M\nSecMarker M\nSecRule &TX:a \"@ge %{tx.a}\" id:2,deny,status:400",
        "SecRule ARGS \"(?<!x)(a)\\1(?=b)b*+\" id:1,tag:t,ctl:ruleRemoveTargetByTag=t;ARGS:x\nSecRuleUpdateTargetById 1-3 !XML:/*",
        "SecDefaultAction phase:2,deny\nSecRule REMOTE_ADDR \"!@ipMatch ::1,10.0.0.0/8\" id:1,block\nIncludeOptional [b]*\nSecArgumentsLimit 2",
    ]
    .map(Vec::from)
    .into()
}
