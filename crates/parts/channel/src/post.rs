//! Letters between two processes on one host: messages with descriptors enclosed.
//!
//! A letter is its length and its number of descriptors in 4 bytes each, the message, and then
//! one byte for each batch of descriptors.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net;

use notation::{Format, Size};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use zeroize::Zeroizing;

use crate::unix::{MOST_DESCRIPTORS, receive_with, send_with};

/// Dropping a `send` or a `receive` halfway spoils the socket, so each runs in a loop of its own.
#[derive(Debug)]
pub struct Post {
    socket: UnixStream,
    sending: Mutex<()>,
    from: Sender,
}

/// Who is at the other end, which decides how much it may send.
#[derive(Clone, Copy, Debug)]
pub enum Sender {
    Parent,
    Child,
    /// Another member, or a process that is trusted as far.
    Peer,
}

const FORMAT: Format = Format::new("letter", 1);

impl Post {
    pub fn new(socket: net::UnixStream, from: Sender) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(socket)?, sending: Mutex::new(()), from })
    }

    pub async fn send(
        &self,
        message: &impl Serialize,
        enclosed: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        // Roomy, so that growing leaves no copy of the `sim` root behind.
        let mut body = Zeroizing::new(Vec::with_capacity(4096));
        FORMAT.encode_into(message, &mut body);
        let header = [body.len(), enclosed.len()].map(|n| u32::try_from(n).unwrap_or(u32::MAX));
        let _alone = self.sending.lock().await;
        let sent = async {
            self.write(header.map(u32::to_be_bytes).as_flattened(), &[]).await?;
            self.write(&body, &[]).await?;
            for batch in enclosed.chunks(MOST_DESCRIPTORS) {
                self.write(&[0], batch).await?;
            }
            Ok(())
        };
        // Nothing can follow half a letter.
        sent.await.inspect_err(|_| self.hang_up())
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (mut header, mut enclosed) = ([[0; 4]; 2], Vec::new());
        // Descriptors that come where none are expected are closed.
        self.read(header.as_flattened_mut(), &mut Vec::new()).await?;
        let [length, count] = header.map(|number| u32::from_be_bytes(number) as usize);
        let (limit, most) = match self.from {
            Sender::Parent => (Size::mib(64), 16_384),
            Sender::Child => (Size::kib(128), 0),
            Sender::Peer => (Size::mib(8), 1),
        };
        if length > limit.as_usize() || count > most {
            let cause = format!("a letter may have at most {limit} and {most} sockets");
            return Err(io::Error::other(cause));
        }
        let mut body = Zeroizing::new(vec![0; length]);
        self.read(&mut body, &mut Vec::new()).await?;
        for _ in 0..count.div_ceil(MOST_DESCRIPTORS) {
            self.read(&mut [0], &mut enclosed).await?;
        }
        // At the limit on open files the kernel drops descriptors. That need not end a member.
        if enclosed.len() != count {
            enclosed.clear();
        }
        Ok((FORMAT.decode(&body).map_err(io::Error::other)?, enclosed))
    }

    /// The other end sees the end of the stream, and can still send.
    pub fn hang_up(&self) {
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }

    async fn write(&self, mut bytes: &[u8], enclosed: &[BorrowedFd<'_>]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = || send_with(&self.socket, bytes, enclosed);
            bytes = &bytes[self.socket.async_io(Interest::WRITABLE, write).await?..];
        }
        Ok(())
    }

    async fn read(&self, mut bytes: &mut [u8], enclosed: &mut Vec<OwnedFd>) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = || receive_with(&self.socket, bytes, enclosed);
            match self.socket.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => bytes = &mut bytes[length..],
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn pair() -> (Post, Post) {
        let (one, other) = net::UnixStream::pair().unwrap();
        (Post::new(one, Sender::Child).unwrap(), Post::new(other, Sender::Parent).unwrap())
    }

    #[tokio::test]
    async fn a_large_letter_arrives_with_more_descriptors_than_one_message_holds() {
        let ((parent, child), text) = (pair(), "x".repeat(1 << 20));
        let enclosed = [parent.socket.as_fd(); 300];
        let (sent, received) =
            tokio::join!(parent.send(&text, &enclosed), child.receive::<String>());
        let (received, enclosed) = sent.and(received).unwrap();
        assert!(received == text);
        assert_eq!(enclosed.len(), 300);
    }

    #[tokio::test]
    async fn a_child_may_send_only_short_letters_and_no_descriptors() {
        for (length, count) in [(132_000, 0), (1, 1)] {
            let (parent, child) = pair();
            child.send(&"x".repeat(length), &vec![child.socket.as_fd(); count]).await.unwrap();
            let error = parent.receive::<String>().await.unwrap_err();
            assert_eq!(error.to_string(), "a letter may have at most 128KiB and 0 sockets");
        }
    }
}
