//! `crypt`: no calls. A ledger in the host's memory says which slot of each page is current.
//!
//! A version counts the pages that were ever published. The ledger has the segment's version, a log
//! of the latest pages, and each slot's version. Raising the first publishes a holder's changes.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use channel::SharedMemory;

use super::{Keeper, Stale};
use crate::PAGE;
use crate::error::{Error, Result};
use crate::link::Link;
use crate::pages::HostPages;
use crate::protocol::{Ticket, Tickets};

pub(super) struct Crypt {
    tickets: Tickets,
    ticket: Option<Ticket>,
    pages: HostPages,
    ledger: SharedMemory,
    count: usize,
    version: u64,
}

const VERSION: usize = 0;
/// Not 0 from when a holder starts to write until it has finished.
const WRITING: usize = 1;
const LOG: usize = 8;
const LOGGED: u16 = 1024;
const SLOTS: usize = LOG + LOGGED as usize;

pub(crate) const fn ledger_words(pages: usize) -> usize {
    SLOTS + 2 * pages
}

impl Crypt {
    pub(super) fn new(
        tickets: Tickets,
        pages: HostPages,
        ledger: OwnedFd,
        count: usize,
    ) -> Result<Self> {
        let ledger = SharedMemory::map(ledger, ledger_words(count))?;
        Ok(Self { tickets, ticket: None, pages, ledger, count, version: 0 })
    }

    fn catch_up(&mut self, stale: &mut Stale) -> Result {
        if self.word(WRITING).load(Acquire) != 0 {
            self.undo();
        }
        let latest = self.word(VERSION).load(Acquire);
        if latest.checked_sub(self.version).ok_or(Error::Tampered)? > LOGGED.into() {
            stale.extend((0..self.count).filter(|&page| self.current(page).0 > self.version));
        } else {
            for version in self.version..latest {
                let page = usize::try_from(self.logged(version).load(Acquire)).ok();
                stale.insert(page.filter(|&page| page < self.count).ok_or(Error::Tampered)?);
            }
        }
        self.version = latest;
        Ok(())
    }

    /// Forgets what a holder wrote and never published. It may die here too.
    fn undo(&self) {
        let version = self.word(VERSION).load(Acquire);
        for slot in self.ledger.words()[SLOTS..].iter().filter(|it| it.load(Acquire) > version) {
            slot.store(0, Release);
        }
        // Its log entries have replaced true ones, so nobody may go by the log.
        self.word(VERSION).store(version.wrapping_add(u64::from(LOGGED) + 1), Release);
        self.word(WRITING).store(0, Release);
    }

    fn publish(&mut self, link: &mut Link, pages: &[(usize, &[u8])]) -> Result {
        let version = self.version.checked_add(pages.len() as u64).ok_or(Error::Tampered)?;
        self.word(WRITING).store(1, Release);
        for (entry, &(page, bytes)) in (self.version..version).zip(pages) {
            let spare = self.current(page).1 ^ 1;
            self.pages.write(page, spare, link.next_nonce()?, bytes)?;
            self.slot(page, spare).store(version, Release);
            self.logged(entry).store(page as u64, Release);
        }
        self.word(VERSION).store(version, Release);
        self.word(WRITING).store(0, Release);
        self.version = version;
        Ok(())
    }

    /// A page's version, which is 0 if it was never written, and its slot.
    fn current(&self, page: usize) -> (u64, u8) {
        let [one, other] = [0, 1].map(|slot| (self.slot(page, slot).load(Acquire), slot));
        one.max(other)
    }

    fn slot(&self, page: usize, slot: u8) -> &AtomicU64 {
        self.word(SLOTS + 2 * page + usize::from(slot))
    }

    fn logged(&self, version: u64) -> &AtomicU64 {
        self.word(LOG + usize::try_from(version % u64::from(LOGGED)).unwrap_or(0))
    }

    fn word(&self, word: usize) -> &AtomicU64 {
        &self.ledger.words()[word]
    }
}

impl Keeper for Crypt {
    fn lock(&mut self, link: &mut Link, deadline: Option<Instant>, stale: &mut Stale) -> Result {
        // With a new memserver this name means another segment, which this handle would never see.
        if link.server_is_gone() {
            return Err(link.lose());
        }
        let ticket = self.tickets.acquire(link.opened.place, deadline, || link.server_is_gone())?;
        self.ticket = Some(ticket);
        self.catch_up(stale).inspect_err(|_| self.tickets.release(ticket))
    }

    fn fetch(&mut self, _: &mut Link, first: usize, run: &mut [u8]) -> Result {
        for (into, page) in run.chunks_mut(PAGE).zip(first..) {
            match self.current(page) {
                (0, _) => into.fill(0),
                (_, slot) => self.pages.read(page, slot, None, into)?,
            }
        }
        Ok(())
    }

    fn unlock(&mut self, link: &mut Link, pages: &[(usize, &[u8])]) -> Result {
        let published = self.publish(link, pages);
        self.ticket.take().into_iter().for_each(|ticket| self.tickets.release(ticket));
        published
    }
}
