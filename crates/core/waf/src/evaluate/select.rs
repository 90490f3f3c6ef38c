//! Reads targets and macros.

use std::mem::take;

use super::Evaluator;
use crate::fields::Span;
use crate::index::Hit;
use crate::meter::Exhausted;
use crate::rule::{Link, Piece, Rule, Template};
use crate::variable::{Kind, Selector, Target, Variable, View};

#[derive(Clone, Copy)]
pub(super) struct Selected {
    pub(super) variable: &'static Variable,
    pub(super) key: Key,
    pub(super) value: Span,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    None,
    Stored(Span),
    Slot(usize),
}

impl Evaluator<'_> {
    /// Replaces `values` with the target's, less those that are excluded for the `reader`.
    pub(super) fn select(
        &mut self,
        target: &Target,
        reader: Option<(&Rule, &Link)>,
        hits: Option<&[Hit]>,
        values: &mut Vec<Selected>,
    ) -> Result<(), Exhausted> {
        values.clear();
        self.gather(target, hits, values)?;
        let (variable, program) = (target.variable, self.program);
        if matches!(target.selector, Selector::Key(_) | Selector::Pattern(_)) {
            self.keep(values, &target.selector, true)?;
        }
        if let Some((rule, link)) = reader.filter(|_| !values.is_empty()) {
            self.meter.spend(link.exclusions.len() + self.progress.removals.len())?;
            for at in 0..self.progress.removals.len() {
                let removal = &program.removals[self.progress.removals[at]];
                let removed =
                    removal.target.as_ref().filter(|removed| variable.is_within(removed.variable));
                if let Some(removed) = removed.filter(|_| removal.rules.contains(rule.id)) {
                    self.keep(values, &removed.selector, false)?;
                }
            }
            for excluded in
                link.exclusions.iter().filter(|excluded| variable.is_within(excluded.variable))
            {
                self.keep(values, &excluded.selector, false)?;
            }
        }
        if target.count {
            let value = self.fields.store_shown(values.len());
            let key = match &target.selector {
                Selector::Key(key) => Key::Stored(self.fields.store(key)),
                Selector::Slot(slot) => Key::Slot(*slot),
                _ => Key::None,
            };
            values.clear();
            values.push(Selected { variable, key, value });
        }
        Ok(())
    }

    fn gather(
        &mut self,
        target: &Target,
        hits: Option<&[Hit]>,
        values: &mut Vec<Selected>,
    ) -> Result<(), Exhausted> {
        let variable = target.variable;
        let mut add = |key, value| values.push(Selected { variable, key, value });
        match variable.kind {
            Kind::Stored(sources, view) => {
                for fields in sources.iter().map(|source| self.fields.of(*source)) {
                    self.meter.spend(fields.len())?;
                    let is_hit = |number| {
                        hits.is_none_or(|hits| {
                            hits.binary_search_by_key(&number, |hit| hit.1).is_ok()
                        })
                    };
                    for (_, field) in fields.filter(|(number, _)| is_hit(*number)) {
                        let key =
                            if view == View::Single { Key::None } else { Key::Stored(field.key) };
                        add(key, if view == View::Names { field.key } else { field.value });
                    }
                }
            }
            Kind::Tx => match target.selector {
                Selector::Slot(slot) => {
                    self.slot(slot).into_iter().for_each(|value| add(Key::Slot(slot), value))
                }
                _ => {
                    for (slot, value) in self.progress.slots.iter().enumerate() {
                        value.iter().for_each(|value| add(Key::Slot(slot), *value));
                    }
                    self.progress
                        .computed
                        .values()
                        .for_each(|(name, value)| add(Key::Stored(*name), *value));
                }
            },
            Kind::BodyProcessor => {
                let name = self.progress.processor.map_or("", |processor| processor.name());
                add(Key::None, self.fields.store(name.as_bytes()));
            }
            Kind::Matched { all, names } => {
                let skipped = if all { 0 } else { self.matched.len().saturating_sub(1) };
                for &(name, value) in &self.matched[skipped..] {
                    add(
                        if all { Key::Stored(name) } else { Key::None },
                        if names { name } else { value },
                    );
                }
            }
            Kind::Empty | Kind::Unsupported => {}
        }
        self.meter.spend(4 + 4 * values.len())
    }

    /// Keeps the values whose key the selector takes, or with `false` the others.
    fn keep(
        &mut self,
        values: &mut Vec<Selected>,
        selector: &Selector,
        taken: bool,
    ) -> Result<(), Exhausted> {
        let mut spent = self.meter.spend(2 * values.len());
        values.retain(|selected| {
            let key = match selected.key {
                Key::None => &[],
                Key::Stored(key) => self.fields.get(key),
                Key::Slot(slot) => &*self.program.slots[slot],
            };
            taken
                == match selector {
                    Selector::All => true,
                    Selector::Key(wanted) => key.eq_ignore_ascii_case(wanted),
                    Selector::Slot(slot) => selected.key == Key::Slot(*slot),
                    Selector::Pattern(pattern) => {
                        let found = spent.and_then(|()| pattern.is_match(key, &mut self.meter));
                        spent = found.map(drop);
                        found == Ok(true)
                    }
                }
        });
        spent
    }

    pub(super) fn expand(&mut self, template: &Template, rule: &Rule) -> Result<Span, Exhausted> {
        if let [piece] = template.0.as_slice() {
            return self.piece(piece, template, rule);
        }
        let pieces = template.0.iter().map(|piece| self.piece(piece, template, rule));
        let pieces = pieces.collect::<Result<Vec<Span>, _>>()?;
        let start = self.fields.text.len();
        for piece in pieces {
            self.fields.store_again(piece);
            self.check_room(piece.len() / 8)?;
        }
        Ok(self.fields.since(start))
    }

    fn piece(&mut self, piece: &Piece, within: &Template, rule: &Rule) -> Result<Span, Exhausted> {
        self.check_room(8)?;
        Ok(match piece {
            Piece::Text(text) => self.fields.store(text),
            Piece::Value(Target { selector: Selector::Slot(slot), .. }) => {
                self.slot(*slot).unwrap_or_default()
            }
            Piece::Value(target) => {
                let mut values = take(&mut self.spare);
                self.select(target, None, None, &mut values)?;
                self.spare = values;
                self.spare.first().map(|selected| selected.value).unwrap_or_default()
            }
            Piece::RuleId => self.fields.store_shown(rule.id),
            Piece::RuleSeverity => self.fields.store(rule.severity.unwrap_or_default().as_bytes()),
            Piece::RuleMessage if std::ptr::eq(within, &rule.message) => Span::default(),
            Piece::RuleMessage => self.expand(&rule.message, rule)?,
        })
    }
}
