//! One site's use of a rule set.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::bundle::Bundle;
use crate::rule::{Ids, Rule};
use crate::ruleset::RuleSet;

#[derive(Debug)]
pub struct Firewall {
    pub(crate) rules: Arc<RuleSet>,
    /// For the names that this site gave its files.
    pub(crate) bundle: Bundle,
    pub(crate) modes: Modes,
}

impl Firewall {
    /// `rules` must come from a bundle with the same fingerprint.
    pub fn new(rules: Arc<RuleSet>, bundle: Bundle, modes: Modes) -> Self {
        Self { rules, bundle, modes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Block,
    Detect,
}

#[derive(Clone, Debug, Default)]
pub struct Modes {
    /// Overrides `SecRuleEngine`.
    pub site: Option<Mode>,
    /// Rules that block as soon as they match, whatever the site's mode and the score.
    pub block: Ids,
    /// Rules that are only logged: they neither block nor add to a score.
    pub detect: Ids,
}

impl Modes {
    /// A range of ids may take in rules that only keep the books. Those have no mode.
    pub(crate) fn of(&self, rule: &Rule) -> Option<Mode> {
        let listed = [(&self.detect, Mode::Detect), (&self.block, Mode::Block)];
        listed
            .into_iter()
            .find(|(ids, _)| ids.contains(rule.id) && rule.speaks())
            .map(|(_, mode)| mode)
    }
}
