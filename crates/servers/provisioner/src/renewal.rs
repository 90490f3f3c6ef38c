//! Renews each lease when a third of it has passed, so that an outage has two thirds to end in.

use std::sync::Arc;
use std::time::Duration;

use clock::{Clock, Time};
use protocol::feed::{Board, Lease};

use crate::registry::Held;

/// A quarter of the shortest lease.
const TICK: Duration = Duration::from_millis(250);

pub(crate) async fn run(board: Arc<Board<Held>>, clock: Clock) {
    loop {
        tokio::time::sleep(TICK).await;
        let now = clock.now();
        if board.look(|leases| leases.values().any(|lease| is_due(lease, now, 3))) {
            // Those that are nearly due go too, or many sites would each make their own revision.
            board.post(|leases| {
                for lease in leases.values_mut().filter(|lease| is_due(lease, now, 6)) {
                    lease.end = lease.site.lease_end(now);
                }
            });
        }
    }
}

/// Whether renewing would add more than one `part` of a whole lease, or reach the site's expiry.
fn is_due(lease: &Lease<Held>, now: Time, part: u32) -> bool {
    let end = lease.site.lease_end(now);
    end - lease.end > lease.site.lease.0 / part
        || (end > lease.end && Some(end) == lease.site.expires)
}
