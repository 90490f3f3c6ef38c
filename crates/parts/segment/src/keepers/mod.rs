//! How each [`Form`] locks, fetches and publishes.

mod basic;
mod crypt;
mod vericrypt;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Instant;

pub(crate) use crypt::ledger_words;
use rustix::io::Errno;
use secret::Key;

use crate::error::Result;
use crate::link::Link;
use crate::pages::HostPages;
use crate::protocol::{Change, Reply, Request, Tickets, Turn};
use crate::{Form, Options, PAGE};

/// One form's way to the shared state. What it knows stays true in a forked child.
pub(crate) trait Keeper: Send {
    /// Adds to `stale` the pages that were changed since this handle last held the lock.
    fn lock(&mut self, link: &mut Link, deadline: Option<Instant>, stale: &mut Stale) -> Result;

    /// Fills a run of whole pages.
    fn fetch(&mut self, link: &mut Link, first: usize, run: &mut [u8]) -> Result;

    /// Publishes all of `pages` or none, and gives up the lock either way.
    fn unlock(&mut self, link: &mut Link, pages: &[(usize, &[u8])]) -> Result;
}

type Stale = BTreeSet<usize>;

pub(crate) fn keeper(
    options: &Options,
    key: &Key,
    memory: Vec<OwnedFd>,
) -> Result<Box<dyn Keeper>> {
    let mut memory = memory.into_iter();
    // At the limit on open files the kernel drops descriptors.
    let mut next = || memory.next().ok_or(std::io::Error::from(Errno::MFILE));
    if options.form == Form::VericryptBasic {
        return Ok(Box::<basic::Basic>::default());
    }
    let (tickets, pages) = (Tickets::map(next()?)?, HostPages::new(next()?, key));
    Ok(match options.form {
        Form::Crypt => {
            Box::new(crypt::Crypt::new(tickets, pages, next()?, options.size.div_ceil(PAGE))?)
        }
        _ => Box::new(vericrypt::Vericrypt::new(tickets, pages)),
    })
}

/// Takes the memserver's lock, and brings `version` up to date by way of `note`.
fn lock_at_server(
    link: &mut Link,
    turn: Turn,
    version: &mut u64,
    mut note: impl FnMut(Change),
) -> Result {
    let mut request = Request::Lock { turn, since: *version };
    loop {
        let Reply::Changes { changes, version: reached, more } = link.call(&request)? else {
            return Err(link.lose());
        };
        changes.into_iter().for_each(&mut note);
        *version = reached;
        if !more {
            return Ok(());
        }
        request = Request::Changes { since: reached };
    }
}

/// Sends `changes` in messages of at most `batch`, and returns the version that they made.
fn unlock_at_server(
    link: &mut Link,
    mut changes: impl ExactSizeIterator<Item = Change>,
    batch: usize,
) -> Result<u64> {
    loop {
        let unlock = changes.len() <= batch;
        match link
            .call(&Request::Write { changes: changes.by_ref().take(batch).collect(), unlock })?
        {
            Reply::Done if !unlock => {}
            Reply::Unlocked { version } if unlock => return Ok(version),
            _ => return Err(link.lose()),
        }
    }
}
