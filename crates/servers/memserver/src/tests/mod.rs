//! Real handles against a memserver on a thread.

mod host;
mod sharing;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use channel::{Line, unix};
use notation::Size;
use segment::protocol::{FORMAT, MESSAGE_LIMIT, Open, Reply, Request};
use segment::{Error, Form, Options, PAGE, Segment};
use tempfile::TempDir;

use crate::{Memserver, Settings};

struct Server {
    folder: TempDir,
    listener: UnixListener,
}

/// A connection on which a test says what it likes.
struct Raw(Line);

const PATIENCE: Duration = Duration::from_secs(60);

impl Server {
    fn start() -> Self {
        Self::for_user(rustix::process::geteuid().as_raw())
    }

    fn for_user(user: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let listener = unix::listen(&folder.path().join("socket")).unwrap();
        let server = Memserver::new(Settings { users: vec![user], memory: Size::mib(64) });
        let accepting = listener.try_clone().unwrap();
        std::thread::spawn(move || server.serve(&accepting));
        Self { folder, listener }
    }

    fn options(&self, form: Form, size: usize) -> Options {
        Options { form, ..Options::new(self.folder.path().join("socket"), "table", size) }
    }

    fn open(&self, form: Form, pages: usize) -> Segment {
        Segment::open(self.options(form, pages * PAGE)).unwrap()
    }

    /// Also returns the segment's memory on the host.
    fn raw(&self, form: Form, pages: usize) -> (Raw, Vec<OwnedFd>) {
        let Options { socket, name, size, .. } = self.options(form, pages * PAGE);
        let mut line = Line::new(unix::connect(&socket, PATIENCE).unwrap(), MESSAGE_LIMIT).unwrap();
        line.receive(Some(PATIENCE)).unwrap();
        let mut raw = Raw(line);
        let opened = raw.call(&Request::Open(Open { name, size, form, again: None }));
        assert!(matches!(opened, Some(Reply::Opened(_))));
        let memory = raw.0.take_enclosed();
        (raw, memory)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl Raw {
    fn call(&mut self, request: &Request) -> Option<Reply> {
        let reply = self.0.call(channel::Route::Socket, &FORMAT.encode(request), Some(PATIENCE));
        Some(FORMAT.decode(&reply.ok()?).unwrap())
    }
}

/// Fills each of these pages with one byte, in one critical section.
fn put(segment: &mut Segment, pages: &[(usize, u8)]) {
    let mut held = segment.lock_within(PATIENCE).unwrap();
    pages.iter().for_each(|&(page, byte)| held.write(page * PAGE, &[byte; PAGE]).unwrap());
    held.unlock().unwrap();
}

/// The byte that fills each page.
fn get(segment: &mut Segment) -> Result<Vec<u8>, Error> {
    let mut held = segment.lock_within(PATIENCE)?;
    let pages = held.map()?.chunks(PAGE).inspect(|page| assert!(**page == [page[0]; PAGE]));
    Ok(pages.map(|page| page[0]).collect())
}
