//! A process's handle to a segment.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use channel::Routing;

use crate::error::{Error, Result};
use crate::keepers::{self, Keeper};
use crate::link::Link;
use crate::protocol::{LARGEST, LONGEST_NAME};
use crate::replica::Replica;
use crate::{Form, Refusal};

/// The first handle to a name makes the segment, full of zeros, and it lasts until the last one is
/// dropped. A forked child may go on using the handles that it inherits, but holds none of their
/// locks. Threads each open their own.
pub struct Segment {
    options: Options,
    link: Link,
    keeper: Box<dyn Keeper>,
    replica: Replica,
    is_held: bool,
}

/// All handles to a segment must agree on its size and form.
#[derive(Clone, Debug)]
pub struct Options {
    pub socket: PathBuf,
    pub name: String,
    /// In bytes. With 0 it is only a lock.
    pub size: usize,
    pub form: Form,
    pub routing: Routing,
}

/// The lock. Dropping it without [`unlock`](Self::unlock) discards the changes, as dying does.
#[must_use]
#[derive(Debug)]
pub struct Held<'a>(&'a mut Segment);

impl Options {
    pub fn new(socket: impl Into<PathBuf>, name: impl Into<String>, size: usize) -> Self {
        let (form, routing) = Default::default();
        Self { socket: socket.into(), name: name.into(), size, form, routing }
    }
}

impl Segment {
    pub fn open(mut options: Options) -> Result<Self> {
        Refusal::check(&options.name, options.size)?;
        // A daemon changes its directory, and its children connect again.
        options.socket = std::path::absolute(&options.socket).unwrap_or(options.socket);
        let (link, memory) = Link::open(&options, None)?;
        let keeper = keepers::keeper(&options, &link.opened.key, memory)?;
        Ok(Self { replica: Replica::new(options.size)?, options, link, keeper, is_held: false })
    }

    /// Waits for as long as other holders and the memserver live. Waiters are served in order.
    pub fn lock(&mut self) -> Result<Held<'_>> {
        self.lock_by(None)
    }

    /// With no time at all, it takes the lock only if that is free.
    pub fn lock_within(&mut self, patience: Duration) -> Result<Held<'_>> {
        self.lock_by(Instant::now().checked_add(patience))
    }

    /// The lock again, after [`Held::keep`].
    pub fn held(&mut self) -> Result<Held<'_>> {
        if self.is_held && !self.link.is_inherited() { Ok(Held(self)) } else { Err(Error::NotHeld) }
    }

    /// Where [`Held::map`] puts the segment, for a caller that needs to know before it locks.
    pub fn address(&mut self) -> *mut u8 {
        self.replica.address()
    }

    pub fn set_routing(&mut self, routing: Routing) {
        (self.options.routing, self.link.routing) = (routing, routing);
    }

    fn lock_by(&mut self, deadline: Option<Instant>) -> Result<Held<'_>> {
        if self.link.is_inherited() {
            // The parent's connection keeps the segment alive until the new one does.
            (self.link, _) = Link::open(&self.options, Some(self.link.opened.id))?;
            self.replica.discard();
            self.is_held = false;
        }
        if self.is_held {
            return Err(Error::AlreadyHeld);
        }
        if self.link.is_lost() {
            return Err(Error::Lost);
        }
        self.keeper.lock(&mut self.link, deadline, &mut self.replica.stale)?;
        self.is_held = true;
        Ok(Held(self))
    }

    fn abandon(&mut self) {
        if self.is_held && !self.link.is_inherited() {
            self.is_held = false;
            self.replica.discard();
            // If that fails the link is lost, which frees the lock too.
            _ = self.keeper.unlock(&mut self.link, &[]);
        }
    }
}

impl Held<'_> {
    pub fn read(&mut self, offset: usize, into: &mut [u8]) -> Result {
        self.view(offset, into.len()).map(|bytes| into.copy_from_slice(bytes))
    }

    /// [`read`](Self::read), with no copy.
    pub fn view(&mut self, offset: usize, length: usize) -> Result<&[u8]> {
        let Segment { link, keeper, replica, .. } = self.segment()?;
        replica.view(offset, length, |first, run: &mut [u8]| keeper.fetch(link, first, run))
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result {
        let Segment { link, keeper, replica, .. } = self.segment()?;
        replica.write(offset, bytes, |first, run: &mut [u8]| keeper.fetch(link, first, run))
    }

    /// The whole segment, aligned to a page and always at the same address. Unlocking must then
    /// compare all of it to find the changes, so large segments are quicker by offset.
    pub fn map(&mut self) -> Result<&mut [u8]> {
        let Segment { link, keeper, replica, .. } = self.segment()?;
        replica.map(|first, run: &mut [u8]| keeper.fetch(link, first, run))
    }

    /// Publishes all changes or none, and gives up the lock either way.
    pub fn unlock(mut self) -> Result {
        let Segment { link, keeper, replica, is_held, .. } = self.segment()?;
        *is_held = false;
        replica.commit(|pages| keeper.unlock(link, pages))
    }

    /// Ends the borrow but not the lock, for a caller that cannot keep one. See [`Segment::held`].
    pub fn keep(self) {
        std::mem::forget(self);
    }

    fn segment(&mut self) -> Result<&mut Segment> {
        if self.0.link.is_inherited() { Err(Error::NotHeld) } else { Ok(self.0) }
    }
}

impl Refusal {
    /// The limits that every memserver has.
    pub fn check(name: &str, size: usize) -> std::result::Result<(), Self> {
        if !(1..=LONGEST_NAME).contains(&name.len()) {
            return Err(Self::Name);
        }
        if size > LARGEST.as_usize() { Err(Self::TooLarge) } else { Ok(()) }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Drop for Segment {
    /// Closing the connection would not do, since a child may have inherited it.
    fn drop(&mut self) {
        self.abandon();
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segment").field("form", &self.options.form).finish_non_exhaustive()
    }
}
