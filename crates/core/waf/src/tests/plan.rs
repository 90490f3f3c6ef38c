//! The compiled plan gives what evaluating the rules one by one gives.

use std::fmt::Write;
use std::sync::Arc;

use proptest::prelude::*;

use super::agreement::{CoreRuleSet, Generator};
use super::{Dice, Exchange, firewall, seeded};
use crate::Firewall;

fn assert_same(firewall: &Arc<Firewall>, exchange: &Exchange, rules: &str) {
    let mut plain = exchange.begin(firewall);
    plain.go_rule_by_rule();
    let [planned, plain] = [exchange.through(firewall), exchange.finish(plain)].map(|outcome| {
        (outcome.block, outcome.transaction.matches().to_vec(), outcome.transaction.variables())
    });
    assert_eq!(planned, plain, "{}\n{rules}", exchange.target.escape_ascii());
}

fn random_rules(dice: &mut Dice) -> String {
    let mut rules = String::new();
    // Removing a rule that was folded is what a plan most easily gets wrong.
    if dice.one_in(3) {
        let id = 1 + dice.below(4);
        writeln!(rules, "SecRule ARGS a id:99,phase:1,ctl:ruleRemoveById={id}-{}", id + 3).unwrap();
    }
    for id in 1..=3 + dice.below(12) {
        let mut actions = format!(
            "id:{id},phase:{},{}",
            dice.word("1¦1¦1¦2¦2¦3¦5"),
            dice.word("nolog¦nolog¦log")
        );
        let ending = "deny¦allow¦allow:phase¦skip:1¦skip:2¦skipAfter:M¦skipAfter:M¦ctl:ruleRemoveById=2-4¦ctl:ruleRemoveById=7¦\
            ctl:ruleRemoveTargetById=1-9;ARGS:x¦ctl:ruleRemoveTargetById=1-9;TX:a¦ctl:ruleEngine=DetectionOnly";
        if dice.one_in(3) {
            write!(actions, ",{}", dice.word(ending)).unwrap();
        }
        let links = if dice.one_in(4) { 2 } else { 1 };
        for link in 1..=links {
            let settled = dice.one_in(2);
            let extras = "setvar:tx.a=1¦setvar:tx.a=+1¦setvar:tx.b=%{tx.a}¦setvar:!tx.a¦setvar:tx.b=ab¦\
                setvar:tx.%{MATCHED_VAR}=2¦setvar:tx.b=%{tx.1}¦capture";
            for _ in 0..dice.below(3) {
                write!(actions, ",{}", dice.word(extras)).unwrap();
            }
            for _ in 0..if settled { 0 } else { dice.below(4) } {
                let transforms = "t:lowercase¦t:urlDecode¦t:removeWhitespace¦t:length¦t:htmlEntityDecode¦multiMatch";
                write!(actions, ",{}", dice.word(transforms)).unwrap();
            }
            let targets = match (settled, link) {
                (true, _) => "TX:a¦TX:b¦&TX:a¦&TX:b¦TX:a|TX:b¦TX:1¦TX:/b/¦IP:a",
                (_, 1) => {
                    "ARGS¦ARGS:x¦ARGS|!ARGS:y¦ARGS_NAMES|ARGS:/x/¦&ARGS¦QUERY_STRING¦REQUEST_COOKIES|ARGS:y|TX:b"
                }
                _ => "MATCHED_VARS¦MATCHED_VAR¦ARGS",
            };
            let operators = "@eq 0¦@eq 1¦@ge %{tx.a}¦@rx (a|B)b¦@rx ^a?$¦@rx (?i)ab+a|<b¦@contains ab¦@pm ba <¦@streq a¦@within ab a";
            let (negation, chain) = (dice.word("¦¦¦!"), if link < links { ",chain" } else { "" });
            if settled && dice.one_in(3) {
                writeln!(rules, "SecAction \"{actions}{chain}\"").unwrap();
            } else {
                writeln!(
                    rules,
                    "SecRule {} \"{negation}{}\" \"{actions}{chain}\"",
                    dice.word(targets),
                    dice.word(operators)
                )
                .unwrap();
            }
            actions = "t:none".into();
        }
        rules += dice.word("¦¦¦SecMarker M\n");
    }
    rules
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn for_any_rules(seed: u64) {
        let mut dice = Dice::new(seed);
        let rules = random_rules(&mut dice);
        let firewall = firewall(&rules);
        for _ in 0..6 {
            let mut value = || (0..dice.below(4)).map(|_| dice.word("a¦a¦b¦B¦A¦1¦+¦%2561¦%26lt;")).collect::<String>();
            let exchange = Exchange::get(&format!("/?x={}&Y={}", value(), value())).with("Cookie", &format!("x={}", value()));
            assert_same(&firewall, &exchange, &rules);
        }
    }
}

#[test]
fn for_the_core_rule_set_at_each_paranoia_level() {
    for set in [CoreRuleSet::v4(), CoreRuleSet::v3()].into_iter().flatten() {
        for level in 1..=4 {
            let firewall = set.load(level, "On");
            let mut generator = Generator::new(&firewall, level.into());
            (0..40).for_each(|_| assert_same(&firewall, &generator.exchange(), "CRS"));
        }
    }
}

#[test]
fn the_work_for_a_request_does_not_grow_with_the_number_of_substring_rules() {
    let work = |count: u32| {
        let rule = |id| format!("SecRule QUERY_STRING \"@contains word{id:05}x\" id:{id},deny\n");
        let firewall = firewall(&(1..=count).map(rule).collect::<String>());
        assert_eq!(Exchange::get("/?q=word00007x").through(&firewall).ids(), [7]);
        Exchange::get("/?q=wordy+words&page=2").through(&firewall).transaction.work()
    };
    assert_eq!(work(10), work(3000));
}

#[test]
fn ten_times_the_body_takes_at_most_about_ten_times_the_work() {
    let Some(set) = CoreRuleSet::v4() else { return };
    let firewall = set.load(4, "DetectionOnly");
    let text = "It's <b>bold</b>, and/or 100% \\\"plain\\\" (1=2); ";
    let bodies: [&dyn Fn(usize) -> Exchange; 4] = [
        &|n| Exchange::post("application/json", format!("[\"{}\"]", text.repeat(n))),
        &|n| Exchange::post("application/json", format!("[{}1]", format!("\"{text}\",").repeat(n))),
        &|n| {
            Exchange::post(
                "application/x-www-form-urlencoded",
                (0..n).map(|n| format!("a{n:04}={text}&")).collect::<String>(),
            )
        },
        &|n| {
            Exchange::post(
                "text/xml",
                format!("<a>{}</a>", format!("<c k='1 or 2'>{text}</c>").repeat(n)),
            )
        },
    ];
    for body in bodies {
        // The first run builds the automata's states, which later requests find ready.
        let [_, small, large] =
            [300, 30, 300].map(|n| body(n).through(&firewall).transaction.work());
        assert!(large < 12 * small, "{small} then {large}");
    }
}
