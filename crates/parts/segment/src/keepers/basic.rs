//! `vericrypt-basic`: every step is a call, and the host holds nothing.

use std::time::Instant;

use super::{Keeper, Stale, lock_at_server, unlock_at_server};
use crate::PAGE;
use crate::error::Result;
use crate::link::Link;
use crate::protocol::{Change, MOST_PAGES, Reply, Request, Turn};

#[derive(Default)]
pub(super) struct Basic {
    version: u64,
}

impl Keeper for Basic {
    fn lock(&mut self, link: &mut Link, deadline: Option<Instant>, stale: &mut Stale) -> Result {
        let turn = Turn::Awaited(deadline.map(|it| it.saturating_duration_since(Instant::now())));
        lock_at_server(link, turn, &mut self.version, |Change(page, _)| _ = stale.insert(page))
    }

    fn fetch(&mut self, link: &mut Link, first: usize, run: &mut [u8]) -> Result {
        for (part, first) in run.chunks_mut(MOST_PAGES * PAGE).zip((first..).step_by(MOST_PAGES)) {
            match link.call(&Request::Read { first, count: part.len() / PAGE })? {
                Reply::Pages(bytes) if bytes.len() == part.len() => part.copy_from_slice(&bytes),
                _ => return Err(link.lose()),
            }
        }
        Ok(())
    }

    fn unlock(&mut self, link: &mut Link, pages: &[(usize, &[u8])]) -> Result {
        let changes = pages.iter().map(|&(page, bytes)| Change(page, bytes.to_vec()));
        self.version = unlock_at_server(link, changes, MOST_PAGES)?;
        Ok(())
    }
}
