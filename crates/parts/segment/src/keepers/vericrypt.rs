//! `vericrypt`: handles queue and move pages in the host's memory. The memserver confirms each turn,
//! and says which nonce and tag each page must have.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Keeper, Stale, lock_at_server, unlock_at_server};
use crate::PAGE;
use crate::error::Result;
use crate::link::Link;
use crate::pages::{HostPages, Seal};
use crate::protocol::{Change, MOST_CHANGES, Ticket, Tickets, Turn};

pub(super) struct Vericrypt {
    tickets: Tickets,
    ticket: Option<Ticket>,
    pages: HostPages,
    /// Of each page that was ever written, as of `version`.
    seals: BTreeMap<usize, Seal>,
    version: u64,
}

impl Vericrypt {
    pub(super) fn new(tickets: Tickets, pages: HostPages) -> Self {
        Self { tickets, ticket: None, pages, seals: BTreeMap::new(), version: 0 }
    }

    fn stage(&self, link: &mut Link, page: usize, bytes: &[u8]) -> Result<(usize, Seal)> {
        let spare = self.seals.get(&page).map_or(0, |current| current[0] ^ 1);
        Ok((page, self.pages.write(page, spare, link.next_nonce()?, bytes)?))
    }

    /// After a lost link the server may still count this handle as the holder, and would refuse the
    /// next. So the ticket is then left for the server to release.
    fn release(&mut self, link: &Link) {
        if let Some(ticket) = self.ticket.take().filter(|_| !link.is_lost()) {
            self.tickets.release(ticket);
        }
    }
}

impl Keeper for Vericrypt {
    fn lock(&mut self, link: &mut Link, deadline: Option<Instant>, stale: &mut Stale) -> Result {
        let ticket = self.tickets.acquire(link.opened.place, deadline, || link.server_is_gone())?;
        self.ticket = Some(ticket);
        let note = |Change(page, seal)| {
            stale.insert(page);
            self.seals.insert(page, seal.try_into().unwrap_or_default());
        };
        lock_at_server(link, Turn::Claimed(ticket.number), &mut self.version, note)
            .inspect_err(|_| self.release(link))
    }

    fn fetch(&mut self, _: &mut Link, first: usize, run: &mut [u8]) -> Result {
        for (into, page) in run.chunks_mut(PAGE).zip(first..) {
            match self.seals.get(&page) {
                Some(seal) => self.pages.read(page, seal[0], Some(seal), into)?,
                None => into.fill(0),
            }
        }
        Ok(())
    }

    fn unlock(&mut self, link: &mut Link, pages: &[(usize, &[u8])]) -> Result {
        let staged: Result<Vec<_>> =
            pages.iter().map(|&(page, bytes)| self.stage(link, page, bytes)).collect();
        let seals = staged.as_deref().unwrap_or_default().iter();
        let changes = seals.map(|(page, seal)| Change(*page, seal.to_vec()));
        let version = unlock_at_server(link, changes, MOST_CHANGES);
        self.release(link);
        self.version = version?;
        self.seals.extend(staged?);
        Ok(())
    }
}
