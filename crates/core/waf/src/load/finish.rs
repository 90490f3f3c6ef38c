//! What can only be done once every rule is read: exclusions and skips.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use super::{Choice, Edit, Fault, Loader, syntax};
use crate::body::Processor;
use crate::bundle::Place;
use crate::meter::{Caches, Meter};
use crate::rule::{Control, Ids, Phase, Program, Removal, Rule, Skip};
use crate::variable::Selector;

/// Exclusions times rules can be large, so this stage has an allowance of its own.
const MAX_WORK: usize = 1 << 29;
const TOO_MUCH: &str = "there are too many exclusions for this many rules";

/// The rules that have a tag, or with `false` a message.
type Chosen = HashMap<(bool, String), Arc<Ids>>;

impl Loader<'_, '_> {
    pub(super) fn finish(&mut self) -> Result<(Program, Vec<Fault>), String> {
        let caches = Caches::default();
        let mut meter = Meter::new(&caches, MAX_WORK);
        let mut chosen = Chosen::new();
        let mut rules = take(&mut self.rules);
        if rules.is_empty() {
            self.warnings
                .push((Place::default(), "there are no rules, so nothing is blocked".into()));
        }
        let mut removed = vec![false; rules.len()];
        // As in ModSecurity 3, an exclusion works whether it stands before its rule or after.
        for (place, choice, edit) in take(&mut self.edits) {
            self.place = place;
            let ids = self.choose(choice, &rules, &mut chosen, &mut meter)?;
            meter.spend(4 * rules.len()).map_err(|_| TOO_MUCH)?;
            let mut found = false;
            for (rule, removed) in
                rules.iter_mut().zip(&mut removed).filter(|(r, _)| ids.contains(r.id))
            {
                found = true;
                *removed |= matches!(edit, Edit::Remove);
                self.edit(rule, &edit)?;
            }
            if !found {
                self.warnings.push((place, "this exclusion names no rule that is loaded".into()));
            }
        }
        for (processor, types) in [
            (Processor::Json, &["application/json"][..]),
            (Processor::Xml, &["application/xml", "text/xml"]),
        ] {
            if rules.iter().any(|rule| turns_on(rule, processor, types, &mut meter)) {
                self.settings.chosen_by_rules.push(processor);
            }
        }
        let mut removals = Vec::new();
        for (place, choice, target) in take(&mut self.removals) {
            self.place = place;
            removals.push(Removal {
                rules: self.choose(choice, &rules, &mut chosen, &mut meter)?,
                target,
            });
        }
        for (at, rule) in rules.iter().enumerate() {
            self.markers.entry(rule.id.to_string()).or_insert_with(|| vec![at + 1]);
        }
        let mut phases: [Vec<(usize, Rule)>; 5] = Default::default();
        for (at, rule) in rules.into_iter().enumerate().filter(|(at, _)| !removed[*at]) {
            phases[rule.phase as usize].push((at, rule));
        }
        let program = Program {
            phases: Phase::ALL.map(|phase| self.resolve_skips(take(&mut phases[phase as usize]))),
            settings: take(&mut self.settings),
            slots: take(&mut self.terms.slots),
            slot_numbers: take(&mut self.terms.slot_numbers),
            removals,
            sources: self.terms.sources,
        };
        Ok((program, take(&mut self.warnings)))
    }

    fn edit(&mut self, rule: &mut Rule, edit: &Edit) -> Result<(), String> {
        match edit {
            Edit::Remove => {}
            Edit::Targets(wanted, excluded) => {
                self.terms.grow(256 * wanted.len() + 64 * excluded.len())?;
                rule.links[0].targets.extend_from_slice(wanted);
                rule.links[0].exclusions.extend_from_slice(excluded);
            }
            Edit::Actions(actions) => {
                self.terms.grow(16 * actions.len())?;
                let mut link = take(&mut rule.links[0]);
                for (name, value) in syntax::actions(actions)? {
                    match name.to_ascii_lowercase().as_str() {
                        "chain" => {}
                        "id" | "phase" => return Err(format!("a rule's {name} cannot be updated")),
                        _ => self.action(rule, &mut link, name, &value)?,
                    }
                }
                rule.links[0] = link;
            }
        }
        rule.lasting_reads.append(&mut self.terms.lasting_reads);
        self.terms.unsupported.take().map_or(Ok(()), Err)
    }

    /// ModSecurity 3 takes a tag or message as it stands, and ModSecurity 2 as a pattern. Here it
    /// is a pattern only if no rule has it as it stands.
    fn choose(
        &mut self,
        choice: Choice,
        rules: &[Rule],
        chosen: &mut Chosen,
        meter: &mut Meter<'_>,
    ) -> Result<Arc<Ids>, String> {
        let key = match choice {
            Choice::Ids(ids) => return Ok(ids.into()),
            Choice::Tag(tag) => (true, tag),
            Choice::Message(message) => (false, message),
        };
        if let Some(ids) = chosen.get(&key) {
            return Ok(ids.clone());
        }
        let (by_tag, text) = &key;
        let mut labels: Vec<(u32, &[u8])> = Vec::new();
        for rule in rules {
            if *by_tag {
                labels.extend(rule.tags.iter().map(|tag| (rule.id, tag.as_bytes())));
            } else {
                labels.extend(rule.message.constant().map(|message| (rule.id, message)));
            }
        }
        meter.spend(8 * (rules.len() + labels.len())).map_err(|_| TOO_MUCH)?;
        let mut ids: Vec<u32> = labels
            .iter()
            .filter(|(_, label)| *label == text.as_bytes())
            .map(|(id, _)| *id)
            .collect();
        if let Some(Ok(pattern)) = ids.is_empty().then(|| self.terms.pattern(text, false)) {
            for (id, label) in labels {
                ids.extend(pattern.is_match(label, meter).map_err(|_| TOO_MUCH)?.then_some(id));
            }
        }
        self.terms.grow(12 * ids.len())?;
        let ids = Arc::new(ids.into_iter().map(|id| id..=id).collect::<Ids>());
        chosen.insert(key, ids.clone());
        Ok(ids)
    }

    /// Each rule comes with its position among the rules of all phases.
    fn resolve_skips(&mut self, rules: Vec<(usize, Rule)>) -> Vec<Rule> {
        let (order, mut rules): (Vec<usize>, Vec<Rule>) = rules.into_iter().unzip();
        for (position, rule) in rules.iter_mut().enumerate() {
            rule.jump = rule.skip.as_ref().map(|skip| match skip {
                Skip::Rules(count) => count.saturating_add(position + 1).min(order.len()),
                Skip::After(name) => {
                    let markers = self.markers.get(name).map_or(&[][..], Vec::as_slice);
                    let marker =
                        markers.get(markers.partition_point(|before| *before <= order[position]));
                    if marker.is_none() {
                        let text = format!(
                            "no marker `{name}` follows, so this skips the rest of the phase"
                        );
                        self.warnings.push((rule.place, text));
                    }
                    marker.map_or(order.len(), |before| order.partition_point(|at| at < before))
                }
            });
        }
        rules
    }
}

/// Whether the rule picks `processor` for all of these content types, as two in ModSecurity's
/// recommended file do. One that adds a rare type or a path must not stop the usual ones' parsing.
fn turns_on(rule: &Rule, processor: Processor, types: &[&str], meter: &mut Meter<'_>) -> bool {
    let picks = |control: &Control| matches!(control, Control::Processor(p) if *p == processor);
    let [link] = rule.links.as_slice() else { return false };
    let Some(operator) = &link.operator else { return false };
    let Some(operand) = operator.operand().map_or(Some(&[][..]), |operand| operand.constant())
    else {
        return false;
    };
    rule.phase == Phase::RequestHeaders
        && rule.controls.iter().any(picks)
        && link.targets.iter().any(|target| {
            target.variable.name == "REQUEST_HEADERS"
                && !target.count
                && matches!(&target.selector, Selector::Key(key) if **key == *b"content-type")
        })
        && types.iter().all(|t| operator.matches(t.as_bytes(), operand, meter) == Ok(!link.negated))
}
