//! Finds narrow exclusions under which a request matches no rule, by trying them.

use std::collections::BTreeMap;

use super::Verdict;
use crate::failure::Failure;

/// Each round compiles the rules again.
const MAX_ROUNDS: usize = 40;

/// `judge` tries the same request with more rules at the end. Gives nothing if none would do.
pub(super) fn find(
    first: &Verdict,
    mut judge: impl FnMut(&str) -> Result<Verdict, Failure>,
) -> Result<Vec<String>, Failure> {
    // For each rule the targets to take from it, or none to remove it.
    let mut excluded: BTreeMap<u32, Vec<String>> = BTreeMap::new();
    let mut latest = None;
    for _ in 0..MAX_ROUNDS {
        let verdict: &Verdict = latest.as_ref().unwrap_or(first);
        let rules: Vec<_> =
            verdict.matches.iter().filter_map(|found| Some((found.rule?, found))).collect();
        let Some((earliest, _)) = rules.first() else {
            return Ok(if verdict.status.is_none() { lines(&excluded) } else { Vec::new() });
        };
        let mut changed = false;
        for (id, found) in &rules {
            let targets: Vec<String> =
                found.variables.iter().filter_map(|name| target(name)).collect();
            if !targets.is_empty() {
                let known = excluded.entry(*id).or_default();
                let is_spent = targets.iter().all(|target| known.contains(target));
                // It matches all the same, as a rule does that counts or looks for what is missing.
                *known = if is_spent { Vec::new() } else { [&known[..], &targets].concat() };
                changed = true;
            }
        }
        // A rule that reads a score falls silent by itself, so such rules go last, and one at a time.
        if !changed {
            excluded.insert(*earliest, Vec::new());
        }
        latest = Some(judge(&lines(&excluded).join("\n"))?);
    }
    Ok(Vec::new())
}

fn lines(excluded: &BTreeMap<u32, Vec<String>>) -> Vec<String> {
    let line = |(id, targets): (&u32, &Vec<String>)| match targets.as_slice() {
        [] => format!("SecRuleRemoveById {id}"),
        _ => format!("SecRuleUpdateTargetById {id} \"!{}\"", targets.join("|!")),
    };
    excluded.iter().map(line).collect()
}

/// The visitor chose the key, so it must not be able to say anything else in a rule file.
fn target(name: &str) -> Option<String> {
    let (variable, key) =
        name.split_once(':').map_or((name, None), |(variable, key)| (variable, Some(key)));
    let is_plain = |key: &str| {
        !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.[]".contains(&b))
    };
    let Some(key) = key.filter(|key| variable != "XML" && !is_plain(key)) else {
        return (variable != "TX").then(|| name.into());
    };
    // From its first escape or its cut, a name as it is shown is no longer the name itself.
    let (known, end) = key.find(['\\', '…']).map_or((key, "$"), |at| (&key[..at], ""));
    let escape = |byte: u8| {
        if byte.is_ascii_alphanumeric() {
            char::from(byte).into()
        } else {
            format!("\\x{byte:02x}")
        }
    };
    (variable != "TX")
        .then(|| format!("{variable}:/^{}{end}/", known.bytes().map(escape).collect::<String>()))
}
