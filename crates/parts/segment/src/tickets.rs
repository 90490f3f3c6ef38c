//! A ticket lock that outlives its users.
//!
//! A plain one stops for good when the owner of a ticket dies or gives up. Here a ticket is taken by
//! writing its owner into a queue, in one atomic step, so anyone can strike it out later. Unlocking,
//! giving up and burying a dead process are then the same act.
//!
//! The host can change all of it. That can stall the lock or let two in at once, which the
//! memserver then notices; it cannot lead this code astray.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use channel::SharedMemory;
use rustix::io::Errno;
use rustix::thread::futex::{self, Flags};
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::error::{Error, Result};

#[derive(Debug)]
pub struct Tickets(SharedMemory);

#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub number: u32,
    /// Of its owner, or 0 once it is struck out.
    place: u32,
}

const TURN: usize = 0;
const NEXT: usize = 1;
const QUEUE: usize = 8;
/// More wait for a place in the queue, in no order.
const LENGTH: u32 = 1024;
/// How often a waiter checks that there is still a point in waiting.
const CHECK: Duration = Duration::from_millis(100);

impl Tickets {
    const WORDS: usize = QUEUE + LENGTH as usize;

    pub fn create() -> io::Result<OwnedFd> {
        SharedMemory::create("phoenix-lock", Self::WORDS)
    }

    pub fn map(file: impl AsFd) -> io::Result<Self> {
        SharedMemory::map(file, Self::WORDS).map(Self)
    }

    /// Returns when it is this place's turn, or with [`Error::Lost`] once `peer_is_gone`.
    pub fn acquire(
        &self,
        place: u32,
        deadline: Option<Instant>,
        peer_is_gone: impl Fn() -> bool,
    ) -> Result<Ticket> {
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ticket = loop {
            // One who will not wait must not fill the queue with tickets that are struck out.
            let is_late = left().is_some_and(|left| left.is_zero());
            match self.take(place, if is_late { 1 } else { LENGTH })? {
                Some(ticket) => break ticket,
                None if is_late => return Err(Error::TimedOut),
                None if peer_is_gone() => return Err(Error::Lost),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        let failure = loop {
            let turn = self.turn().load(SeqCst);
            let nap = match ticket.number.wrapping_sub(turn) {
                0 => return Ok(ticket),
                LENGTH.. => break Error::Tampered,
                _ => left().unwrap_or(CHECK).min(CHECK),
            };
            if nap.is_zero() {
                break Error::TimedOut;
            }
            let until = clock_gettime(ClockId::Monotonic)
                + Timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
            let bit = bit(ticket.number);
            let slept = futex::wait_bitset(self.turn(), Flags::empty(), turn, Some(&until), bit);
            if slept == Err(Errno::TIMEDOUT) {
                if peer_is_gone() {
                    break Error::Lost;
                }
                self.advance();
            }
        };
        self.release(ticket);
        Err(failure)
    }

    pub fn release(&self, ticket: Ticket) {
        let struck = Ticket { place: 0, ..ticket };
        _ = self.entry(ticket.number).compare_exchange(
            ticket.pack(),
            struck.pack(),
            SeqCst,
            SeqCst,
        );
        self.advance();
    }

    /// Releases whatever the handle at this place held or waited for.
    pub fn bury(&self, place: u32) {
        let entries =
            self.0.words()[QUEUE..].iter().map(|entry| Ticket::unpack(entry.load(SeqCst)));
        entries.filter(|ticket| ticket.place == place).for_each(|ticket| self.release(ticket));
        // It may have died between striking its ticket and passing the turn.
        self.advance();
    }

    /// Takes the next ticket, if fewer than `most` are ahead of it.
    fn take(&self, place: u32, most: u32) -> Result<Option<Ticket>> {
        let next = self.0.half(NEXT);
        loop {
            let number = next.load(SeqCst);
            let count = || next.compare_exchange(number, number.wrapping_add(1), SeqCst, SeqCst);
            let (ticket, entry) = (Ticket { number, place }, self.entry(number));
            let (found, turn) = (entry.load(SeqCst), self.turn().load(SeqCst));
            if entry.load(SeqCst) != found || next.load(SeqCst) != number {
                continue;
            }
            let ahead = number.wrapping_sub(turn);
            if Ticket::unpack(found).number == number {
                // Its owner has not counted it yet, and may never.
                _ = count();
            } else if ahead > LENGTH {
                return Err(Error::Tampered);
            } else if ahead >= most {
                return Ok(None);
            } else if entry.compare_exchange(found, ticket.pack(), SeqCst, SeqCst).is_ok() {
                _ = count();
                return Ok(Some(ticket));
            }
        }
    }

    /// Passes the turn over tickets that are struck out, and wakes the owner of the next.
    fn advance(&self) {
        for _ in 0..=LENGTH {
            let turn = self.turn().load(SeqCst);
            let ticket = Ticket::unpack(self.entry(turn).load(SeqCst));
            if ticket.number != turn {
                return;
            }
            if ticket.place != 0 {
                let all = i32::MAX.cast_unsigned();
                _ = futex::wake_bitset(self.turn(), Flags::empty(), all, bit(turn));
                return;
            }
            _ = self.turn().compare_exchange(turn, turn.wrapping_add(1), SeqCst, SeqCst);
        }
    }

    fn turn(&self) -> &AtomicU32 {
        self.0.half(TURN)
    }

    fn entry(&self, number: u32) -> &AtomicU64 {
        &self.0.words()[QUEUE + (number % LENGTH) as usize]
    }
}

impl Ticket {
    /// The number is inverted, so that the zeros of a new queue are not ticket 0.
    fn pack(self) -> u64 {
        u64::from(!self.number) << 32 | u64::from(self.place)
    }

    #[allow(clippy::cast_possible_truncation, reason = "each half is meant")]
    fn unpack(word: u64) -> Self {
        Self { number: !((word >> 32) as u32), place: word as u32 }
    }
}

/// Passing the turn wakes only the waiters that share this bit.
fn bit(number: u32) -> NonZeroU32 {
    NonZeroU32::new(1 << (number % 32)).unwrap_or(NonZeroU32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn try_lock(tickets: &Tickets, place: u32) -> Result<Ticket> {
        tickets.acquire(place, Some(Instant::now()), || false)
    }

    #[test]
    fn the_turn_passes_over_waiters_that_died_at_any_step() {
        let tickets = Tickets::create().and_then(Tickets::map).unwrap();
        let first = try_lock(&tickets, 1).unwrap();
        tickets.take(2, LENGTH).unwrap().unwrap();
        // This one died before it counted its ticket.
        tickets.entry(2).store(Ticket { number: 2, place: 3 }.pack(), SeqCst);
        tickets.bury(3);
        tickets.release(first);
        assert!(matches!(try_lock(&tickets, 4), Err(Error::TimedOut)));
        tickets.bury(2);
        assert_eq!(try_lock(&tickets, 4).unwrap().number, 3);
    }

    #[test]
    fn a_full_queue_takes_no_more_and_drains() {
        let tickets = Tickets::create().and_then(Tickets::map).unwrap();
        let first = try_lock(&tickets, 1).unwrap();
        let others: Vec<_> = std::iter::from_fn(|| tickets.take(2, LENGTH).unwrap()).collect();
        assert_eq!(others.len(), 1023);
        assert!(matches!(tickets.acquire(3, None, || true), Err(Error::Lost)));
        others.into_iter().chain([first]).for_each(|ticket| tickets.release(ticket));
        assert_eq!(try_lock(&tickets, 3).unwrap().number, LENGTH);
    }

    #[test]
    fn it_excludes_while_its_numbers_wrap() {
        let (tickets, inside) =
            (Tickets::create().and_then(Tickets::map).unwrap(), AtomicU32::new(0));
        for word in [TURN, NEXT] {
            tickets.0.half(word).store(u32::MAX - 2000, SeqCst);
        }
        std::thread::scope(|scope| {
            for place in 1..=4 {
                let (tickets, inside) = (&tickets, &inside);
                scope.spawn(move || {
                    for _ in 0..600 {
                        let ticket = tickets.acquire(place, None, || false).unwrap();
                        assert_eq!(inside.swap(place, SeqCst), 0);
                        assert_eq!(inside.swap(0, SeqCst), place);
                        tickets.release(ticket);
                    }
                });
            }
        });
        assert_eq!(tickets.turn().load(SeqCst), 399);
    }
}
