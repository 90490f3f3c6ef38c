//! One site's session ticket keys. They are random, never leave this process, and rotate.

use std::time::Duration;

use clock::{Clock, Time};
use notation::Format;
use parking_lot::Mutex;
use rustls::server::ProducesTickets;
use secret::Key;

const TICKET: Format = Format::new("session ticket", 1);

/// A key makes tickets for this long, and opens them for as long again.
const ROTATION: Duration = Duration::from_secs(6 * 3600);

#[derive(Debug)]
pub(crate) struct Tickets {
    clock: Clock,
    keys: Mutex<Keys>,
}

#[derive(Debug, Default)]
struct Keys {
    current: Option<(Key, Time)>,
    previous: Option<(Key, Time)>,
}

impl Tickets {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { clock, keys: Mutex::default() }
    }

    /// Wipes the keys that are past their time, so that a later break-in cannot find them.
    pub(crate) fn retire(&self, now: Time) {
        let mut keys = self.keys.lock();
        if let Some(old) = keys.current.take_if(|(_, made)| now - *made >= ROTATION) {
            keys.previous = Some(old);
        }
        keys.previous.take_if(|(_, made)| now - *made >= 2 * ROTATION);
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        u32::try_from(ROTATION.as_secs()).unwrap_or(u32::MAX)
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let now = self.clock.now();
        self.retire(now);
        let key = self.keys.lock().current.get_or_insert_with(|| (Key::generate(), now)).0.clone();
        let version = [TICKET.version()];
        Some([&version, &key.encrypt(&version, session)[..]].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let sealed = TICKET.body(ticket).ok()?;
        self.retire(self.clock.now());
        let candidates = {
            let keys = self.keys.lock();
            [keys.current.clone(), keys.previous.clone()]
        };
        let open = |(key, _): (Key, Time)| key.decrypt(&[TICKET.version()], sealed).ok();
        candidates.into_iter().flatten().find_map(open).map(|session| session.expose().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_outlives_one_rotation_and_not_two() {
        let (clock, advance) = Clock::manual(Time::from_secs(1_000_000));
        let tickets = Tickets::new(clock);
        let old = tickets.encrypt(b"old").unwrap();
        advance(ROTATION);
        let new = tickets.encrypt(b"new").unwrap();
        assert_eq!(tickets.decrypt(&old).unwrap(), b"old");
        advance(ROTATION);
        assert_eq!(tickets.decrypt(&old), None);
        assert_eq!(tickets.decrypt(&new).unwrap(), b"new");
    }

    #[test]
    fn only_the_site_that_made_a_ticket_opens_it() {
        let [ours, theirs] = [(); 2].map(|()| Tickets::new(Clock::host()));
        let ticket = ours.encrypt(b"session").unwrap();
        theirs.encrypt(b"session").unwrap();
        assert_eq!(theirs.decrypt(&ticket), None);
        assert!((0..ticket.len()).all(|length| ours.decrypt(&ticket[..length]).is_none()));
    }
}
