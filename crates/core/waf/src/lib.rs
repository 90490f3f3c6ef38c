//! The web application firewall: an engine for ModSecurity's rule language, SecLang. It does no I/O.
//!
//! On the owner's machine a [`Gatherer`] turns rule files into a [`Bundle`]. In the edge,
//! [`RuleSet::compile`] turns that into a plan for each phase: `load` reads the rules, `fold`
//! settles what no request can change, and `index` finds the rules that a value matches. A
//! [`Firewall`] adds one site's modes. Start at [`Transaction`], which takes a request through it.

mod body;
mod bundle;
mod byteset;
mod evaluate;
mod fields;
mod firewall;
mod fold;
mod index;
mod load;
mod meter;
mod need;
mod operator;
mod pattern;
mod report;
mod request;
mod rule;
mod ruleset;
#[cfg(test)]
mod tests;
mod transaction;
mod transform;
mod variable;

pub use bundle::{Bundle, Files, Gatherer, Notice};
pub use firewall::{Firewall, Mode, Modes};
pub use report::{Block, Match};
pub use request::Request;
pub use rule::{Ids, Phase};
pub use ruleset::RuleSet;
pub use transaction::{BodyLimit, Transaction, Unfinished};
