//! A visitor's socket and its TLS session.
//!
//! Small writes are gathered until the connection's task has nothing more to do. So a response,
//! or all the responses to a batch of HTTP/2 requests, take one record and one system call.

use std::cell::{Cell, RefCell};
use std::io::{self, BufRead, IoSlice, Write};
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::rt::ReadBufCursor;
use rustls::ServerConnection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// The most plaintext in a TLS record.
const RECORD: usize = 16 * 1024;
/// The most that is encrypted ahead of the socket. It drops for a visitor who cannot keep up.
const BATCH: usize = 8 * RECORD;
const SLOW_BATCH: usize = 4 * RECORD;
const READ_SIZE: usize = 64 * 1024;

// The worker lends its buffers, so that a connection that waits holds none.
thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_SIZE].into());
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(crate) struct Wire {
    socket: TcpStream,
    session: Option<Box<ServerConnection>>,
    /// Read from the socket, and not yet used from `unread_from` on.
    unread: Vec<u8>,
    unread_from: usize,
    /// To be sent. Once there is a session, this is plaintext.
    gathered: Vec<u8>,
    /// Where in `gathered` the latest write begins.
    latest_write: usize,
    /// How much has been encrypted since the socket last took everything.
    sealed: usize,
    batch: usize,
    blocked: bool,
    peer_closed: bool,
}

impl Wire {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            session: None,
            unread: Vec::new(),
            unread_from: 0,
            gathered: Vec::new(),
            latest_write: 0,
            sealed: 0,
            batch: BATCH,
            blocked: false,
            peer_closed: false,
        }
    }

    pub(crate) fn local_ip(&self) -> io::Result<IpAddr> {
        Ok(self.socket.local_addr()?.ip().to_canonical())
    }

    /// From here on, reads and writes are plaintext.
    pub(crate) fn secure(&mut self, mut session: Box<ServerConnection>) {
        debug_assert!(self.gathered.is_empty());
        session.set_buffer_limit(None);
        self.session = Some(session);
    }

    pub(crate) fn session(&self) -> Option<&ServerConnection> {
        self.session.as_deref()
    }

    pub(crate) fn speaks_http2(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.alpn_protocol() == Some(b"h2"))
    }

    /// Whether the socket has refused bytes that are still to be sent.
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked
    }

    pub(crate) fn peer_closed(&self) -> bool {
        self.peer_closed
    }

    /// At least `count` of the socket's next bytes, which stay unread.
    pub(crate) fn poll_peek(
        &mut self,
        cx: &mut Context<'_>,
        count: usize,
    ) -> Poll<io::Result<&[u8]>> {
        while self.unread.len() - self.unread_from < count {
            ready!(self.poll_receive(cx, |_, _| Ok(())))?;
        }
        Poll::Ready(Ok(&self.unread[self.unread_from..]))
    }

    /// Drops bytes that have been peeked at.
    pub(crate) fn skip(&mut self, count: usize) {
        self.unread_from += count;
        if self.unread_from >= self.unread.len() {
            (self.unread, self.unread_from) = (Vec::new(), 0);
        }
    }

    /// Offers the socket's next bytes to `take`, and keeps those that it leaves.
    pub(crate) fn poll_feed(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut &[u8]) -> io::Result<usize>,
    ) -> Poll<io::Result<()>> {
        self.poll_offer(cx, |_, bytes| take(bytes).map(drop))
    }

    fn poll_offer(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(Option<&mut ServerConnection>, &mut &[u8]) -> io::Result<()>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return self.poll_receive(cx, take);
        }
        let mut rest = &self.unread[self.unread_from..];
        take(self.session.as_deref_mut(), &mut rest)?;
        self.skip(self.unread.len() - self.unread_from - rest.len());
        Poll::Ready(Ok(()))
    }

    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(Option<&mut ServerConnection>, &mut &[u8]) -> io::Result<()>,
    ) -> Poll<io::Result<()>> {
        // Most calls find nothing, and should cost no more than this.
        ready!(self.socket.poll_read_ready(cx))?;
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.socket).poll_read(cx, &mut buffer))?;
            let mut rest = buffer.filled();
            if rest.is_empty() {
                self.peer_closed = true;
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            take(self.session.as_deref_mut(), &mut rest)?;
            self.unread.extend_from_slice(rest);
            Poll::Ready(Ok(()))
        })
    }

    /// Returns how much was read. HTTP frames its own messages, so a close without TLS's
    /// `close_notify` is an ordinary end.
    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        mut into: ReadBufCursor<'_>,
    ) -> Poll<io::Result<usize>> {
        let room = into.remaining();
        loop {
            if let Some(session) = &mut self.session {
                let mut reader = session.reader();
                match reader.fill_buf() {
                    Ok([]) => return Poll::Ready(Ok(room - into.remaining())),
                    Ok(plaintext) => {
                        let count = plaintext.len().min(into.remaining());
                        into.put_slice(&plaintext[..count]);
                        reader.consume(count);
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => return Poll::Ready(Err(error)),
                }
            }
            let read = room - into.remaining();
            if read == room || (read > 0 && self.unread.is_empty()) {
                return Poll::Ready(Ok(read));
            }
            let offered = ready!(self.poll_offer(cx, |session, bytes| {
                let Some(session) = session else {
                    let (now, later) = bytes.split_at(bytes.len().min(into.remaining()));
                    into.put_slice(now);
                    *bytes = later;
                    return Ok(());
                };
                // More records wait until the plaintext of these has been read.
                if session.wants_read() {
                    session.read_tls(bytes)?;
                    session.process_new_packets().map_err(|_| io::ErrorKind::InvalidData)?;
                }
                Ok(())
            }));
            match offered {
                Err(_) if self.peer_closed => return Poll::Ready(Ok(0)),
                offered => offered?,
            }
        }
    }

    /// Adds to what the next flush sends, however much that is.
    pub(crate) fn queue(&mut self, bytes: &[u8]) {
        if self.gathered.capacity() == 0 {
            self.gathered = SPARE.take();
        }
        self.gathered.extend_from_slice(bytes);
    }

    /// Queues what a session that is still in its handshake has to say.
    pub(crate) fn take_records(&mut self, session: &mut ServerConnection) -> io::Result<()> {
        self.queue(&[]);
        while session.wants_write() {
            session.write_tls(&mut self.gathered)?;
        }
        Ok(())
    }

    /// Takes back the latest write, if it has not been flushed and `unwanted` says so.
    pub(crate) fn retract(&mut self, unwanted: impl FnOnce(&[u8]) -> bool) -> bool {
        let retract = self.gathered.get(self.latest_write..).is_some_and(unwanted);
        if retract {
            self.gathered.truncate(self.latest_write);
        }
        retract
    }

    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        if self.blocked || self.sealed >= self.batch {
            ready!(self.poll_flush(cx))?;
        }
        if self.gathered.len() + length < RECORD {
            self.latest_write = self.gathered.len();
            slices.iter().for_each(|slice| self.queue(slice));
            return Poll::Ready(Ok(length));
        }
        let Some(session) = &mut self.session else {
            ready!(self.poll_flush(cx))?;
            return Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        };

        // Whole records are encrypted straight from the caller's bytes. The caller comes back
        // with the rest.
        let records = (self.gathered.len() + length).min(self.batch - self.sealed) / RECORD;
        let taken = records * RECORD - self.gathered.len();
        let mut left = taken;
        let mut plaintext = vec![IoSlice::new(&self.gathered)];
        plaintext.extend(slices.iter().map(|slice| {
            let count = slice.len().min(left);
            left -= count;
            IoSlice::new(&slice[..count])
        }));
        seal(session, &mut plaintext)?;
        self.gathered.clear();
        self.sealed += records * RECORD;
        Poll::Ready(Ok(taken))
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = Eager { socket: &mut self.socket, cx };
        let mut sent = Ok(());
        if let Some(session) = &mut self.session {
            seal(session, &mut [IoSlice::new(&self.gathered)])?;
            self.gathered.clear();
            while sent.is_ok() && session.wants_write() {
                sent = session.write_tls(&mut socket).map(drop);
            }
        } else {
            while sent.is_ok() && !self.gathered.is_empty() {
                sent = socket.write(&self.gathered).map(|count| drop(self.gathered.drain(..count)));
            }
        }
        if self.gathered.is_empty() && self.gathered.capacity() > 0 {
            SPARE.set(std::mem::take(&mut self.gathered));
        }
        self.blocked = sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        if self.blocked {
            self.batch = SLOW_BATCH;
            return Poll::Pending;
        }
        self.sealed = 0;
        Poll::Ready(sent)
    }

    /// Queues `close_notify`, which tells the visitor that nothing was cut off.
    pub(crate) fn say_goodbye(&mut self) {
        if let Some(session) = &mut self.session
            && seal(session, &mut [IoSlice::new(&self.gathered)]).is_ok()
        {
            self.gathered.clear();
            session.send_close_notify();
        }
    }

    /// Ends our side, and reads until the visitor ends theirs.
    pub(crate) fn poll_linger(&mut self, cx: &mut Context<'_>, begun: &mut bool) -> Poll<()> {
        if !std::mem::replace(begun, true) {
            self.session = None;
            let _ = Pin::new(&mut self.socket).poll_shutdown(cx);
        }
        let discard = |_: Option<&mut ServerConnection>, bytes: &mut &[u8]| {
            *bytes = &[];
            Ok(())
        };
        while ready!(self.poll_offer(cx, discard)).is_ok() {}
        Poll::Ready(())
    }
}

/// rustls takes less than all when it has to change keys on the way.
fn seal(session: &mut ServerConnection, mut plaintext: &mut [IoSlice<'_>]) -> io::Result<()> {
    IoSlice::advance_slices(&mut plaintext, 0);
    while !plaintext.is_empty() {
        match session.writer().write_vectored(plaintext)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => IoSlice::advance_slices(&mut plaintext, count),
        }
    }
    Ok(())
}

/// The socket as the blocking writer that rustls wants. `WouldBlock` means that a wake-up is due.
struct Eager<'a, 'b> {
    socket: &'a mut TcpStream,
    cx: &'a mut Context<'b>,
}

impl Write for Eager<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = Pin::new(&mut *self.socket);
        // `send` takes a shorter way through the kernel than `writev`.
        let written = match slices {
            [only] => socket.poll_write(self.cx, only),
            _ => socket.poll_write_vectored(self.cx, slices),
        };
        match written {
            Poll::Ready(Ok(0)) => Err(io::ErrorKind::WriteZero.into()),
            Poll::Ready(result) => result,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
