//! Makes exchanges from the rules themselves: text drawn from a rule's own pattern or phrases, put
//! where the rule looks, among ordinary traffic.

use base64::Engine;

use super::traffic::{Draft, percent_encoded};
use crate::Firewall;
use crate::byteset::ByteSet;
use crate::meter::{Caches, Meter};
use crate::operator::Operator;
use crate::pattern::parse::Node;
use crate::rule::{Link, Rule};
use crate::tests::{Dice, Exchange};
use crate::transform::Transform;
use crate::variable::{Kind, Selector, Source, Target, View};

pub(in crate::tests) struct Generator<'a> {
    rules: Vec<&'a Rule>,
    dice: Dice,
    turn: usize,
    caches: Caches,
}

impl<'a> Generator<'a> {
    pub(in crate::tests) fn new(firewall: &'a Firewall, seed: u64) -> Self {
        let rules = firewall.rules.program.phases.iter().flatten();
        let rules =
            rules.filter(|rule| rule.log && rule.severity.is_some() && rule.id > 910_000).collect();
        let mut dice = Dice::new(seed);
        Self { rules, turn: dice.below(1000), dice, caches: Caches::default() }
    }

    /// The rules that log with a severity, which leaves out those that only set up or add up.
    pub(super) fn detection_rules(&self) -> &[&'a Rule] {
        &self.rules
    }

    /// A fifth are ordinary, a tenth bend the protocol, and the rest aim at each rule in turn.
    pub(in crate::tests) fn exchange(&mut self) -> Exchange {
        let mut draft = Draft::ordinary(&mut self.dice);
        match self.dice.below(10) {
            0 | 1 => {}
            2 => draft.bend(&mut self.dice),
            _ => {
                self.turn += 1;
                self.aim(self.rules[self.turn % self.rules.len()], &mut draft);
            }
        }
        draft.finish(&mut self.dice)
    }

    fn aim(&mut self, rule: &Rule, draft: &mut Draft) {
        for (at, link) in rule.links.iter().enumerate() {
            let stored: Vec<&Target> = link
                .targets
                .iter()
                .filter(|t| matches!(t.variable.kind, Kind::Stored(..)))
                .collect();
            if stored.is_empty() || link.negated && at > 0 && self.dice.one_in(2) {
                continue;
            }
            let mut text = self.sample(link);
            let about_the_match = |later: &&Link| {
                later.targets.iter().all(|t| matches!(t.variable.kind, Kind::Matched { .. }))
            };
            for later in rule.links[at + 1..]
                .iter()
                .take_while(about_the_match)
                .filter(|later| !later.negated)
            {
                text.extend(self.sample(later));
            }
            let target = *self.dice.pick(&stored);
            let text = self.disguise(text, link);
            self.place(target, text, draft);
        }
    }

    fn sample(&mut self, link: &Link) -> Vec<u8> {
        let dice = &mut self.dice;
        let mut joined =
            |parts: &[&str]| parts.iter().flat_map(|words| dice.word(words).bytes()).collect();
        match link.operator.as_ref().filter(|_| !link.negated) {
            Some(Operator::Pattern(pattern)) => {
                let root = pattern.parsed().unwrap().root;
                let mut text = Vec::new();
                // Drawing ignores anchors and word boundaries, so a draw may miss.
                for _ in 0..12 {
                    text.clear();
                    draw(&root, dice, &mut text);
                    if pattern.is_match(&text, &mut Meter::new(&self.caches, usize::MAX))
                        == Ok(true)
                    {
                        break;
                    }
                }
                text
            }
            Some(Operator::Phrases(phrases)) => dice.pick(&phrases.list).clone(),
            Some(Operator::Compare(_, operand)) => operand.constant().unwrap_or(b"1").into(),
            Some(Operator::Bytes(set)) => vec![b'a', *dice.pick(&set.bytes().collect::<Vec<_>>())],
            Some(Operator::SqlInjection) => joined(&[
                "1¦a'¦1)¦x\"",
                " or ¦ and ¦ union select ¦; drop table ",
                "1=1¦'b'='b¦name from t¦sleep(2)",
                "¦--¦ #¦/*",
            ]),
            Some(Operator::CrossSiteScripting) => joined(&[
                "¦\">¦'>",
                "<script¦<img¦<a¦<p",
                " src=¦ onerror=¦ href=¦ title=",
                "x¦javascript:f()¦'f(1)'",
                "¦>",
            ]),
            _ => dice.escaped_text(),
        }
    }

    /// Now and then adds other text, or an encoding that the rule undoes.
    fn disguise(&mut self, mut text: Vec<u8>, link: &Link) -> Vec<u8> {
        let dice = &mut self.dice;
        if dice.one_in(6) {
            text = [dice.word("¦see ¦1 ¦a=").as_bytes(), &text, dice.word("¦ too¦.¦ é").as_bytes()]
                .concat();
        }
        let Some(transform) =
            (!link.transforms.is_empty() && dice.one_in(3)).then(|| *dice.pick(&link.transforms))
        else {
            return text;
        };
        if transform == Transform::Base64Decode {
            return base64::prelude::BASE64_STANDARD.encode(text).into();
        }
        let encode = |byte: &u8| match (transform, dice.below(6)) {
            (Transform::UrlDecodeUni, 0) => format!("%{byte:02x}").into(),
            (Transform::UrlDecodeUni, 1) => format!("%u{byte:04X}").into(),
            (Transform::HtmlEntityDecode, 0) => format!("&#{byte};").into(),
            (Transform::HtmlEntityDecode, 1) => format!("&#x{byte:x};").into(),
            (Transform::JsDecode, 0) => format!("\\u{byte:04x}").into(),
            (Transform::JsDecode | Transform::EscapeSeqDecode, 1) => {
                format!("\\x{byte:02x}").into()
            }
            (Transform::CssDecode, 0) => format!("\\{byte:x} ").into(),
            (Transform::Lowercase | Transform::CmdLine, 0 | 1) => vec![byte.to_ascii_uppercase()],
            (Transform::CmdLine, 2) => vec![b'^', *byte],
            (Transform::RemoveNulls, 0) => vec![0, *byte],
            (Transform::ReplaceComments, _) if *byte == b' ' => b"/*c*/".into(),
            _ => vec![*byte],
        };
        text.iter().flat_map(encode).collect()
    }

    fn place(&mut self, target: &Target, text: Vec<u8>, draft: &mut Draft) {
        let Kind::Stored(sources, view) = target.variable.kind else { return };
        let dice = &mut self.dice;
        let key = if let Selector::Key(key) = &target.selector {
            key.to_vec()
        } else {
            dice.word("q¦note¦data").into()
        };
        let pair =
            if view == View::Names { (text.clone(), b"1".into()) } else { (key, text.clone()) };
        match dice.pick(sources) {
            Source::Headers if target.count && dice.one_in(2) => draft.remove_header(&pair.0),
            Source::Headers => draft.set_header(&pair.0, &pair.1),
            Source::QueryArguments => draft.query.push(pair),
            Source::BodyArguments => draft.add_field(pair, dice),
            Source::Cookies => draft.cookies.push(pair),
            Source::Files => draft.add_file(pair.0, pair.1, None),
            Source::PartHeaders => draft.add_file(b"upload".into(), b"a.txt".into(), Some(text)),
            Source::XmlText => draft.add_xml(b"1", &text),
            Source::XmlAttributes => draft.add_xml(&text, b"1"),
            Source::Body => {
                draft.set_raw_body(dice.word("text/plain¦application/x-www-form-urlencoded"), text)
            }
            Source::Path | Source::Basename | Source::Uri => {
                draft.path = [b"/", &percent_encoded(&text, b"/.~-_")[..]].concat()
            }
            Source::RawUri | Source::Query | Source::RequestLine => {
                draft.path =
                    [
                        b"/?",
                        &percent_encoded(
                            &text,
                            &ByteSet::range(33, 126).bytes().collect::<Vec<_>>(),
                        )[..],
                    ]
                    .concat();
            }
            Source::Method if text.iter().all(u8::is_ascii_alphabetic) && !text.is_empty() => {
                draft.method = Some(text)
            }
            Source::ResponseBody => draft.exchange.response = text,
            Source::Status => draft.exchange.status = 500,
            _ => draft.bend(dice),
        }
    }
}

fn draw(node: &Node, dice: &mut Dice, text: &mut Vec<u8>) {
    match node {
        Node::Set(set) => {
            let plain = !(!*set | !ByteSet::range(32, 126));
            let bytes: Vec<u8> =
                if plain.len() == 0 || dice.one_in(40) { *set } else { plain }.bytes().collect();
            text.push(*dice.pick(&bytes));
        }
        Node::Sequence(nodes) => nodes.iter().for_each(|node| draw(node, dice, text)),
        Node::Choice(nodes) => draw(dice.pick(nodes), dice, text),
        Node::Repeat { node, min, max, .. } => {
            let count = (min + dice.pick(&[0, 0, 0, 1, 1, 2])).min(max.unwrap_or(u32::MAX));
            (0..count).for_each(|_| draw(node, dice, text));
        }
        Node::Group(_, node) | Node::Atomic(node) => draw(node, dice, text),
        Node::Look(_) | Node::Around { .. } | Node::Backreference { .. } => {}
    }
}
