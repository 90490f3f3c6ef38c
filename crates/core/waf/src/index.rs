//! Finds, for each value of a request, the rules whose first link matches it.
//!
//! A value goes through each distinct series of transformations once, and through none that could
//! not change it. One pass over each distinct result then finds the rules whose required words are
//! in it, and only those rules' operators run.

use std::collections::{BTreeMap, HashMap};

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use crate::byteset::ByteSet;
use crate::fields::Fields;
use crate::meter::{Exhausted, Meter};
use crate::need::Need;
use crate::rule::{Link, Rule};
use crate::transform::{Transform, UnicodeMap};
use crate::variable::{Kind, Selector, Source, View};

/// Up to this many bytes of words, the faster and much larger kind of automaton is used.
const SMALL_VOCABULARY: usize = 8 << 10;
/// Later rules are indexed by their bytes alone.
const MAX_VOCABULARY: usize = 16 << 20;
/// For all the transformed forms of one value.
const FORM_BYTES: usize = 16 << 20;
const FORM_BYTES_A_BYTE: usize = 16;

/// A rule's position in its phase, and the number of a field that it matches.
pub(crate) type Hit = (usize, usize);

/// One phase's index.
#[derive(Debug, Default)]
pub(crate) struct Index {
    gates: Vec<Gate>,
    /// A tree of transformations. Step `n` is `steps[n - 1]`, and step 0 is the value as it came.
    steps: Vec<(usize, Transform)>,
    groups: Vec<Group>,
    finder: Option<AhoCorasick>,
    /// The gates that each of the finder's words may open.
    word_gates: Vec<Vec<usize>>,
}

/// Stands in front of one rule's operator.
#[derive(Debug)]
struct Gate {
    position: usize,
    need: Need,
}

/// The rules that read one source's names, or its values.
#[derive(Debug)]
struct Group {
    source: Source,
    names: bool,
    for_all: Lanes,
    by_key: HashMap<Box<[u8]>, Lanes>,
}

type Lanes = Vec<Lane>;

/// The gates behind one series of transformations, in order.
#[derive(Debug, Default)]
struct Lane {
    step: usize,
    wordless: Vec<usize>,
    worded: Vec<usize>,
}

impl Index {
    /// Whether the link's result depends on nothing that rules can change.
    pub(crate) fn takes(link: &Link) -> bool {
        let is_fixed = link.operator.as_ref().is_some_and(|operator| {
            operator.operand().is_none_or(|operand| operand.constant().is_some())
        });
        is_fixed
            && link.targets.iter().all(|t| matches!(t.variable.kind, Kind::Stored(..)) && !t.count)
    }

    pub(crate) fn new<'a>(rules: impl Iterator<Item = (usize, &'a Link)>) -> Result<Self, String> {
        let mut index = Self::default();
        let mut step_numbers = HashMap::new();
        let mut lanes: BTreeMap<_, Lane> = BTreeMap::new();
        let mut words: BTreeMap<Vec<u8>, Vec<usize>> = BTreeMap::new();
        let mut vocabulary = 0;
        for (gate, (position, link)) in rules.enumerate() {
            let operator = link.operator.as_ref().filter(|_| !link.negated);
            let mut need = operator.map(|operator| operator.need()).unwrap_or_default();
            let own_words = std::mem::take(&mut need.words);
            vocabulary += own_words.iter().map(Vec::len).sum::<usize>();
            let worded = !own_words.is_empty() && vocabulary <= MAX_VOCABULARY;
            own_words
                .into_iter()
                .filter(|_| worded)
                .for_each(|word| words.entry(word).or_default().push(gate));
            index.gates.push(Gate { position, need });

            let mut path = vec![0];
            for transform in &link.transforms {
                let step = (path[path.len() - 1], *transform);
                path.push(*step_numbers.entry(step).or_insert_with(|| {
                    index.steps.push(step);
                    index.steps.len()
                }));
            }
            let tested = &path[if link.multi_match { 0 } else { path.len() - 1 }..];
            for target in &link.targets {
                let Kind::Stored(sources, view) = target.variable.kind else { continue };
                // Exclusions and patterns for keys are left to the evaluator, which has the last word.
                let key = if let Selector::Key(key) = &target.selector { Some(key) } else { None };
                for (source, step) in
                    sources.iter().flat_map(|s| tested.iter().map(move |step| (*s, *step)))
                {
                    let lane = lanes.entry((source, view == View::Names, key, step)).or_default();
                    let gates = if worded { &mut lane.worded } else { &mut lane.wordless };
                    if gates.last() != Some(&gate) {
                        gates.push(gate);
                    }
                }
            }
        }
        for ((source, names, key, step), lane) in lanes {
            let last = index.groups.pop_if(|group| (group.source, group.names) == (source, names));
            let mut group = last.unwrap_or(Group {
                source,
                names,
                for_all: Vec::new(),
                by_key: HashMap::new(),
            });
            let lanes =
                key.map_or(&mut group.for_all, |key| group.by_key.entry(key.clone()).or_default());
            lanes.push(Lane { step, ..lane });
            index.groups.push(group);
        }
        if !words.is_empty() {
            let kind = if vocabulary <= SMALL_VOCABULARY {
                AhoCorasickKind::DFA
            } else {
                AhoCorasickKind::ContiguousNFA
            };
            let finder = AhoCorasick::builder()
                .ascii_case_insensitive(true)
                .kind(Some(kind))
                .build(words.keys());
            index.finder = Some(finder.map_err(|_| "the rules have too many words to look for")?);
            index.word_gates = words.into_values().collect();
        }
        Ok(index)
    }

    /// Sorted. `wanted` says whether a rule is still in force.
    pub(crate) fn hits(
        &self,
        rules: &[Rule],
        fields: &Fields,
        unicode: &UnicodeMap,
        wanted: impl Fn(&Rule) -> bool,
        meter: &mut Meter<'_>,
    ) -> Result<Vec<Hit>, Exhausted> {
        let mut hits = Vec::new();
        let mut value = Value {
            index: self,
            unicode,
            original: &[],
            forms: Vec::new(),
            used: 0,
            form_at: Vec::new(),
            seen: Vec::new(),
            room: 0,
        };
        let mut key = Vec::new();
        for group in &self.groups {
            for (number, field) in fields.of(group.source) {
                let keyed = (!group.by_key.is_empty()).then(|| {
                    key.clear();
                    key.extend(fields.get(field.key).iter().map(u8::to_ascii_lowercase));
                    group.by_key.get(key.as_slice())
                });
                let keyed = keyed.flatten().map_or(&[][..], Vec::as_slice);
                if keyed.is_empty() && group.for_all.is_empty() {
                    continue;
                }
                meter.spend(16 + self.steps.len() / 4)?;
                value.start(fields.get(if group.names { field.key } else { field.value }));
                for lane in group.for_all.iter().chain(keyed) {
                    value.try_lane(lane, rules, &wanted, meter, |position| {
                        hits.push((position, number))
                    })?;
                }
            }
        }
        hits.sort_unstable();
        hits.dedup();
        Ok(hits)
    }
}

/// One value in all its forms. The buffers are kept for the next value.
struct Value<'a> {
    index: &'a Index,
    unicode: &'a UnicodeMap,
    original: &'a [u8],
    /// The first has no text of its own: it is `original`.
    forms: Vec<Form>,
    used: usize,
    /// For each step, the form that it gives, once known.
    form_at: Vec<Option<usize>>,
    /// A bit for each word, clear between passes.
    seen: Vec<u64>,
    room: usize,
}

#[derive(Default)]
struct Form {
    text: Vec<u8>,
    bytes: Option<ByteSet>,
    searched: bool,
    /// The gates whose words it has.
    gates: Vec<usize>,
    /// The `multiMatch` rules that have had it already.
    tried: Vec<usize>,
}

impl<'a> Value<'a> {
    fn start(&mut self, original: &'a [u8]) {
        (self.original, self.used) = (original, 0);
        self.room = FORM_BYTES + FORM_BYTES_A_BYTE * original.len();
        self.form_at.clear();
        self.form_at.resize(self.index.steps.len(), None);
        self.blank_form();
        self.used = 1;
    }

    fn try_lane(
        &mut self,
        lane: &Lane,
        rules: &[Rule],
        wanted: impl Fn(&Rule) -> bool,
        meter: &mut Meter<'_>,
        mut hit: impl FnMut(usize),
    ) -> Result<(), Exhausted> {
        let form = self.form(lane.step, meter)?;
        if !lane.worded.is_empty() {
            self.search(form, meter)?;
        }
        let Form { text, bytes, gates, tried, .. } = &mut self.forms[form];
        let text = if form == 0 { self.original } else { text };
        meter.spend(4 + 2 * lane.wordless.len() + 4 * gates.len())?;
        let worded = gates.iter().filter(|gate| lane.worded.binary_search(gate).is_ok());
        for gate in lane.wordless.iter().chain(worded) {
            let Gate { position, need } = &self.index.gates[*gate];
            if !need.admits(text.len(), bytes.get_or_insert_with(|| ByteSet::of(text))) {
                continue;
            }
            let rule = &rules[*position];
            let link = &rule.links[0];
            let Some(operator) = link.operator.as_ref().filter(|_| wanted(rule)) else { continue };
            if link.multi_match {
                meter.spend(tried.len())?;
                if tried.contains(gate) {
                    continue;
                }
                tried.push(*gate);
            }
            let operand =
                operator.operand().and_then(|operand| operand.constant()).unwrap_or_default();
            // A value that is too hard is for the evaluator to refuse: an exclusion may spare it.
            if operator.matches(text, operand, meter) != Ok(link.negated) {
                meter.spend(64)?;
                hit(*position);
            }
        }
        Ok(())
    }

    fn form(&mut self, step: usize, meter: &mut Meter<'_>) -> Result<usize, Exhausted> {
        let Some(step) = step.checked_sub(1) else { return Ok(0) };
        if let Some(form) = self.form_at[step] {
            return Ok(form);
        }
        let (parent, transform) = self.index.steps[step];
        let mut form = self.form(parent, meter)?;
        let Form { text, bytes, .. } = &mut self.forms[form];
        let text = if form == 0 { self.original } else { text };
        if transform.may_change(bytes.get_or_insert_with(|| ByteSet::of(text))) {
            meter.spend(16 + 2 * text.len())?;
            self.blank_form();
            let mut out = std::mem::take(&mut self.forms[self.used].text);
            transform.apply(self.text(form), self.unicode, &mut out);
            // Different series often end in the same text, such as the value in lower case.
            meter.spend(self.used)?;
            let same = (0..self.used).find(|earlier| self.text(*earlier) == out);
            form = same.unwrap_or(self.used);
            self.room = self.room.checked_sub(same.map_or(out.len(), |_| 0)).ok_or(Exhausted)?;
            self.forms[self.used].text = out;
            self.used += usize::from(same.is_none());
        }
        self.form_at[step] = Some(form);
        Ok(form)
    }

    fn search(&mut self, form: usize, meter: &mut Meter<'_>) -> Result<(), Exhausted> {
        let Form { text, searched, gates, .. } = &mut self.forms[form];
        let Some(finder) = self.index.finder.as_ref().filter(|_| !*searched) else { return Ok(()) };
        let text = if form == 0 { self.original } else { text };
        *searched = true;
        meter.spend(16 + 3 * text.len())?;
        for word in finder.find_overlapping_iter(text).map(|found| found.pattern().as_usize()) {
            meter.spend(4)?;
            self.seen.resize(self.index.word_gates.len().div_ceil(64), 0);
            if self.seen[word / 64] >> (word % 64) & 1 == 0 {
                self.seen[word / 64] |= 1 << (word % 64);
                gates.push(word);
            }
        }
        // Until here the list has held words. Each is now replaced by its gates.
        let words = gates.len();
        for at in 0..words {
            let word = gates[at];
            self.seen[word / 64] = 0;
            meter.spend(8 * self.index.word_gates[word].len())?;
            gates.extend_from_slice(&self.index.word_gates[word]);
        }
        gates.drain(..words);
        gates.sort_unstable();
        gates.dedup();
        Ok(())
    }

    fn text(&self, form: usize) -> &[u8] {
        if form == 0 { self.original } else { &self.forms[form].text }
    }

    /// Makes `forms[used]` ready.
    fn blank_form(&mut self) {
        let Some(form) = self.forms.get_mut(self.used) else {
            return self.forms.push(Form::default());
        };
        form.text.clear();
        form.gates.clear();
        form.tried.clear();
        (form.bytes, form.searched) = (None, false);
    }
}
