//! What a shared HTTP cache may store, reuse and answer (RFC 9111). Nothing here does I/O, and
//! the time is always given.
//!
//! Start at [`Freshness::judge`], which decides whether a reply may be stored, and [`Stored`],
//! which answers later requests from it. [`Demand`] is what a request asks of the cache, [`Key`]
//! names what it asks for, and [`PurgeLog`] holds what the owner has withdrawn.

mod answer;
mod demand;
mod directives;
mod freshness;
mod key;
mod options;
mod purge;
mod range;
mod spelling;
mod stored;
#[cfg(test)]
mod testing;
mod vary;

pub use answer::Answer;
pub use demand::{Demand, Handling};
pub use freshness::{Freshness, Reuse, Unstorable};
pub use key::{Key, invalidated_urls};
pub use options::{KeyRule, Options, Query, Ttl};
pub use purge::{Purge, PurgeLog, Purged, Target};
pub use range::ContentRange;
pub use spelling::php_name;
pub use stored::{Stored, remove_tags};
pub use vary::Vary;
