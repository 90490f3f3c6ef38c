//! Waiting for a change that is durable to be served, and saying how far it got.

use notation::printable;
use owner::Link;
use site::SiteId;

use crate::failure::Failure;

/// Returns on how many edges it is live. Only problems of the sites that it `concerns` count.
pub(crate) async fn wait(
    link: &Link,
    revision: u64,
    concerns: impl Fn(SiteId) -> bool,
) -> Result<usize, Failure> {
    let stored = |but: String| Failure::new(format!("the change is stored, but {but}"));
    let outcome = link.live(revision, 0).await.map_err(|error| stored(error.to_string()))?;
    if let Some(problem) = outcome.problems.iter().find(|problem| concerns(problem.site)) {
        return Err(stored(format!("not served everywhere: {}", printable(&problem.cause))));
    }
    match outcome.behind {
        0 => Ok(outcome.live),
        behind => Err(stored(format!("{} did not confirm it in time", edges(behind)))),
    }
}

pub(crate) fn edges(count: usize) -> String {
    if count == 1 { "1 edge".into() } else { format!("{count} edges") }
}
