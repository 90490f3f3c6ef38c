//! Owners' regular expressions, matched in linear time and under a meter.
//!
//! The lazy DFA is stepped by hand so that each state that it builds is paid for. The `regex`
//! crate would instead fall back to an engine that is far slower and cannot be stopped.

mod backtrack;
pub(crate) mod parse;

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, NFA, WhichCaptures};
use regex_automata::{Anchored, Input, MatchKind};
use regex_syntax::hir::{self, Hir};

use self::backtrack::Backtracker;
use self::parse::{Node, Parsed};
use crate::byteset::ByteSet;
use crate::meter::{Exhausted, Meter};
use crate::need::Need;

const MAX_SOURCE: usize = 256 << 10;
const MAX_AUTOMATON: usize = 4 << 20;
const CACHE_CAPACITY: usize = 2 << 20;

/// Where the whole match and the first nine groups lie.
pub(crate) type Groups = [Option<Range<usize>>; 10];

pub(crate) struct Pattern {
    pub(crate) source: String,
    caseless: bool,
    /// Picks this pattern's two caches in the meter.
    number: usize,
    groups: usize,
    forward: DFA,
    /// Confirms a match, where `forward` accepts more than the pattern does.
    backtracker: Option<Backtracker>,
    // Most patterns never match, so what only a match needs is built at the first one.
    reverse: OnceLock<Option<DFA>>,
    grouper: OnceLock<Option<PikeVM>>,
}

impl Pattern {
    /// `number` must differ for each pattern of a rule set.
    pub(crate) fn new(source: &str, caseless: bool, number: usize) -> Result<Self, String> {
        if source.len() > MAX_SOURCE {
            return Err("the pattern is longer than 256KiB".into());
        }
        let parsed = parse::parse(source, caseless)?;
        let forward = automaton(&parsed, false)
            .ok_or("the pattern compiles to more than 4MiB; lower its counts or split it")?;
        Ok(Self {
            source: source.into(),
            caseless,
            number,
            groups: parsed.groups as usize,
            forward,
            backtracker: (!parsed.regular).then(|| Backtracker::new(&parsed)).transpose()?,
            reverse: OnceLock::new(),
            grouper: OnceLock::new(),
        })
    }

    /// Bytes of memory, with all that may be built later.
    pub(crate) fn size(&self) -> usize {
        3 * self.forward.get_nfa().memory_usage()
            + self.backtracker.as_ref().map_or(0, Backtracker::size)
    }

    pub(crate) fn need(&self) -> Need {
        self.parsed().map(|parsed| Need::of_pattern(&parsed.root)).unwrap_or_default()
    }

    pub(crate) fn is_match(&self, text: &[u8], meter: &mut Meter<'_>) -> Result<bool, Exhausted> {
        if self.backtracker.is_some() {
            return Ok(self.find(text, meter)?.is_some());
        }
        Ok(self.end(text, true, meter)?.is_some())
    }

    pub(crate) fn find(
        &self,
        text: &[u8],
        meter: &mut Meter<'_>,
    ) -> Result<Option<Groups>, Exhausted> {
        let Some(end) = self.end(text, false, meter)? else { return Ok(None) };
        let start = self.start(text, end, meter)?;
        let mut groups = Groups::default();
        if let Some(backtracker) = &self.backtracker {
            let Some(registers) = backtracker.find(text, start, meter)? else { return Ok(None) };
            for (group, pair) in groups.iter_mut().zip(registers.chunks(2)).take(self.groups + 1) {
                *group = pair[0].zip(pair[1]).map(|(start, end)| start..end.max(start));
            }
        } else if self.groups > 0 {
            let grouper = self.grouper.get_or_init(|| {
                PikeVM::new_from_nfa(compile(&self.parsed()?, false, WhichCaptures::All)?).ok()
            });
            let grouper = grouper.as_ref().ok_or(Exhausted)?;
            meter.spend(
                (end - start + 16).saturating_mul(8 + grouper.get_nfa().states().len() / 2),
            )?;
            let mut found = grouper.create_captures();
            let input = Input::new(text).span(start..end).anchored(Anchored::Yes);
            grouper.search(&mut grouper.create_cache(), &input, &mut found);
            groups = std::array::from_fn(|group| found.get_group(group).map(|span| span.range()));
        } else {
            groups[0] = Some(start..end);
        }
        Ok(Some(groups))
    }

    fn end(
        &self,
        text: &[u8],
        earliest: bool,
        meter: &mut Meter<'_>,
    ) -> Result<Option<usize>, Exhausted> {
        meter.with_cache(2 * self.number, &self.forward, |cache, work| {
            let state = self.forward.start_state_forward(cache, &Input::new(text));
            let walk = Walk { dfa: &self.forward, cache, work, earliest };
            walk.along(state.map_err(|_| Exhausted)?, text.iter().copied())
        })
    }

    fn start(&self, text: &[u8], end: usize, meter: &mut Meter<'_>) -> Result<usize, Exhausted> {
        let dfa = self.reverse.get_or_init(|| automaton(&self.parsed()?, true));
        let dfa = dfa.as_ref().ok_or(Exhausted)?;
        let length = meter.with_cache(2 * self.number + 1, dfa, |cache, work| {
            let input = Input::new(text).span(0..end).anchored(Anchored::Yes);
            let state = dfa.start_state_reverse(cache, &input).map_err(|_| Exhausted)?;
            Walk { dfa, cache, work, earliest: false }
                .along(state, text[..end].iter().rev().copied())
        })?;
        Ok(end - length.unwrap_or(end))
    }

    pub(crate) fn parsed(&self) -> Option<Parsed> {
        parse::parse(&self.source, self.caseless).ok()
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

struct Walk<'a> {
    dfa: &'a DFA,
    cache: &'a mut Cache,
    work: &'a mut usize,
    earliest: bool,
}

impl Walk<'_> {
    /// How many bytes lie before the end of the match.
    fn along(
        mut self,
        mut state: LazyStateID,
        bytes: impl ExactSizeIterator<Item = u8>,
    ) -> Result<Option<usize>, Exhausted> {
        let length = bytes.len();
        self.spend(16 + length)?;
        let mut found = None;
        for (at, byte) in bytes.enumerate() {
            if state.is_tagged() {
                state = self.step_slowly(state, byte, false)?;
            } else {
                let next = self.dfa.next_state_untagged(self.cache, state, byte);
                if !next.is_tagged() {
                    state = next;
                    continue;
                }
                state = if next.is_unknown() { self.step_slowly(state, byte, true)? } else { next };
            }
            // The automaton reports a match one byte late.
            if state.is_match() {
                found = Some(at);
            }
            if state.is_dead() || self.earliest && found.is_some() {
                return Ok(found);
            }
        }
        let state = self.dfa.next_eoi_state(self.cache, state).map_err(|_| Exhausted)?;
        Ok(if state.is_match() { Some(length) } else { found })
    }

    fn step_slowly(
        &mut self,
        state: LazyStateID,
        byte: u8,
        unknown: bool,
    ) -> Result<LazyStateID, Exhausted> {
        let before = self.cache.memory_usage();
        let next = self.dfa.next_state(self.cache, state, byte).map_err(|_| Exhausted)?;
        let after = self.cache.memory_usage();
        if unknown || after != before {
            self.spend(
                200 + self.dfa.get_nfa().states().len() / 4 + 2 * after.saturating_sub(before),
            )?;
        }
        Ok(next)
    }

    fn spend(&mut self, work: usize) -> Result<(), Exhausted> {
        *self.work = self.work.checked_sub(work).ok_or(Exhausted)?;
        Ok(())
    }
}

fn automaton(parsed: &Parsed, reverse: bool) -> Option<DFA> {
    let config = DFA::config()
        .cache_capacity(CACHE_CAPACITY)
        .skip_cache_capacity_check(true)
        .match_kind(if reverse { MatchKind::All } else { MatchKind::LeftmostFirst });
    let nfa = compile(parsed, reverse, WhichCaptures::None)?;
    DFA::builder().configure(config).build_from_nfa(nfa).ok()
}

fn compile(parsed: &Parsed, reverse: bool, captures: WhichCaptures) -> Option<NFA> {
    // What is built late has more room, so that a pattern which loaded can always be run.
    let first = !reverse && captures.is_none();
    let config = thompson::Config::new()
        .utf8(false)
        .reverse(reverse)
        .which_captures(captures)
        .nfa_size_limit(Some(if first { MAX_AUTOMATON } else { 4 * MAX_AUTOMATON }));
    thompson::Compiler::new().configure(config).build_from_hir(&widen(&parsed.root)).ok()
}

/// The same pattern if it is regular, and otherwise one that matches wherever it does, and more.
fn widen(node: &Node) -> Hir {
    let repeat = |sub: Hir, min, max, greedy| {
        Hir::repetition(hir::Repetition { min, max, greedy, sub: sub.into() })
    };
    match node {
        Node::Set(set) => {
            let mut ranges: Vec<hir::ClassBytesRange> = Vec::new();
            for byte in set.bytes() {
                match ranges.last_mut() {
                    Some(last) if last.end() + 1 == byte => {
                        *last = hir::ClassBytesRange::new(last.start(), byte);
                    }
                    _ => ranges.push(hir::ClassBytesRange::new(byte, byte)),
                }
            }
            Hir::class(hir::Class::Bytes(hir::ClassBytes::new(ranges)))
        }
        Node::Sequence(nodes) => Hir::concat(nodes.iter().map(widen).collect()),
        Node::Choice(nodes) => {
            // A dead branch keeps `Hir` from pulling a shared start out of the branches, which
            // would change which match is preferred when that start can vary in length.
            let mut branches: Vec<Hir> = nodes.iter().map(widen).collect();
            if branches.iter().all(|branch| matches!(branch.kind(), hir::HirKind::Concat(_))) {
                branches.push(Hir::fail());
            }
            Hir::alternation(branches)
        }
        Node::Repeat { node, min, max, greedy } => repeat(widen(node), *min, *max, *greedy),
        // Only nine groups can be read, and each one more would slow the search for them.
        Node::Group(10.., node) | Node::Atomic(node) => widen(node),
        Node::Group(index, node) => {
            Hir::capture(hir::Capture { index: *index, name: None, sub: widen(node).into() })
        }
        Node::Look(look) => Hir::look(*look),
        Node::Around { .. } => Hir::empty(),
        Node::Backreference { .. } => repeat(widen(&Node::Set(ByteSet::ALL)), 0, None, false),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::meter::Caches;

    fn groups(source: &str, text: &str) -> Option<Vec<String>> {
        let caches = Caches::default();
        let pattern = Pattern::new(source, false, 0).unwrap();
        let found = pattern.find(text.as_bytes(), &mut Meter::new(&caches, 1 << 30)).unwrap()?;
        Some(found.into_iter().flatten().map(|span| text[span].to_owned()).collect())
    }

    #[test]
    fn syntax_means_what_it_does_in_pcre() {
        for (source, text, expected) in [
            (r"[[a]+", "x[a]", &["[a"][..]),
            (r"[]a]+", "x]a", &["]a"]),
            (r"[a&&b]+", "a&b", &["a&b"]),
            (r"[+--]+", "a+,-", &["+,-"]),
            (r"[\w-.]+", "a-.b", &["a-.b"]),
            (r"\<a\>", "<a>", &["<a>"]),
            (r"a{,2}{x", "a{,2}{x", &["a{,2}{x"]),
            (r"\Qa.b\E+", "a.bb", &["a.bb"]),
            (r"^b.c$", "a\nb\nc\nd", &["b\nc"]),
            (r"(a(?i)b|c)D", "CD", &["CD", "C"]),
            (r"(?x) a \  b # c", "a b", &["a b"]),
            (r"[[:alpha:]]\x41\101\x{42}\v", "zAAB\n", &["zAAB\n"]),
            (r"(?<n>\d+)-(\d+?)", "a10-20", &["10-2", "10", "2"]),
            (r"\b(\w+)=\1\b", "a=b cd=cd", &["cd=cd", "cd"]),
            (r"(?<!&amp|&lt);.", "&amp;a&lt;b;c", &[";c"]),
            (r"<\?(?!xml)...", "<?xml <?php", &["<?php"]),
            (r"a\Z", "a\n", &["a"]),
        ] {
            assert_eq!(groups(source, text).expect(source), expected, "{source}");
        }
        assert_eq!(groups("a++a", "aaa"), None);
        assert_eq!(groups("(?i)[^a]", "A"), None);
    }

    #[test]
    fn what_cannot_be_matched_is_refused() {
        let deep = "(".repeat(5000);
        for source in [
            r"\p{L}",
            "(?R)",
            "(*UTF8)a",
            "(a",
            "a)",
            "[a",
            "*a",
            r"\2(a)",
            r"\x{100}",
            "(?<=a+)b",
            "((a{999}){999}){999}",
            "(?=((){9999}){9999})",
            &deep,
        ] {
            assert!(Pattern::new(source, false, 0).is_err(), "{source}");
        }
    }

    #[test]
    fn a_pattern_that_explodes_elsewhere_costs_linear_work() {
        let text = [&[b'a'; 100_000][..], b"!"].concat();
        let caches = Caches::default();
        let regular = Pattern::new("^(a+)+$", false, 0).unwrap();
        assert_eq!(regular.is_match(&text, &mut Meter::new(&caches, 120_000)), Ok(false));

        let irregular = Pattern::new(r"^(a+)+\1$", false, 1).unwrap();
        let mut meter = Meter::new(&caches, usize::MAX);
        assert_eq!(irregular.is_match(&text[99_900..], &mut meter), Err(Exhausted));
    }

    #[test]
    fn an_automaton_that_keeps_growing_runs_out_of_work() {
        let text: Vec<u8> = (0..20_000u32).flat_map(|n| format!("{n:b}").into_bytes()).collect();
        let pattern = Pattern::new("1[01]{40}x", false, 0).unwrap();
        let caches = Caches::default();
        assert_eq!(
            pattern.is_match(&text, &mut Meter::new(&caches, 10 * text.len())),
            Err(Exhausted)
        );
    }

    fn sources() -> impl Strategy<Value = String> {
        let leaves =
            ["a", "b", "ab", "Ba", "abc", "[ab]", "[^a]", ".", r"\b", "^", "$", " ", "(?i:bc)"];
        prop::sample::select(leaves.to_vec()).prop_map(String::from).prop_recursive(4, 24, 3, |inner| {
            let counts = prop::sample::select(vec!["*", "+", "?", "*?", "{2}", "{1,2}?"]);
            prop_oneof![
                3 => prop::collection::vec(inner.clone(), 2..4).prop_map(|parts| parts.concat()),
                2 => (inner.clone(), inner.clone()).prop_map(|(a, b)| format!("({a}|{b})")),
                // A loop's body takes a byte, as engines differ on loops that take none.
                1 => (inner, counts).prop_map(|(a, count)| format!("(?:{a}[abc]){count}")),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(400))]

        #[test]
        fn automata_backtracker_and_need_agree(source in sources(), texts in prop::collection::vec("[abcB \n]{0,8}", 12)) {
            let caches = Caches::default();
            let mut meter = Meter::new(&caches, 1 << 30);
            let automata = Pattern::new(&source, false, 0).unwrap();
            let backtracking = Pattern::new(&format!("(?=){source}"), false, 1).unwrap();
            let need = automata.need();
            for text in texts.iter().map(String::as_bytes) {
                let found = automata.find(text, &mut meter).unwrap();
                prop_assert_eq!(&found, &backtracking.find(text, &mut meter).unwrap());
                prop_assert_eq!(found.is_some(), automata.is_match(text, &mut meter).unwrap());
                let lower = text.to_ascii_lowercase();
                let has_word = need.words.iter().any(|word| memchr::memmem::find(&lower, word).is_some());
                let is_met = need.admits(text.len(), &ByteSet::of(text)) && (has_word || need.words.is_empty());
                prop_assert!(is_met || found.is_none());
            }
        }
    }
}
