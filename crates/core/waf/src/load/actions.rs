//! Reads a rule's actions.

use super::terms::unknown;
use super::{Choice, Loader, engine, switch, syntax};
use crate::body::Processor;
use crate::rule::{Action, Assignment, Change, Control, Ids, Link, Name, Phase, Rule, Skip};
use crate::transform::TRANSFORMS;
use crate::variable::{Kind, Variable};

const ACTIONS: &[&str] = &[
    "allow",
    "auditlog",
    "block",
    "capture",
    "chain",
    "ctl",
    "deny",
    "drop",
    "id",
    "log",
    "logdata",
    "msg",
    "multiMatch",
    "noauditlog",
    "nolog",
    "pass",
    "phase",
    "redirect",
    "setvar",
    "severity",
    "skip",
    "skipAfter",
    "status",
    "t",
    "tag",
];
const SEVERITIES: [&str; 8] =
    ["EMERGENCY", "ALERT", "CRITICAL", "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG"];
const MAX_TRANSFORMS: usize = 32;

pub(super) fn phase(value: &str) -> Result<Phase, String> {
    Ok(match value.to_ascii_lowercase().as_str() {
        "1" => Phase::RequestHeaders,
        "2" | "request" => Phase::RequestBody,
        "3" => Phase::ResponseHeaders,
        "4" | "response" => Phase::ResponseBody,
        "5" | "logging" => Phase::Logging,
        _ => return Err(format!("`{value}` is not a phase from 1 to 5")),
    })
}

impl Loader<'_, '_> {
    /// Applies any action but `id`, `phase` and `chain`, which give a rule its place.
    pub(super) fn action(
        &mut self,
        rule: &mut Rule,
        link: &mut Link,
        name: &str,
        value: &str,
    ) -> Result<(), String> {
        match name.to_ascii_lowercase().as_str() {
            "pass" => rule.action = Action::Pass,
            "deny" | "drop" => rule.action = Action::Deny,
            "block" => rule.action = rule.default_action.clone(),
            "redirect" => rule.action = Action::Redirect(self.terms.template(value)?),
            "allow" => {
                rule.action = Action::Allow(match value.to_ascii_lowercase().as_str() {
                    "" => Some(Phase::ResponseBody),
                    "request" => Some(Phase::RequestBody),
                    "phase" => None,
                    _ => return Err("write allow, allow:request or allow:phase".into()),
                });
            }
            "status" => {
                let status = value.parse().ok().filter(|status| (200..600).contains(status));
                rule.status =
                    Some(status.ok_or(format!("`{value}` is not a status from 200 to 599"))?);
            }
            // There is one log, and as in ModSecurity 3.0.9 the last of these four decides.
            "log" | "auditlog" => rule.log = true,
            "nolog" | "noauditlog" => rule.log = false,
            "msg" => rule.message = self.terms.template(value)?,
            "logdata" => rule.data = self.terms.template(value)?,
            "tag" => rule.tags.push(value.into()),
            "severity" => {
                let by_name = SEVERITIES.iter().find(|name| name.eq_ignore_ascii_case(value));
                let severity = by_name.or_else(|| SEVERITIES.get(value.parse::<usize>().ok()?));
                rule.severity = Some(
                    severity.ok_or_else(|| unknown("severity", value, SEVERITIES.into_iter()))?,
                );
            }
            "skip" => {
                let count =
                    value.parse().map_err(|_| format!("`{value}` is not a number of rules"))?;
                rule.skip = Some(Skip::Rules(count));
            }
            "skipafter" => rule.skip = Some(Skip::After(value.into())),
            "capture" => link.capture = true,
            "multimatch" => link.multi_match = true,
            "t" if value.eq_ignore_ascii_case("none") => link.transforms.clear(),
            "t" if link.transforms.len() == MAX_TRANSFORMS => {
                return Err("a rule may have at most 32 transformations".into());
            }
            "t" => {
                let found = TRANSFORMS.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
                let names = TRANSFORMS.iter().map(|(name, _)| *name);
                link.transforms
                    .push(found.ok_or_else(|| unknown("transformation", value, names))?.1);
            }
            "setvar" => link.assignments.extend(self.assignment(rule, value)?),
            "ctl" => rule.controls.extend(self.control(value)?),
            // Nothing outlives a request; a rule that counts on that is refused when it is folded.
            "initcol" | "setsid" | "setuid" | "setrsc" | "expirevar" | "deprecatevar" => {}
            "ver" | "rev" | "maturity" | "accuracy" | "xmlns" => {}
            _ => return Err(unknown("action", name, ACTIONS.iter().copied())),
        }
        Ok(())
    }

    fn assignment(&mut self, rule: &mut Rule, text: &str) -> Result<Option<Assignment>, String> {
        let (name, value) = text.split_once('=').unwrap_or((text, "1"));
        let value = syntax::unquote(value);
        let (name, change, value) = match (name.trim().strip_prefix('!'), value.split_at_checked(1))
        {
            (Some(name), _) => (name, Change::Unset, ""),
            (_, Some(("+", value))) => (name, Change::Add, value),
            (_, Some(("-", value))) => (name, Change::Subtract, value),
            _ => (name, Change::Set, value),
        };
        let (collection, key) = name.trim().split_once(['.', ':']).unwrap_or_default();
        match Variable::named(collection).map(|variable| variable.kind) {
            Some(Kind::Tx) if !key.is_empty() => {}
            Some(Kind::Empty) => {
                let key = if key.contains("%{") { "" } else { key };
                rule.lasting_writes.push(format!("{collection}.{key}").to_ascii_lowercase());
                return Ok(None);
            }
            _ => return Err(format!("setvar needs a name such as tx.score, not `{name}`")),
        }
        let key = self.terms.template(key)?;
        let name = match key.constant() {
            Some(key) => Name::Slot(self.terms.slot(key)?),
            None => Name::Computed(key),
        };
        Ok(Some(Assignment { name, change, value: self.terms.template(value)? }))
    }

    fn control(&mut self, text: &str) -> Result<Option<Control>, String> {
        let (name, value) =
            text.split_once('=').ok_or(format!("ctl:{text} needs `=` and a value"))?;
        let name = name.trim().to_ascii_lowercase();
        let value = syntax::unquote(value.trim());
        let (rules, target) = match value.split_once(';') {
            _ if !name.starts_with("ruleremovetarget") => (value, None),
            Some((rules, target)) => {
                let (wanted, excluded) = self.terms.targets(target)?;
                let [target] =
                    [wanted, excluded].concat().try_into().map_err(|_| "ctl takes one target")?;
                (rules, Some(target))
            }
            None => return Err(format!("ctl:{text} needs `;` and a target")),
        };
        let choice = match name.as_str() {
            "ruleengine" => return Ok(Some(Control::Engine(engine(value)?))),
            "requestbodyaccess" => return Ok(Some(Control::RequestBody(switch(value)?))),
            "responsebodyaccess" => return Ok(Some(Control::ResponseBody(switch(value)?))),
            "requestbodyprocessor" => {
                let found =
                    Processor::ALL.into_iter().find(|p| p.name().eq_ignore_ascii_case(value));
                let names = Processor::ALL.into_iter().map(Processor::name);
                let processor = found.ok_or_else(|| unknown("body processor", value, names))?;
                return Ok(Some(Control::Processor(processor)));
            }
            // REQUEST_BODY is always set, and there is one log, the owner's.
            "forcerequestbodyvariable" | "auditengine" | "auditlogparts" | "debugloglevel" => {
                return Ok(None);
            }
            "ruleremovebyid" | "ruleremovetargetbyid" => Choice::Ids(
                rules.split_whitespace().map(Ids::parse_range).collect::<Result<_, _>>()?,
            ),
            "ruleremovebytag" | "ruleremovetargetbytag" => Choice::Tag(rules.into()),
            "ruleremovebymsg" | "ruleremovetargetbymsg" => Choice::Message(rules.into()),
            _ => return Err(format!("ctl:{text} is unknown or not supported")),
        };
        self.removals.push((self.place, choice, target));
        Ok(Some(Control::Remove(self.removals.len() - 1)))
    }
}
