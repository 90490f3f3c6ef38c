//! Works out at load what the rules will do whatever the request is.
//!
//! It follows what is known about each key of `TX` through the five phases. A rule that only sets
//! known values becomes those values; a rule that cannot be reached, or cannot match, is left out.
//! That is how the Core Rule Set's setup and its unused paranoia levels come to cost nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::load::Fault;
use crate::meter::{Caches, Meter};
use crate::rule::{Change, Link, Name, Phase, Piece, Program, Rule, Template};
use crate::variable::{Kind, Selector, Target};

/// Once this is spent, the remaining rules are left to run as they stand.
const MAX_WORK: usize = 1 << 27;
const MAX_VALUE: usize = 64 << 10;
pub(crate) const NOTHING_LASTS: &str = "collections that outlive a request (IP, SESSION, GLOBAL, RESOURCE, USER) are not \
     supported; to limit a client's rate, use a [[site.rule]]";

#[derive(Debug)]
pub(crate) enum Folded {
    Never,
    /// It always matches, sets these slots and then takes its skip.
    Always(Writes),
    Depends,
}

pub(crate) type Writes = Vec<(usize, Option<Arc<[u8]>>)>;

#[derive(Clone, PartialEq)]
enum Known {
    /// `None` if it is not set.
    Is(Option<Arc<[u8]>>),
    Unknown,
}

type State = Vec<Known>;

/// The result holds as long as no phase ends early and no `Always` rule is removed.
pub(crate) fn fold(program: &Program, caches: &Caches) -> Result<[Vec<Folded>; 5], Fault> {
    let state = vec![Known::Is(None); program.slots.len()];
    let mut folder =
        Folder { program, state, lasting_readers: Vec::new(), meter: Meter::new(caches, MAX_WORK) };
    let mut phases: [Vec<Folded>; 5] = Default::default();
    // Logging may follow any phase from the second on.
    let mut before_logging = None;
    for phase in Phase::ALL {
        if let Some(state) = before_logging.take_if(|_| phase == Phase::Logging) {
            folder.state = state;
        }
        phases[phase as usize] = folder.phase(&program.phases[phase as usize])?;
        if phase >= Phase::RequestBody {
            join(before_logging.get_or_insert_with(|| folder.state.clone()), &folder.state);
        }
    }
    refuse_lasting_state(program, &phases, &folder.lasting_readers)?;
    Ok(phases)
}

/// Writes to collections that outlive a request are dropped. That is harmless, as it is for Core
/// Rule Set 3.3 as it comes, unless a rule would act on what another wrote.
fn refuse_lasting_state(
    program: &Program,
    phases: &[Vec<Folded>; 5],
    readers: &[&Rule],
) -> Result<(), Fault> {
    let rules = program.phases.iter().flatten().zip(phases.iter().flatten());
    let live = rules.filter(|(_, folded)| !matches!(folded, Folded::Never));
    let written: BTreeSet<&str> =
        live.flat_map(|(rule, _)| &rule.lasting_writes).map(String::as_str).collect();
    let is_written = |key: &String| {
        let collection = key.split_inclusive('.').next().unwrap_or(key);
        let any =
            written.range(collection..).next().is_some_and(|first| first.starts_with(collection));
        written.contains(key.as_str()) || written.contains(collection) || any && key == collection
    };
    let reader = readers.iter().find(|rule| rule.lasting_reads.iter().any(is_written));
    reader.map_or(Ok(()), |rule| Err((rule.place, NOTHING_LASTS.into())))
}

fn join(state: &mut State, other: &State) {
    for (mine, _) in state.iter_mut().zip(other).filter(|(mine, theirs)| *mine != *theirs) {
        *mine = Known::Unknown;
    }
}

struct Folder<'a> {
    program: &'a Program,
    state: State,
    meter: Meter<'a>,
    /// The rules that could act on a collection that outlives a request.
    lasting_readers: Vec<&'a Rule>,
}

impl<'a> Folder<'a> {
    fn phase(&mut self, rules: &'a [Rule]) -> Result<Vec<Folded>, Fault> {
        let mut folded = Vec::with_capacity(rules.len());
        // What is known where skips land. `None` once the work is spent: nothing is.
        let mut landings: BTreeMap<usize, Option<State>> = BTreeMap::new();
        let mut reachable = true;
        for position in 0..=rules.len() {
            match landings.remove(&position) {
                Some(Some(landed)) if reachable => join(&mut self.state, &landed),
                Some(Some(landed)) => (self.state, reachable) = (landed, true),
                Some(None) => {
                    self.state.fill(Known::Unknown);
                    reachable = true;
                }
                None => {}
            }
            let Some(rule) = rules.get(position) else { break };
            let result = if reachable { self.rule(rule)? } else { Folded::Never };
            if let Some(to) = rule.jump.filter(|_| !matches!(result, Folded::Never)) {
                let affordable = self.meter.spend(32 * self.state.len()).is_ok();
                let landing =
                    landings.entry(to).or_insert_with(|| affordable.then(|| self.state.clone()));
                match landing {
                    Some(state) if affordable => join(state, &self.state),
                    _ => *landing = None,
                }
                reachable = matches!(result, Folded::Depends);
            }
            folded.push(result);
        }
        Ok(folded)
    }

    fn rule(&mut self, rule: &'a Rule) -> Result<Folded, Fault> {
        if !rule.lasting_reads.is_empty() && !self.is_switched_off(rule) {
            self.lasting_readers.push(rule);
        }
        let mut writes = Writes::new();
        let outcome =
            rule.links.iter().map(|link| self.link(link, &mut writes)).find(|o| *o != Some(true));
        match outcome {
            Some(Some(false)) if writes.is_empty() => return Ok(Folded::Never),
            None if !rule.speaks() && rule.controls.is_empty() => {
                return Ok(Folded::Always(writes));
            }
            _ => {}
        }
        if let Some(fault) = &rule.unsupported {
            return Err(fault.clone());
        }
        for link in &rule.links {
            if link.capture {
                self.state[..10].fill(Known::Unknown);
            }
            link.assignments.iter().for_each(|assignment| self.forget(&assignment.name));
        }
        Ok(Folded::Depends)
    }

    /// Whether a link that reads only `TX` fails, before any link that sets something.
    fn is_switched_off(&mut self, rule: &Rule) -> bool {
        for link in &rule.links {
            let bare = Link { assignments: Vec::new(), ..link.clone() };
            let reads_tx = link.targets.iter().all(|target| target.variable.kind == Kind::Tx);
            let is_plain = link
                .operator
                .as_ref()
                .and_then(|operator| operator.operand())
                .is_none_or(|operand| operand.constant().is_some());
            if reads_tx && is_plain && self.link(&bare, &mut Writes::new()) == Some(false) {
                return true;
            }
            if link.capture || !link.assignments.is_empty() {
                break;
            }
        }
        false
    }

    fn forget(&mut self, name: &Name) {
        let pieces = match name {
            Name::Slot(slot) => return self.state[*slot] = Known::Unknown,
            Name::Computed(template) => &template.0,
        };
        let prefix = match pieces.first() {
            Some(Piece::Text(text)) => text.to_ascii_lowercase(),
            _ => Vec::new(),
        };
        for (known, name) in self.state.iter_mut().zip(&self.program.slots) {
            if name.starts_with(&prefix) {
                *known = Known::Unknown;
            }
        }
    }

    /// `None` if the request decides. What it wrote to the state until then must be forgotten.
    fn link(&mut self, link: &Link, writes: &mut Writes) -> Option<bool> {
        if link.unsupported || !link.exclusions.is_empty() {
            return None;
        }
        let Some(operator) = &link.operator else {
            return self.assign(link, writes).map(|()| true);
        };
        let mut matched = false;
        for target in &link.targets {
            let Some(value) = self.read(target)? else { continue };
            if !link.transforms.is_empty() || link.capture {
                return None;
            }
            let operand =
                operator.operand().map_or(Some(Vec::new()), |operand| self.expand(operand))?;
            if operator.matches(&value, &operand, &mut self.meter).ok()? != link.negated {
                matched = true;
                self.assign(link, writes)?;
            }
        }
        Some(matched)
    }

    fn assign(&mut self, link: &Link, writes: &mut Writes) -> Option<()> {
        for assignment in &link.assignments {
            let Name::Slot(slot) = assignment.name else { return None };
            let operand = self.expand(&assignment.value)?;
            let value: Option<Arc<[u8]>> = match (assignment.change, &self.state[slot]) {
                (Change::Unset, _) => None,
                (Change::Set, _) => Some(operand.into()),
                (change, Known::Is(old)) => Some(
                    change
                        .sum(old.as_deref().unwrap_or_default(), &operand)
                        .to_string()
                        .as_bytes()
                        .into(),
                ),
                (_, Known::Unknown) => return None,
            };
            self.state[slot] = Known::Is(value.clone());
            writes.push((slot, value));
        }
        Some(())
    }

    fn read(&self, target: &Target) -> Option<Option<Arc<[u8]>>> {
        let value = match (target.variable.kind, &target.selector) {
            (Kind::Empty, _) => &None,
            (Kind::Tx, Selector::Slot(slot)) => match &self.state[*slot] {
                Known::Is(value) => value,
                Known::Unknown => return None,
            },
            _ => return None,
        };
        Some(if target.count {
            Some([b'0' + u8::from(value.is_some())].into())
        } else {
            value.clone()
        })
    }

    fn expand(&mut self, template: &Template) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        for piece in &template.0 {
            match piece {
                Piece::Text(piece) => text.extend_from_slice(piece),
                Piece::Value(target) => {
                    text.extend_from_slice(self.read(target)?.as_deref().unwrap_or_default())
                }
                _ => return None,
            }
            (text.len() <= MAX_VALUE).then_some(())?;
        }
        self.meter.spend(16 * text.len()).ok().map(|()| text)
    }
}
