//! Reads the terms of a rule: targets, operators and macros.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use ipnet::IpNet;

use super::syntax;
use crate::byteset::ByteSet;
use crate::meter::COMPUTED_PATTERNS;
use crate::operator::{Comparison, Operator, Phrases};
use crate::pattern::Pattern;
use crate::rule::{Piece, Template};
use crate::variable::{Kind, Selector, Sources, Target, VARIABLES, Variable};

const MAX_COMPILED: usize = 128 << 20;
const MAX_SLOTS: usize = 4096;

const OPERATORS: &[&str] = &[
    "beginsWith",
    "contains",
    "containsWord",
    "detectSQLi",
    "detectXSS",
    "endsWith",
    "eq",
    "ge",
    "gt",
    "ipMatch",
    "ipMatchFromFile",
    "le",
    "lt",
    "noMatch",
    "pm",
    "pmFromFile",
    "rx",
    "streq",
    "strmatch",
    "unconditionalMatch",
    "validateByteRange",
    "validateUrlEncoding",
    "validateUtf8Encoding",
    "within",
];

/// What the rules of a set have in common.
#[derive(Default)]
pub(super) struct Terms {
    pub(super) slots: Vec<Box<[u8]>>,
    pub(super) slot_numbers: HashMap<Box<[u8]>, usize>,
    pub(super) sources: Sources,
    /// Set by a term that ModSecurity knows and Phoenix lacks, and taken by the rule that has it.
    pub(super) unsupported: Option<String>,
    /// Taken in the same way.
    pub(super) lasting_reads: Vec<String>,
    patterns: HashMap<(String, bool), Arc<Pattern>>,
    phrases: HashMap<String, Arc<Phrases>>,
    size: usize,
}

impl Terms {
    pub(super) fn new() -> Self {
        let slots: Vec<Box<[u8]>> = (b'0'..=b'9').map(|digit| [digit].into()).collect();
        Self { slot_numbers: slots.iter().cloned().zip(0..).collect(), slots, ..Self::default() }
    }

    pub(super) fn slot(&mut self, name: &[u8]) -> Result<usize, String> {
        let next = self.slots.len();
        let name: Box<[u8]> = name.to_ascii_lowercase().into();
        let number = *self.slot_numbers.entry(name.clone()).or_insert(next);
        if number == next {
            self.slots.push(name);
        }
        if number < MAX_SLOTS {
            Ok(number)
        } else {
            Err("the rules name more than 4096 keys of TX".into())
        }
    }

    /// The targets to read, and those with a `!`.
    pub(super) fn targets(&mut self, text: &str) -> Result<(Vec<Target>, Vec<Target>), String> {
        let (mut wanted, mut excluded) = (Vec::new(), Vec::new());
        for (name, selector) in syntax::targets(text)? {
            match name.strip_prefix('!') {
                Some(name) => excluded.push(self.target(name, selector)?),
                None => wanted.push(self.target(name, selector)?),
            }
        }
        Ok((wanted, excluded))
    }

    fn target(&mut self, name: &str, mut selector: Option<&str>) -> Result<Target, String> {
        let (count, name) = name.strip_prefix('&').map_or((false, name), |name| (true, name));
        let mut variable = Variable::named(name).ok_or_else(|| {
            unknown("variable", name, VARIABLES.iter().map(|variable| variable.name))
        })?;
        if let Some(path) = selector.take_if(|_| variable.name == "XML") {
            variable = Variable::named(&format!("XML:{path}"))
                .ok_or(format!("the XPath `{path}` is not supported; `/*` and `//@*` are"))?;
        }
        match variable.kind {
            Kind::Stored(sources, _) => self.sources.add(sources),
            Kind::Empty => {
                let key = selector.filter(|key| !key.starts_with('/')).unwrap_or_default();
                self.lasting_reads.push(format!("{}.{key}", variable.name).to_ascii_lowercase());
            }
            Kind::Unsupported => {
                self.unsupported = Some(format!("{} is not supported", variable.name))
            }
            _ => {}
        }
        let selector = match selector {
            None => Selector::All,
            Some(_) if !variable.has_keys() => {
                return Err(format!("{} has no keys", variable.name));
            }
            Some("") => return Err(format!("a key must follow `{}:`", variable.name)),
            Some(key) => match key.strip_prefix('/').and_then(|key| key.strip_suffix('/')) {
                Some(source) => Selector::Pattern(self.pattern(source, true)?),
                None if variable.kind == Kind::Tx => Selector::Slot(self.slot(key.as_bytes())?),
                None => Selector::Key(key.to_ascii_lowercase().into_bytes().into()),
            },
        };
        Ok(Target { variable, selector, count })
    }

    pub(super) fn template(&mut self, mut rest: &str) -> Result<Template, String> {
        let mut pieces = Vec::new();
        let text = |text: &str| (!text.is_empty()).then(|| Piece::Text(text.as_bytes().into()));
        while let Some((before, name, key, after)) = next_macro(rest) {
            pieces.extend(text(before));
            let of_rule =
                key.filter(|_| name.eq_ignore_ascii_case("rule")).map(str::to_ascii_lowercase);
            pieces.push(match of_rule.as_deref() {
                Some("id") => Piece::RuleId,
                Some("msg") => Piece::RuleMessage,
                Some("severity") => Piece::RuleSeverity,
                _ => Piece::Value(self.target(name, key)?),
            });
            rest = after;
        }
        pieces.extend(text(rest));
        Ok(Template(pieces))
    }

    pub(super) fn pattern(&mut self, source: &str, caseless: bool) -> Result<Arc<Pattern>, String> {
        let key = (source.to_owned(), caseless);
        if let Some(pattern) = self.patterns.get(&key) {
            return Ok(pattern.clone());
        }
        let pattern =
            Arc::new(Pattern::new(source, caseless, COMPUTED_PATTERNS + self.patterns.len())?);
        self.grow(pattern.size())?;
        self.patterns.insert(key, pattern.clone());
        Ok(pattern)
    }

    /// `data` is the text of the files that the operator names.
    pub(super) fn operator(
        &mut self,
        name: &str,
        operand: &str,
        data: &str,
    ) -> Result<Operator, String> {
        let lines = || data_lines(data);
        let comparison = match name.to_ascii_lowercase().as_str() {
            "pm" | "pmfromfile" | "pmf" | "ipmatch" | "ipmatchfromfile" | "ipmatchf"
                if operand.trim().is_empty() =>
            {
                return Err(format!("@{name} has nothing after it, so it could never match"));
            }
            "rx" if next_macro(operand)
                .is_some_and(|(_, name, ..)| Variable::named(name).is_some()) =>
            {
                return Ok(Operator::ComputedPattern(self.template(operand)?));
            }
            "rx" => return Ok(Operator::Pattern(self.pattern(operand, false)?)),
            "pm" => return self.phrases(operand.split_whitespace(), true),
            "pmfromfile" | "pmf" => return self.phrases(lines(), false),
            "ipmatch" => {
                return self.networks(operand.split([',', ' ']).filter(|word| !word.is_empty()));
            }
            "ipmatchfromfile" | "ipmatchf" => {
                return self.networks(lines().map(|line| line.split('#').next().unwrap_or(line)));
            }
            "validatebyterange" => {
                return byte_ranges(operand).map(|allowed| Operator::Bytes(!allowed));
            }
            "validateurlencoding" => return Ok(Operator::BadUrlEncoding),
            "validateutf8encoding" => return Ok(Operator::BadUtf8),
            "detectsqli" => return Ok(Operator::SqlInjection),
            "detectxss" => return Ok(Operator::CrossSiteScripting),
            "unconditionalmatch" => return Ok(Operator::Always(true)),
            "nomatch" => return Ok(Operator::Always(false)),
            "fuzzyhash" | "geolookup" | "gsblookup" | "inspectfile" | "rbl" | "rsub"
            | "rxglobal" | "validatedtd" | "validatehash" | "validateschema" | "verifycc"
            | "verifycpf" | "verifyssn" | "verifysvnr" => {
                self.unsupported = Some(format!("the operator @{name} is not supported"));
                return Ok(Operator::Always(false));
            }
            "contains" | "strmatch" => Comparison::Contains,
            "containsword" => Comparison::ContainsWord,
            "beginswith" => Comparison::BeginsWith,
            "endswith" => Comparison::EndsWith,
            "streq" => Comparison::Equals,
            "within" => Comparison::Within,
            "eq" => Comparison::Number(Ordering::Equal, true),
            "gt" => Comparison::Number(Ordering::Greater, true),
            "lt" => Comparison::Number(Ordering::Less, true),
            "ge" => Comparison::Number(Ordering::Less, false),
            "le" => Comparison::Number(Ordering::Greater, false),
            _ => return Err(unknown("operator", name, OPERATORS.iter().copied())),
        };
        Ok(Operator::Compare(comparison, self.template(operand)?))
    }

    fn phrases<'a>(
        &mut self,
        phrases: impl Iterator<Item = &'a str>,
        inline: bool,
    ) -> Result<Operator, String> {
        let phrases: Vec<&str> = phrases.collect();
        let key = format!("{inline}\n{}", phrases.join("\n"));
        if let Some(phrases) = self.phrases.get(&key) {
            return Ok(Operator::Phrases(phrases.clone()));
        }
        // Counted before it is built, with its share of the index.
        self.grow(32 * key.len())?;
        let bytes = |phrase: &&str| {
            inline.then(|| with_hex(phrase)).flatten().unwrap_or_else(|| phrase.as_bytes().into())
        };
        let list: Vec<Vec<u8>> = phrases.iter().map(bytes).collect();
        let finder = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(&list)
            .map_err(|_| "the list of phrases is too large")?;
        let phrases = Arc::new(Phrases { list, finder });
        self.phrases.insert(key, phrases.clone());
        Ok(Operator::Phrases(phrases))
    }

    fn networks<'a>(&mut self, words: impl Iterator<Item = &'a str>) -> Result<Operator, String> {
        let parse = |word: &str| {
            let network = word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from));
            network.map_err(|_| format!("`{word}` is not an IP address or network"))
        };
        let networks = words.map(str::trim).map(parse).collect::<Result<Vec<IpNet>, _>>()?;
        self.grow(4 * size_of_val(networks.as_slice()))?;
        let mut networks = IpNet::aggregate(&networks);
        networks.sort_unstable();
        Ok(Operator::Networks(networks.into()))
    }

    pub(super) fn grow(&mut self, bytes: usize) -> Result<(), String> {
        self.size += bytes;
        if self.size > MAX_COMPILED {
            Err("the rules compile to more than 128MiB".into())
        } else {
            Ok(())
        }
    }
}

pub(super) fn data_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
}

/// The text before the first macro, its variable and key, and the text after it.
fn next_macro(text: &str) -> Option<(&str, &str, Option<&str>, &str)> {
    text.match_indices("%{").find_map(|(at, _)| {
        let rest = &text[at + 2..];
        let end = rest.find(['}', '{', ' ']).filter(|end| rest[*end..].starts_with('}'))?;
        let inside = &rest[..end];
        let (name, key) =
            inside.split_once(['.', ':']).map_or((inside, None), |(n, k)| (n, Some(k)));
        let is_name =
            !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_');
        is_name.then_some((&text[..at], name, key, &rest[end + 1..]))
    })
}

/// Snort's way to write bytes in a phrase: `A|42|C`.
fn with_hex(phrase: &str) -> Option<Vec<u8>> {
    let parts: Vec<&str> = phrase.split('|').collect();
    let decode = |(at, part): (usize, &&str)| match at % 2 {
        0 => Some(part.as_bytes().to_vec()),
        _ => hex::decode(part).ok().filter(|bytes| !bytes.is_empty() && at + 1 < parts.len()),
    };
    parts.iter().enumerate().map(decode).collect::<Option<Vec<_>>>().map(|parts| parts.concat())
}

fn byte_ranges(text: &str) -> Result<ByteSet, String> {
    text.split(',').try_fold(ByteSet::default(), |set, range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(set | ByteSet::range(first, last)),
            _ => Err(format!("`{range}` is not a byte or a range of bytes from 0 to 255")),
        }
    })
}

pub(super) fn unknown<'a>(what: &str, word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let word: String = word.chars().take(60).collect();
    match notation::nearest(&word, known) {
        Some(nearest) => {
            format!("the {what} `{word}` is unknown or not supported; is it `{nearest}`?")
        }
        None => format!("the {what} `{word}` is unknown or not supported"),
    }
}
