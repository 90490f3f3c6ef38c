//! Runs one phase: by its plan, or rule by rule.
//!
//! Both ways share what a rule means. The plain way is the reference that the tests hold the plan
//! to, and takes over for the rare request that breaks what folding assumed.

mod select;

use std::collections::BTreeMap;
use std::mem::take;

use self::select::{Key, Selected};
use crate::body::Processor;
use crate::fields::{Fields, Span};
use crate::firewall::{Firewall, Mode};
use crate::index::Hit;
use crate::meter::{Exhausted, Meter};
use crate::operator::{Captured, Operator};
use crate::report::{self, Block, Match};
use crate::rule::{Action, Assignment, Change, Control, Engine, Link, Name, Phase, Program, Rule};
use crate::ruleset::RuleSet;

/// How much the rules may add to a transaction's buffer in one phase.
const MAX_STORED: usize = 64 << 20;
const MAX_REPORTED_VARIABLES: usize = 16;

/// All that rules can change.
#[derive(Clone)]
pub(crate) struct Progress {
    /// Empty until the first is set.
    pub(crate) slots: Vec<Option<Span>>,
    /// The keys of `TX` that macros made up, each with where its name is stored.
    pub(crate) computed: BTreeMap<Vec<u8>, (Span, Span)>,
    /// Indexes into the program's removals.
    removals: Vec<usize>,
    pub(crate) engine: Engine,
    pub(crate) processor: Option<Processor>,
    pub(crate) request_body: bool,
    pub(crate) response_body: bool,
    /// The rules are skipped up to the end of this phase.
    pub(crate) allowed: Option<Phase>,
    /// Whether all that folding assumed still holds.
    pub(crate) on_plan: bool,
}

impl Progress {
    pub(crate) fn new(firewall: &Firewall) -> Self {
        let settings = &firewall.rules.program.settings;
        Self {
            slots: Vec::new(),
            computed: BTreeMap::new(),
            removals: Vec::new(),
            engine: match firewall.modes.site {
                Some(Mode::Block) => Engine::On,
                Some(Mode::Detect) => Engine::DetectionOnly,
                None => settings.engine,
            },
            processor: None,
            request_body: settings.request_body,
            response_body: settings.response_body,
            allowed: None,
            on_plan: true,
        }
    }
}

pub(crate) struct Evaluator<'a> {
    firewall: &'a Firewall,
    rules: &'a RuleSet,
    program: &'a Program,
    fields: &'a mut Fields,
    progress: &'a mut Progress,
    matches: &'a mut Vec<Match>,
    pub(crate) meter: Meter<'a>,
    text_limit: usize,
    /// What the current chain has matched: each variable's full name, and the value.
    matched: Vec<(Span, Span)>,
    spare: Vec<Selected>,
}

/// What follows a rule.
enum Next {
    Rule(usize),
    End(Option<Block>),
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(
        firewall: &'a Firewall,
        fields: &'a mut Fields,
        progress: &'a mut Progress,
        matches: &'a mut Vec<Match>,
        meter: Meter<'a>,
    ) -> Self {
        let rules = &*firewall.rules;
        Self {
            firewall,
            rules,
            program: &rules.program,
            text_limit: fields.text.len() + MAX_STORED,
            fields,
            progress,
            matches,
            meter,
            matched: Vec::new(),
            spare: Vec::new(),
        }
    }

    pub(crate) fn phase(&mut self, phase: Phase) -> Result<Option<Block>, Exhausted> {
        let mut next = if self.progress.on_plan { self.follow_plan(phase)? } else { Next::Rule(0) };
        let rules = &self.program.phases[phase as usize];
        loop {
            next = match next {
                Next::Rule(position) if position < rules.len() => {
                    self.rule(&rules[position], position, None)?
                }
                Next::Rule(_) => return Ok(None),
                Next::End(block) => return Ok(block),
            };
        }
    }

    /// Names a rule only if the plan ceased to hold before it.
    fn follow_plan(&mut self, phase: Phase) -> Result<Next, Exhausted> {
        let (rules, plan) =
            (&self.program.phases[phase as usize], &self.rules.plans[phase as usize]);
        let (program, removals) = (self.program, &self.progress.removals);
        let wanted = |rule: &Rule| !is_removed(program, removals, rule);
        let all_hits = plan.index.hits(
            rules,
            self.fields,
            &program.settings.unicode,
            wanted,
            &mut self.meter,
        )?;
        let (mut steps, mut hits) = (plan.steps.as_slice(), all_hits.as_slice());
        let mut from = 0;
        while self.progress.on_plan {
            while steps.split_first().is_some_and(|((position, _), _)| *position < from) {
                steps = &steps[1..];
            }
            hits = &hits[hits.partition_point(|(position, _)| *position < from)..];
            let next = match (steps.first(), hits.first()) {
                (Some((position, writes)), hit)
                    if hit.is_none_or(|(later, _)| position < later) =>
                {
                    match writes {
                        Some(writes) => {
                            for (slot, value) in writes {
                                self.meter
                                    .spend(4 + value.as_deref().map_or(0, <[u8]>::len) / 8)?;
                                let value = value.as_deref().map(|value| self.fields.store(value));
                                self.set_slot(*slot, value);
                            }
                            Next::Rule(rules[*position].jump.unwrap_or(position + 1))
                        }
                        None => self.rule(&rules[*position], *position, None)?,
                    }
                }
                (_, Some(&(position, _))) => {
                    let own = &hits[..hits.partition_point(|(other, _)| *other == position)];
                    self.rule(&rules[position], position, Some(own))?
                }
                (_, None) => Next::End(None),
            };
            let Next::Rule(position) = next else { return Ok(next) };
            from = position;
        }
        Ok(Next::Rule(from))
    }

    /// With `hits`, the first link can match no other fields than those.
    fn rule(
        &mut self,
        rule: &Rule,
        position: usize,
        mut hits: Option<&[Hit]>,
    ) -> Result<Next, Exhausted> {
        self.meter.spend(8 + 2 * self.progress.removals.len())?;
        if is_removed(self.program, &self.progress.removals, rule) {
            return Ok(Next::Rule(position + 1));
        }
        self.matched.clear();
        let mut first_link_matches = None;
        for link in &rule.links {
            // Loading showed that this is out of reach, but a `ctl` has since changed the way.
            if link.unsupported {
                return Err(Exhausted);
            }
            if !self.link(rule, link, hits.take())? {
                return Ok(Next::Rule(position + 1));
            }
            first_link_matches.get_or_insert(self.matched.len());
        }
        rule.controls.iter().for_each(|control| self.control(*control));
        let ending = self.act(rule)?;
        if rule.log || matches!(ending, Some(Some(_))) {
            self.report(rule, first_link_matches.unwrap_or(0), matches!(ending, Some(Some(_))))?;
        }
        if ending.is_some() || self.progress.engine == Engine::Off {
            self.progress.on_plan = false;
            return Ok(Next::End(ending.flatten()));
        }
        Ok(Next::Rule(rule.jump.unwrap_or(position + 1)))
    }

    fn link(&mut self, rule: &Rule, link: &Link, hits: Option<&[Hit]>) -> Result<bool, Exhausted> {
        let Some(operator) = &link.operator else {
            link.assignments.iter().try_for_each(|assignment| self.assign(rule, assignment))?;
            return Ok(true);
        };
        let before = self.matched.len();
        let mut values = take(&mut self.spare);
        for target in &link.targets {
            self.select(target, Some((rule, link)), hits, &mut values)?;
            for selected in &values {
                let mut changed: Option<Vec<u8>> = None;
                if link.multi_match {
                    self.test(rule, link, operator, selected, None)?;
                }
                for transform in &link.transforms {
                    let input = changed.as_deref().unwrap_or(self.fields.get(selected.value));
                    self.meter.spend(16 + 2 * input.len())?;
                    let mut output = Vec::new();
                    transform.apply(input, &self.program.settings.unicode, &mut output);
                    if output.len() > MAX_STORED + 4 * selected.value.len() {
                        return Err(Exhausted);
                    }
                    if output != input {
                        let output = changed.insert(output);
                        if link.multi_match {
                            self.test(rule, link, operator, selected, Some(output))?;
                        }
                    }
                }
                if !link.multi_match {
                    self.test(rule, link, operator, selected, changed.as_deref())?;
                }
            }
        }
        self.spare = values;
        Ok(self.matched.len() > before)
    }

    /// Tries one value, or the text that it was `changed` to, and does all that a match does.
    fn test(
        &mut self,
        rule: &Rule,
        link: &Link,
        operator: &Operator,
        selected: &Selected,
        changed: Option<&[u8]>,
    ) -> Result<(), Exhausted> {
        let template = operator.operand();
        let expanded = template
            .filter(|t| t.constant().is_none())
            .map(|t| self.expand(t, rule))
            .transpose()?;
        let operand = expanded.map(|span| self.fields.get(span)).or_else(|| template?.constant());
        let value = changed.unwrap_or(self.fields.get(selected.value));
        if operator.matches(value, operand.unwrap_or_default(), &mut self.meter)? == link.negated {
            return Ok(());
        }
        let captured = if link.capture && !link.negated {
            operator.capture(value, operand.unwrap_or_default(), &mut self.meter)?
        } else {
            Captured::Nothing
        };
        let value = changed.map_or(selected.value, |changed| self.fields.store(changed));
        match captured {
            Captured::Nothing => {}
            Captured::Text(text) => {
                let text = self.fields.store(&text);
                self.set_slot(0, Some(text));
            }
            // As in ModSecurity, a group that took no part keeps what it had.
            Captured::Groups(groups) => {
                for (slot, group) in
                    groups.into_iter().enumerate().filter(|(_, group)| group.is_some())
                {
                    self.set_slot(slot, group.map(|group| value.part(group)));
                }
            }
        }
        let name = self.store_name(selected);
        self.matched.push((name, value));
        self.check_room(64 + name.len())?;
        link.assignments.iter().try_for_each(|assignment| self.assign(rule, assignment))
    }

    fn store_name(&mut self, selected: &Selected) -> Span {
        let start = self.fields.text.len();
        self.fields.text.extend_from_slice(selected.variable.name.as_bytes());
        self.fields.text.extend((selected.key != Key::None).then_some(b':'));
        match selected.key {
            Key::None => {}
            Key::Stored(key) => self.fields.store_again(key),
            Key::Slot(slot) => self.fields.text.extend_from_slice(&self.program.slots[slot]),
        }
        self.fields.since(start)
    }

    fn assign(&mut self, rule: &Rule, assignment: &Assignment) -> Result<(), Exhausted> {
        let adds = matches!(assignment.change, Change::Add | Change::Subtract);
        // A rule that only detects must not raise the score by which another rule blocks.
        if adds && self.firewall.modes.of(rule) == Some(Mode::Detect) {
            return Ok(());
        }
        let place = match &assignment.name {
            Name::Slot(slot) => Ok(*slot),
            Name::Computed(template) => {
                let name = self.expand(template, rule)?;
                self.check_room(128 + 4 * name.len())?;
                let lower = self.fields.get(name).to_ascii_lowercase();
                self.program.slot_numbers.get(lower.as_slice()).copied().ok_or((lower, name))
            }
        };
        let operand = self.expand(&assignment.value, rule)?;
        let value = match assignment.change {
            Change::Unset => None,
            Change::Set => Some(operand),
            change => {
                let old = match &place {
                    Ok(slot) => self.slot(*slot),
                    Err((lower, _)) => self.progress.computed.get(lower).map(|(_, value)| *value),
                };
                self.check_room(16 + (operand.len() + old.unwrap_or_default().len()) / 2)?;
                let sum =
                    change.sum(self.fields.get(old.unwrap_or_default()), self.fields.get(operand));
                Some(self.fields.store_shown(sum))
            }
        };
        match (place, value) {
            (Ok(slot), value) => self.set_slot(slot, value),
            (Err((lower, name)), Some(value)) => {
                self.text_limit = self.text_limit.saturating_sub(96 + lower.len());
                self.progress.computed.insert(lower, (name, value));
            }
            (Err((lower, _)), None) => drop(self.progress.computed.remove(&lower)),
        }
        Ok(())
    }

    fn control(&mut self, control: Control) {
        match control {
            Control::Engine(Engine::On) if self.firewall.modes.site == Some(Mode::Detect) => {}
            Control::Engine(engine) => self.progress.engine = engine,
            Control::Processor(processor) => self.progress.processor = Some(processor),
            Control::RequestBody(on) => self.progress.request_body = on,
            Control::ResponseBody(on) => self.progress.response_body = on,
            Control::Remove(removal) => {
                self.progress.on_plan &= !self.rules.upsets_plans[removal];
                self.progress.removals.push(removal);
            }
        }
    }

    /// `Some` if the phase ends here.
    fn act(&mut self, rule: &Rule) -> Result<Option<Option<Block>>, Exhausted> {
        let mode = self.firewall.modes.of(rule);
        let enforced = mode.map_or(self.progress.engine == Engine::On, |mode| mode == Mode::Block);
        if !enforced || rule.phase == Phase::Logging {
            return Ok(None);
        }
        let deny = Block { status: rule.status.unwrap_or(403), location: None, reason: None };
        Ok(Some(match &rule.action {
            Action::Pass if mode.is_none() => return Ok(None),
            Action::Pass | Action::Deny => Some(deny),
            Action::Redirect(location) => {
                let location = self.expand(location, rule)?;
                let status = rule.status.filter(|status| [301, 303, 307, 308].contains(status));
                let location = Some(report::location(self.fields.get(location)));
                Some(Block { status: status.unwrap_or(302), location, ..deny })
            }
            Action::Allow(until) => {
                self.progress.allowed = *until;
                None
            }
        }))
    }

    fn report(
        &mut self,
        rule: &Rule,
        first_link_matches: usize,
        blocked: bool,
    ) -> Result<(), Exhausted> {
        self.meter.spend(2000)?;
        let (message, data) = (self.expand(&rule.message, rule)?, self.expand(&rule.data, rule)?);
        let own = &self.matched[..first_link_matches];
        let shown = |span| report::excerpt(self.fields.get(span));
        let mut variables: Vec<String> =
            own.iter().take(MAX_REPORTED_VARIABLES).map(|(name, _)| shown(*name)).collect();
        variables.dedup();
        self.matches.push(Match {
            rule: Some(rule.id),
            phase: rule.phase as u8 + 1,
            logged: rule.log,
            blocked,
            variables,
            value: own.first().map(|(_, value)| shown(*value)).unwrap_or_default(),
            message: shown(message),
            data: shown(data),
            severity: rule.severity,
            tags: rule.tags.iter().take(32).map(|tag| report::excerpt(tag.as_bytes())).collect(),
            place: Some(format!("{}:{}", self.firewall.bundle.name(rule.place), rule.place.line)),
        });
        Ok(())
    }

    fn slot(&self, slot: usize) -> Option<Span> {
        self.progress.slots.get(slot).copied().flatten()
    }

    fn set_slot(&mut self, slot: usize, value: Option<Span>) {
        if self.progress.slots.is_empty() {
            self.progress.slots.resize(self.program.slots.len(), None);
        }
        self.progress.slots[slot] = value;
    }

    fn check_room(&mut self, work: usize) -> Result<(), Exhausted> {
        self.meter.spend(work)?;
        let stored = self.fields.text.len() + size_of_val(self.matched.as_slice());
        if stored > self.text_limit { Err(Exhausted) } else { Ok(()) }
    }
}

fn is_removed(program: &Program, removals: &[usize], rule: &Rule) -> bool {
    let mut removals = removals.iter().map(|removal| &program.removals[*removal]);
    removals.any(|removal| removal.target.is_none() && removal.rules.contains(rule.id))
}
