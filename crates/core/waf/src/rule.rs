//! Rules as they are once loaded.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::body::Processor;
use crate::bundle::Place;
use crate::operator::Operator;
use crate::transform::{Transform, UnicodeMap};
use crate::variable::{Sources, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    RequestHeaders,
    RequestBody,
    ResponseHeaders,
    ResponseBody,
    Logging,
}

impl Phase {
    pub const ALL: [Self; 5] = [
        Self::RequestHeaders,
        Self::RequestBody,
        Self::ResponseHeaders,
        Self::ResponseBody,
        Self::Logging,
    ];
}

/// All that the rule files say, with the exclusions applied.
#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) phases: [Vec<Rule>; 5],
    pub(crate) settings: Settings,
    /// The keys of `TX` that the rules spell out, in lower case. The first ten are the captures.
    pub(crate) slots: Vec<Box<[u8]>>,
    pub(crate) slot_numbers: std::collections::HashMap<Box<[u8]>, usize>,
    pub(crate) removals: Vec<Removal>,
    /// What the rules read.
    pub(crate) sources: Sources,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) engine: Engine,
    pub(crate) request_body: bool,
    pub(crate) body_limit: usize,
    pub(crate) no_files_limit: usize,
    pub(crate) refuse_large_request: bool,
    pub(crate) argument_limit: usize,
    pub(crate) depth_limit: usize,
    pub(crate) file_limit: usize,
    pub(crate) separator: u8,
    pub(crate) response_body: bool,
    pub(crate) response_types: Vec<String>,
    pub(crate) response_limit: usize,
    pub(crate) refuse_large_response: bool,
    pub(crate) unicode: UnicodeMap,
    /// The body parsers that a rule turns on for their usual types. Others go by `Content-Type`.
    pub(crate) chosen_by_rules: Vec<Processor>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            engine: Engine::On,
            request_body: true,
            body_limit: 13_107_200,
            no_files_limit: 1 << 20,
            refuse_large_request: true,
            argument_limit: 10_000,
            depth_limit: 512,
            file_limit: 1000,
            separator: b'&',
            response_body: true,
            response_types: vec!["text/plain".into(), "text/html".into()],
            response_limit: 512 << 10,
            refuse_large_response: false,
            unicode: UnicodeMap::default(),
            chosen_by_rules: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    On,
    DetectionOnly,
    Off,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) id: u32,
    pub(crate) phase: Phase,
    pub(crate) place: Place,
    /// The rule itself, then the rules chained to it.
    pub(crate) links: Vec<Link>,
    pub(crate) action: Action,
    /// What `block` stands for.
    pub(crate) default_action: Action,
    pub(crate) status: Option<u16>,
    pub(crate) log: bool,
    pub(crate) message: Template,
    pub(crate) data: Template,
    pub(crate) severity: Option<&'static str>,
    pub(crate) tags: Vec<String>,
    /// Done once the whole chain has matched.
    pub(crate) controls: Vec<Control>,
    pub(crate) skip: Option<Skip>,
    /// The position in the phase that `skip` leads to.
    pub(crate) jump: Option<usize>,
    /// An error, unless no request can reach the link that it is about.
    pub(crate) unsupported: Option<(Place, String)>,
    /// The keys that it uses in collections that outlive a request: `ip.hits`, or `ip.` for any.
    pub(crate) lasting_reads: Vec<String>,
    pub(crate) lasting_writes: Vec<String>,
}

impl Rule {
    /// Whether it reports or decides something, rather than keeping the books for other rules.
    pub(crate) fn speaks(&self) -> bool {
        self.log || !matches!(self.action, Action::Pass)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    /// Empty, with no operator, for `SecAction`.
    pub(crate) targets: Vec<Target>,
    pub(crate) exclusions: Vec<Target>,
    pub(crate) operator: Option<Operator>,
    pub(crate) negated: bool,
    pub(crate) transforms: Vec<Transform>,
    pub(crate) capture: bool,
    pub(crate) multi_match: bool,
    /// Done for each value that matches, whatever the later links say.
    pub(crate) assignments: Vec<Assignment>,
    pub(crate) unsupported: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Pass,
    Deny,
    Redirect(Template),
    /// Skips the rules up to the end of this phase, or with `None` of the current one.
    Allow(Option<Phase>),
}

#[derive(Clone, Debug)]
pub(crate) enum Skip {
    Rules(usize),
    After(String),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Control {
    Engine(Engine),
    Processor(Processor),
    RequestBody(bool),
    ResponseBody(bool),
    /// An index into [`Program::removals`].
    Remove(usize),
}

/// Takes rules, or one target of theirs, out of the current transaction.
#[derive(Debug)]
pub(crate) struct Removal {
    pub(crate) rules: Arc<Ids>,
    pub(crate) target: Option<Target>,
}

/// A set of rule ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ids(Vec<RangeInclusive<u32>>);

impl Ids {
    pub fn contains(&self, id: u32) -> bool {
        self.0
            .get(self.0.partition_point(|range| *range.end() < id))
            .is_some_and(|r| r.contains(&id))
    }

    pub(crate) fn meets(&self, other: &Self) -> bool {
        self.0.iter().any(|mine| {
            let next = other.0.get(other.0.partition_point(|range| range.end() < mine.start()));
            next.is_some_and(|range| range.start() <= mine.end())
        })
    }

    /// Reads `942100` or `942000-942999`.
    pub fn parse_range(text: &str) -> Result<RangeInclusive<u32>, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
            _ => Err(format!("`{text}` is neither a rule id nor a range such as 942000-942999")),
        }
    }
}

impl FromIterator<RangeInclusive<u32>> for Ids {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u32>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Self(ranges)
    }
}

/// A `setvar` on `TX`.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub(crate) name: Name,
    pub(crate) change: Change,
    pub(crate) value: Template,
}

#[derive(Clone, Debug)]
pub(crate) enum Name {
    Slot(usize),
    Computed(Template),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Set,
    Add,
    Subtract,
    Unset,
}

impl Change {
    /// For `Add` and `Subtract`.
    pub(crate) fn sum(self, old: &[u8], operand: &[u8]) -> i64 {
        let (old, operand) = (crate::operator::integer(old), crate::operator::integer(operand));
        if self == Self::Add { old.saturating_add(operand) } else { old.saturating_sub(operand) }
    }
}

/// Text with `%{...}` macros in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Template(pub(crate) Vec<Piece>);

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Text(Box<[u8]>),
    /// The target's first value.
    Value(Target),
    RuleId,
    RuleMessage,
    RuleSeverity,
}

impl Template {
    #[inline]
    pub(crate) fn constant(&self) -> Option<&[u8]> {
        match self.0.as_slice() {
            [] => Some(&[]),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }
}
