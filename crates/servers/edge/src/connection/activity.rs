//! What a connection is waiting for, and whether it has waited too long.
//!
//! No request sets a timer. A connection notes the worker's coarse time as it goes, and the worker
//! asks each for a [`Verdict`] a few times a second.

use std::cell::Cell;
use std::time::Duration;

use crate::settings::Timeouts;

/// Time since the worker started, as of its last round.
pub(crate) type Tick = Duration;

/// When the edge stops, a request may already be on its way to an idle connection.
const DRAIN_GRACE: Duration = Duration::from_millis(750);
/// For a visitor who has been told that the connection is ending, and has all its responses.
const FAREWELL: Duration = Duration::from_secs(1);
/// For a visitor who is still sending when we have closed.
const LINGER: Duration = Duration::from_secs(5);
/// WebSockets and event streams never end, and their clients reconnect. When the edge stops, they
/// are closed once they have been quiet for this long.
const QUIET_STREAM: Duration = Duration::from_secs(2);
/// A connection that made progress this recently is not closed to make room.
const SHED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Handshake,
    Http1,
    Http2,
    /// It takes no more requests.
    Finishing,
    Tunnel {
        idle: Duration,
    },
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Take no more requests, and close once those in progress are answered.
    Finish,
    /// Answer 408 and close.
    HeadOverdue,
    Cut,
}

#[derive(Debug)]
pub(crate) struct Activity {
    stage: Cell<Stage>,
    /// When the stage began, or a request or a piece of a response last moved on.
    moved: Cell<Tick>,
    /// When the first byte of an HTTP/1 request came, until its head is complete.
    head_began: Cell<Option<Tick>>,
    has_served: Cell<bool>,
    /// Requests whose responses have not been produced in full.
    exchanges: Cell<u32>,
    /// How many of those are event streams.
    event_streams: Cell<u32>,
    /// Pieces of responses that the visitor has not yet taken.
    unsent: Cell<u32>,
}

/// What only the connection and its worker know.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Circumstances {
    pub(crate) now: Tick,
    /// When the worker began to drain.
    pub(crate) draining: Option<Tick>,
    /// The socket takes no more.
    pub(crate) blocked: bool,
}

impl Activity {
    pub(crate) fn new(now: Tick) -> Self {
        Self {
            stage: Cell::new(Stage::Handshake),
            moved: Cell::new(now),
            head_began: Cell::new(None),
            has_served: Cell::new(false),
            exchanges: Cell::new(0),
            event_streams: Cell::new(0),
            unsent: Cell::new(0),
        }
    }

    pub(crate) fn enter(&self, stage: Stage, now: Tick) {
        self.stage.set(stage);
        self.moved.set(now);
    }

    pub(crate) fn received(&self, now: Tick, uploading: bool) {
        if uploading {
            self.move_unless_stuck(now);
        } else if self.stage.get() == Stage::Http1
            && self.is_idle()
            && self.head_began.get().is_none()
        {
            self.head_began.set(Some(now));
        }
    }

    pub(crate) fn awaits_head(&self) -> bool {
        self.head_began.get().is_some()
    }

    pub(crate) fn begin_exchange(&self, now: Tick) {
        self.head_began.set(None);
        self.has_served.set(true);
        self.exchanges.update(|count| count + 1);
        self.move_unless_stuck(now);
    }

    pub(crate) fn begin_event_stream(&self) {
        self.event_streams.update(|count| count + 1);
    }

    pub(crate) fn end_exchange(&self, now: Tick, event_stream: bool) {
        self.event_streams.update(|count| count - u32::from(event_stream));
        self.exchanges.update(|count| count - 1);
        self.move_unless_stuck(now);
    }

    pub(crate) fn begin_piece(&self, now: Tick) {
        self.move_unless_stuck(now);
        self.unsent.update(|count| count + 1);
    }

    pub(crate) fn sent(&self, now: Tick) {
        self.moved.set(now);
    }

    pub(crate) fn end_piece(&self) {
        self.unsent.update(|count| count - 1);
    }

    /// New requests must not buy time for a visitor who takes none of the responses.
    fn move_unless_stuck(&self, now: Tick) {
        if self.unsent.get() == 0 {
            self.moved.set(now);
        }
    }

    fn is_idle(&self) -> bool {
        self.exchanges.get() == 0 && self.unsent.get() == 0
    }

    pub(crate) fn judge(&self, timeouts: &Timeouts, at: Circumstances) -> Option<Verdict> {
        let Circumstances { now, draining, blocked } = at;
        let still = now.saturating_sub(self.moved.get());
        let cut_after = |limit| (still > limit).then_some(Verdict::Cut);
        let grace_over = draining.is_some_and(|since| (now - since).min(still) > DRAIN_GRACE);
        match self.stage.get() {
            Stage::Handshake if draining.is_some() => {
                cut_after(timeouts.handshake.0.min(4 * FAREWELL))
            }
            Stage::Handshake => cut_after(timeouts.handshake.0),
            // GOAWAY says which requests were taken, so HTTP/2 needs no grace (RFC 9113, 6.8).
            Stage::Http2 if draining.is_some() && self.has_served.get() => Some(Verdict::Finish),
            _ if blocked || self.unsent.get() > 0 => cut_after(timeouts.send.0),
            Stage::Tunnel { idle } => cut_after(if grace_over { QUIET_STREAM } else { idle }),
            _ if grace_over && (1..=self.event_streams.get()).contains(&self.exchanges.get()) => {
                cut_after(QUIET_STREAM)
            }
            // The origin and the request's body have their own timeouts.
            _ if self.exchanges.get() > 0 => None,
            Stage::Finishing => cut_after(FAREWELL),
            Stage::Closing => cut_after(if draining.is_some() { FAREWELL } else { LINGER }),
            Stage::Http1 | Stage::Http2 => match self.head_began.get() {
                Some(began) => (now - began > timeouts.head.0).then_some(Verdict::HeadOverdue),
                None => {
                    let limit = if self.has_served.get() { timeouts.idle } else { timeouts.head };
                    (still > limit.0 || grace_over).then_some(Verdict::Finish)
                }
            },
        }
    }

    /// How long the visitor alone has kept this connection waiting, if that makes it one to close
    /// when there is no room for new ones.
    pub(crate) fn dispensable(&self, now: Tick, uploading: bool) -> Option<Duration> {
        let ours_to_move = self.exchanges.get() > 0 && self.unsent.get() == 0 && !uploading;
        Some(now.saturating_sub(self.moved.get()))
            .filter(|&still| !ours_to_move && still >= SHED_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(count: u64) -> Tick {
        Duration::from_secs(count)
    }

    fn verdict(activity: &Activity, at: u64) -> Option<Verdict> {
        activity
            .judge(&Timeouts::default(), Circumstances { now: second(at), ..Default::default() })
    }

    fn in_stage(stage: Stage) -> Activity {
        let activity = Activity::new(second(0));
        activity.enter(stage, second(0));
        activity
    }

    #[test]
    fn a_head_that_trickles_in_is_timed_from_its_first_byte() {
        let activity = in_stage(Stage::Http1);
        (5..=25).for_each(|at| activity.received(second(at), false));
        assert_eq!(verdict(&activity, 25), None);
        assert_eq!(verdict(&activity, 26), Some(Verdict::HeadOverdue));
    }

    #[test]
    fn a_slow_origin_is_not_the_visitors_fault() {
        let activity = in_stage(Stage::Http1);
        activity.begin_exchange(second(1));
        assert_eq!(
            (verdict(&activity, 500), activity.dispensable(second(500), false)),
            (None, None)
        );
        activity.end_exchange(second(500), false);
        assert_eq!(verdict(&activity, 575), None);
        assert_eq!(verdict(&activity, 576), Some(Verdict::Finish));
    }

    #[test]
    fn only_taking_bytes_buys_time_for_a_response() {
        let activity = in_stage(Stage::Http2);
        activity.begin_piece(second(0));
        activity.sent(second(50));
        activity.begin_exchange(second(100));
        activity.begin_piece(second(100));
        assert_eq!(verdict(&activity, 110), None);
        assert_eq!(verdict(&activity, 111), Some(Verdict::Cut));
    }
}
