//! A member's clock.

use clock::Clock;
use conclave::Member;
use manifest::Role;
use roughtime::Follower;

use crate::failure::Failure;
use crate::output::log;

/// Blocks until the time servers that the manifest names have answered, however long that takes:
/// a member can judge nothing before, and init can still stop it.
pub(super) fn clock(member: &Member) -> Result<Clock, Failure> {
    let trust = member.time().ok_or(Failure::new("the manifest names no time server"))?.clone();
    let (role, member) = (member.role(), member.clone());
    let follower = Follower {
        work: if role == Role::Edge { trust.requests() } else { trust.signatures() },
        trust,
        addresses: Box::new(move || member.setup().time_servers.clone()),
        log: Box::new(move |line| log(format!("{role}: {line}"))),
    };
    Ok(roughtime::follow(follower, u32::MAX)?)
}
