//! A compiled rule set, which any number of sites and threads share.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use secret::Digest;

use crate::bundle::{Bundle, Notice, Place};
use crate::fold::{Folded, Writes, fold};
use crate::index::Index;
use crate::load::{Fault, load};
use crate::meter::Caches;
use crate::rule::{Ids, Program};
use crate::variable::Kind;

pub struct RuleSet {
    pub(crate) program: Program,
    pub(crate) plans: [Plan; 5],
    /// For each of the program's removals, whether the plans no longer hold after it.
    pub(crate) upsets_plans: Vec<bool>,
    pub(crate) caches: Caches,
}

/// How a phase runs: its steps, and between them the rules that the index finds.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// A rule's position, and what it sets if it was folded.
    pub(crate) steps: Vec<(usize, Option<Writes>)>,
    pub(crate) index: Index,
}

impl RuleSet {
    /// `contents` gives each file that the bundle names. The notices are warnings.
    pub fn compile<'a>(
        bundle: &Bundle,
        contents: impl Fn(&Digest) -> Option<&'a [u8]>,
    ) -> Result<(Arc<Self>, Vec<Notice>), Notice> {
        let notice = |(place, text): Fault| bundle.notice(place, text);
        let (program, warnings) = load(bundle, &contents).map_err(notice)?;
        Ok((
            Self::plan(program).map_err(notice)?.into(),
            warnings.into_iter().map(notice).collect(),
        ))
    }

    pub fn rule_count(&self) -> usize {
        self.program.phases.iter().map(Vec::len).sum()
    }

    pub fn has_rule_in(&self, ids: &RangeInclusive<u32>) -> bool {
        self.program.phases.iter().flatten().any(|rule| ids.contains(&rule.id))
    }

    fn plan(program: Program) -> Result<Self, Fault> {
        let mut plans: [Plan; 5] = Default::default();
        let mut relied_on = Vec::new();
        let folded = fold(&program, &Caches::default())?;
        for ((plan, rules), folded) in plans.iter_mut().zip(&program.phases).zip(folded) {
            let mut indexed = Vec::new();
            for (position, (rule, folded)) in rules.iter().zip(folded).enumerate() {
                match folded {
                    Folded::Never => {}
                    Folded::Always(writes) => {
                        relied_on.push(rule.id);
                        plan.steps.push((position, Some(writes)));
                    }
                    Folded::Depends if Index::takes(&rule.links[0]) => {
                        indexed.push((position, &rule.links[0]))
                    }
                    Folded::Depends => plan.steps.push((position, None)),
                }
            }
            plan.index =
                Index::new(indexed.into_iter()).map_err(|cause| (Place::default(), cause))?;
        }
        let relied_on: Ids = relied_on.into_iter().map(|id| id..=id).collect();
        let upsets = program.removals.iter().map(|removal| match &removal.target {
            Some(target) => target.variable.kind == Kind::Tx,
            None => removal.rules.meets(&relied_on),
        });
        Ok(Self { upsets_plans: upsets.collect(), program, plans, caches: Caches::default() })
    }
}

/// The rules are the owner's own, so they stay out of any log.
impl fmt::Debug for RuleSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RuleSet of {} rules", self.rule_count())
    }
}
