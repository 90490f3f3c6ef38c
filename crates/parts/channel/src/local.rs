//! One end of a socket pair.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// Belongs to the runtime that first uses it, so a new one may be handed to any thread.
///
/// Linux reports a Unix socket as writable each time that its peer reads. Tokio's own stream
/// listens for that always, which doubles the wakeups of a call; this one only when it is full.
#[derive(Debug)]
pub struct LocalStream {
    socket: Arc<UnixStream>,
    readable: Option<AsyncFd<Arc<UnixStream>>>,
    /// A duplicate, because one descriptor can be registered only once.
    full: Option<AsyncFd<Arc<UnixStream>>>,
}

impl LocalStream {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: Arc::new(socket), readable: None, full: None })
    }

    /// For a link that carries letters in place of calls.
    pub fn into_socket(self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        Ok((Self::new(one)?, Self::new(other)?))
    }
}

impl AsyncRead for LocalStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, readable, .. } = self.get_mut();
        let readable = match readable {
            Some(readable) => readable,
            None => readable.insert(register(socket.clone(), Interest::READABLE)?),
        };
        loop {
            let mut guard = ready!(readable.poll_read_ready(cx))?;
            let read = guard.try_io(|_| (&**socket).read(buffer.initialize_unfilled()));
            let Ok(length) = read else { continue };
            let length = length?;
            // A short read emptied the socket: there is no need for a second one to learn that.
            if 0 < length && length < buffer.remaining() {
                guard.clear_ready();
            }
            buffer.advance(length);
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for LocalStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, full, .. } = self.get_mut();
        loop {
            match (&**socket).write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(length) if length < bytes.len() => return Poll::Ready(Ok(length)),
                done => {
                    *full = None;
                    return Poll::Ready(done);
                }
            }
            let writable = match full {
                Some(writable) => writable,
                None => full.insert(register(socket.try_clone()?.into(), Interest::WRITABLE)?),
            };
            ready!(writable.poll_write_ready(cx))?.clear_ready();
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket.shutdown(Shutdown::Write))
    }
}

#[allow(unsafe_code)]
fn register(socket: Arc<UnixStream>, interest: Interest) -> io::Result<AsyncFd<Arc<UnixStream>>> {
    // SAFETY: the `Arc` keeps its one descriptor open, and nothing here replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
