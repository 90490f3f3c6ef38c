//! What each part of the rule language does.

use super::{Exchange, firewall, from_text};
use crate::{Mode, Modes, Phase, Unfinished};

fn ids(rules: &str, target: &str) -> Vec<u32> {
    Exchange::get(target).through(&firewall(rules)).ids()
}

fn status(rules: &str, target: &str) -> Option<u16> {
    Exchange::get(target).through(&firewall(rules)).status()
}

#[test]
fn each_variable_holds_its_part_of_the_request() {
    let request = Exchange::get("/a%20b/c%3Fd.php?x=1+2&Y=%41")
        .with("Cookie", "s=t=u; flag")
        .with("cookie", "v=%41")
        .with("Authorization", "Bearer abc");
    for (variable, value) in [
        ("REQUEST_LINE", "GET /a%20b/c%3Fd.php?x=1+2&Y=%41 HTTP/1.1"),
        ("REQUEST_URI", "/a b/c?d.php?x=1+2&Y=A"),
        ("REQUEST_FILENAME", "/a b/c?d.php"),
        ("REQUEST_BASENAME", "c?d.php"),
        ("QUERY_STRING", "x=1+2&Y=%41"),
        ("ARGS:x", "1 2"),
        ("ARGS_GET:/^y/", "A"),
        ("ARGS_NAMES:y", "Y"),
        ("&ARGS", "2"),
        ("&ARGS|!ARGS:x", "1"),
        ("ARGS_COMBINED_SIZE", "6"),
        ("REQUEST_COOKIES:s", "t=u"),
        ("REQUEST_COOKIES:v", "%41"),
        ("REQUEST_COOKIES_NAMES", "flag"),
        ("REQUEST_HEADERS:HOST", "shop.example"),
        ("SERVER_NAME", "shop.example"),
        ("AUTH_TYPE", "Bearer"),
        ("REMOTE_ADDR", "192.0.2.7"),
        ("TIME", "22:13:20"),
        ("RESPONSE_STATUS", "200"),
    ] {
        let rules = firewall(&format!(r#"SecRule {variable} "@streq {value}" "id:1,phase:3""#));
        assert_eq!(request.through(&rules).ids(), [1], "{variable}");
    }
}

#[test]
fn each_operator_takes_one_value_and_leaves_another() {
    for (operator, taken, left) in [
        ("^a.c$", "abc", "abcd"),
        ("!@rx a", "b", "a"),
        ("@pm one T|77|o", "xTWOx", "tw"),
        ("@contains bc", "abcd", "aBCd"),
        ("@containsWord or", "1+or+2", "word"),
        ("@beginsWith ab", "abc", "cab"),
        ("@endsWith ab", "cab", "abc"),
        ("@within GET POST", "POST", "PUT"),
        ("@eq 0", "word", "1"),
        ("@gt 9", "10", "9"),
        ("@le -1", "-1", "0"),
        ("@ipMatch 10.0.0.0/8,10.1.0.0/16,2001:db8::/32", "10.2.0.1", "11.0.0.1"),
        ("@ipMatch 10.0.0.1,2001:db8::/32", "2001:db8::1", "::1"),
        ("@validateByteRange 32-126", "%01", "a"),
        ("@validateUrlEncoding", "%25z", "%2541"),
        ("@validateUtf8Encoding", "%c0%af", "%c3%a9"),
        ("@detectSQLi", "1'+or+'a'='a", "O'Brien"),
        ("@detectXSS", "<script>", "a<b"),
        ("@detectXSS", "x+onnewevent=f()", "x+on=1"),
    ] {
        let rules = format!(r#"SecRule ARGS "{operator}" "id:1""#);
        assert_eq!(ids(&rules, &format!("/?v={taken}")), [1], "{operator}");
        assert_eq!(ids(&rules, &format!("/?v={left}")), [0; 0], "{operator}");
    }
}

#[test]
fn a_chain_shares_captures_and_reports_its_first_link() {
    let rules = firewall(
        r#"SecRule ARGS "@rx (\w+)=(\w+)" "id:1,deny,status:418,capture,t:lowercase,severity:2,\
               msg:'%{TX.1} in %{rule.id}',logdata:'%{MATCHED_VAR_NAME}',tag:sql,chain"
           SecRule TX:1 "@streq %{tx.2}""#,
    );
    assert_eq!(Exchange::get("/?q=a=b").through(&rules).status(), None);
    let outcome = Exchange::get("/?q=%0aA=a").through(&rules);
    assert_eq!(outcome.status(), Some(418));
    let found = &outcome.transaction.matches()[0];
    assert_eq!(found.variables, ["ARGS:q"]);
    assert_eq!([&found.value, &found.message, &found.data], ["\\na=a", "a in 1", "TX:1"]);
    assert_eq!((found.severity, found.place.as_deref()), (Some("CRITICAL"), Some("rules.conf:1")));
}

#[test]
fn a_pattern_may_come_from_a_macro() {
    let rules = firewall(r#"SecRule ARGS:v "@rx ^%{ARGS.p}$" "id:1,deny""#);
    for n in 0..20 {
        assert_eq!(
            Exchange::get(&format!("/?p=a{n}.&v=a{n}b")).through(&rules).status(),
            Some(403)
        );
        assert_eq!(Exchange::get(&format!("/?p=a{n}.&v=a{n}")).through(&rules).status(), None);
    }
    assert_eq!(Exchange::get("/?p=(&v=a").through(&rules).status(), Some(422));
}

const SCORING: &str = r#"
    SecDefaultAction "phase:2,log,pass"
    SecAction "id:1,phase:1,nolog,setvar:tx.limit=10,setvar:tx.each=5"
    SecRule ARGS "@contains a" "id:2,block,msg:'An a',tag:letters,setvar:tx.score=+%{tx.each}"
    SecRule ARGS "@contains b" "id:3,block,tag:letters,tag:b/late,setvar:tx.score=+%{tx.each}"
    SecRule TX:score "@ge %{tx.limit}" "id:4,deny"
"#;

#[test]
fn each_matching_value_adds_to_the_score() {
    assert_eq!(status(SCORING, "/?x=a"), None);
    assert_eq!(status(SCORING, "/?x=a&y=a"), Some(403));
    assert_eq!(ids(SCORING, "/?x=ab"), [2, 3, 4]);
}

#[test]
fn exclusions_work_at_load_and_for_one_request() {
    let at_runtime =
        |ctl| format!(r#"SecRule REQUEST_FILENAME "@streq /edit" "id:9,phase:1,nolog,ctl:{ctl}""#);
    for (exclusion, left) in [
        ("SecRuleRemoveById 7 2-2".into(), &[3][..]),
        ("SecRuleRemoveByTag letters".into(), &[]),
        ("SecRuleRemoveByTag ^b/".into(), &[2]),
        ("SecRuleRemoveByMsg \"An a\"".into(), &[3]),
        ("SecRuleUpdateTargetById 3 !ARGS:X".into(), &[2]),
        ("SecRuleUpdateTargetByTag letters \"!ARGS:/^x/\"".into(), &[]),
        ("SecRuleUpdateActionById 2 deny,status:400".into(), &[2]),
        (at_runtime("ruleRemoveById=2"), &[3]),
        (at_runtime("ruleRemoveByTag=letters"), &[]),
        (at_runtime("ruleRemoveTargetById=3;ARGS:x"), &[2]),
        (at_runtime("ruleRemoveTargetByTag=letters;ARGS:other"), &[2, 3, 4]),
        (at_runtime("ruleEngine=Off"), &[]),
    ] {
        assert_eq!(ids(&format!("{SCORING}\n{exclusion}"), "/edit?x=ab"), left, "{exclusion}");
    }
    assert_eq!(ids(&format!("{SCORING}\n{}", at_runtime("ruleRemoveById=2")), "/?x=ab"), [2, 3, 4]);
}

#[test]
fn modes_go_by_site_and_by_rule() {
    let outcome = |rules: &str, site, block: &[u32], detect: &[u32], target| {
        let [block, detect] = [block, detect].map(|ids| ids.iter().map(|id| *id..=*id).collect());
        let outcome = Exchange::get(target)
            .through(&from_text(rules, Modes { site, block, detect }).unwrap().0);
        (outcome.ids(), outcome.status())
    };
    let detecting = format!("SecRuleEngine DetectionOnly\n{SCORING}");
    assert_eq!(outcome(&detecting, None, &[], &[], "/?x=ab"), (vec![2, 3, 4], None));
    assert_eq!(
        outcome(&detecting, Some(Mode::Block), &[], &[], "/?x=ab"),
        (vec![2, 3, 4], Some(403))
    );
    assert_eq!(outcome(SCORING, Some(Mode::Detect), &[], &[], "/?x=ab"), (vec![2, 3, 4], None));
    assert_eq!(outcome(SCORING, None, &[], &[1, 2], "/?x=ab"), (vec![2, 3], None));
    assert_eq!(outcome(SCORING, Some(Mode::Detect), &[1, 3], &[], "/?x=b"), (vec![3], Some(403)));
}

#[test]
fn skips_and_allows_pass_over_the_right_rules() {
    let rules = r#"
        SecRule ARGS:do "@streq skip" "id:1,phase:1,nolog,skip:1"
        SecRule ARGS:do "@streq after" "id:2,phase:1,nolog,skipAfter:END"
        SecRule ARGS:do "@streq phase" "id:3,phase:1,nolog,allow:phase"
        SecRule ARGS:do "@streq request" "id:4,phase:1,nolog,allow:request"
        SecRule ARGS:do "@streq all" "id:5,phase:1,nolog,allow"
        SecAction id:11,log,phase:1
        SecAction id:20,log,phase:2
        SecMarker END
        SecRule ARGS:do "@streq skip" "id:6,phase:1,nolog,skip:1"
        SecAction id:12,log,phase:1
        SecAction id:30,log,phase:3
        SecAction id:50,log,phase:5,deny
    "#;
    assert_eq!(ids(rules, "/"), [11, 12, 20, 30, 50]);
    assert_eq!(ids(rules, "/?do=skip"), [11, 20, 30, 50]);
    assert_eq!(ids(rules, "/?do=after"), [12, 20, 30, 50]);
    assert_eq!(ids(rules, "/?do=phase"), [20, 30, 50]);
    assert_eq!(ids(rules, "/?do=request"), [30, 50]);
    assert_eq!(ids(rules, "/?do=all"), [50]);
}

#[test]
fn a_redirect_cannot_be_made_to_add_a_header() {
    let rules = firewall(r#"SecRule ARGS:to "." "id:1,redirect:/sorry?from=%{MATCHED_VAR}""#);
    let block = Exchange::get("/?to=a%0d%0aSet-Cookie:+b").through(&rules).block.unwrap();
    assert_eq!(
        (block.status, block.location.unwrap().as_str()),
        (302, "/sorry?from=a%0D%0ASet-Cookie:%20b")
    );
}

#[test]
fn a_request_that_takes_too_much_work_is_refused() {
    let slow = r#"SecRule ARGS "^(a+)+\1$" "id:1,deny""#;
    assert_eq!(status(slow, &format!("/?x={}!", "a".repeat(64))), Some(422));
    let excluded = format!("{slow}\nSecRuleUpdateTargetById 1 !ARGS:x");
    assert_eq!(status(&excluded, &format!("/?x={}!", "a".repeat(64))), None);
    let doubling: String = (1..40)
        .map(|id| format!("SecRule ARGS . id:{id},setvar:tx.a=x%{{tx.a}}%{{tx.a}}\n"))
        .collect();
    assert_eq!(status(&doubling, "/?x=1"), Some(422));
    let swelling =
        format!("SecRule ARGS x id:1{}", ",t:sha1".to_owned() + &",t:hexEncode".repeat(31));
    let mut transaction = Exchange::get("/?x=1").begin(&firewall(&swelling));
    transaction.run(Phase::RequestHeaders);
    assert_eq!(transaction.run_briefly(Phase::RequestBody), Err(Unfinished));
}

#[test]
fn a_brief_run_that_gives_up_leaves_no_trace() {
    let rules = firewall(
        r#"SecAction "id:1,log,setvar:tx.runs=+1"
           SecRule &ARGS "@eq 1" "id:2,chain"
           SecRule ARGS "@detectSQLi"
           SecRule TX:runs "@eq 1" "id:3,deny""#,
    );
    let mut transaction = Exchange::get(&format!("/?x={}", "a".repeat(50_000))).begin(&rules);
    assert_eq!(transaction.run_briefly(Phase::RequestHeaders), Ok(None));
    assert_eq!(transaction.run_briefly(Phase::RequestBody), Err(Unfinished));
    assert!(transaction.run(Phase::RequestBody).is_some());
    assert_eq!(transaction.matches().len(), 2);
}
