//! Moves bytes between a visitor and a route. A connection has a buffer only while one side is
//! slower than the other.

use std::future::{pending, poll_fn};
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf, copy, sink};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, timeout};

use super::Timeouts;

const STEP: usize = 32 << 10;
/// Closing with bytes unread sends a reset, which can destroy what the visitor has yet to read.
const LINGER: Duration = Duration::from_secs(5);

/// Which side of one direction ended it.
enum End {
    Closed,
    SourceFailed,
    SinkFailed,
}

/// A visitor who stops sending still gets the reply. When the route stops, the connection is over.
pub(super) async fn both_ways(visitor: &mut TcpStream, mut route: TcpStream, timeouts: &Timeouts) {
    let ((mut from_visitor, mut to_visitor), (mut from_route, mut to_route)) =
        (visitor.split(), route.split());
    let moved = Mutex::new(Instant::now());
    let up = async {
        match one_way(&mut from_visitor, &mut to_route, timeouts.idle.0, &moved).await {
            End::SourceFailed => return,
            End::Closed => drop(to_route.shutdown().await),
            // The route may have answered before it stopped reading.
            End::SinkFailed => drop(Box::pin(copy(&mut from_visitor, &mut sink())).await),
        }
        pending().await
    };
    let idle = async {
        loop {
            let left = timeouts.idle.0.saturating_sub(moved.lock().elapsed());
            if left.is_zero() {
                return;
            }
            sleep(left).await;
        }
    };
    let end = tokio::select! {
        end = one_way(&mut from_route, &mut to_visitor, timeouts.send.0, &moved) => end,
        () = up => return,
        () = idle => return,
    };
    drop(route);
    if !matches!(end, End::SinkFailed) {
        last_words(visitor, &[]).await;
    }
}

/// Sends `words`, and waits a little for the visitor to close.
pub(super) async fn last_words(visitor: &mut TcpStream, words: &[u8]) {
    let say = async {
        visitor.write_all(words).await?;
        visitor.shutdown().await?;
        copy(visitor, &mut sink()).await
    };
    drop(timeout(LINGER, Box::pin(say)).await);
}

/// `patience` is for the sink to take some of what is waiting for it.
async fn one_way(
    source: &mut ReadHalf<'_>,
    sink: &mut WriteHalf<'_>,
    patience: Duration,
    moved: &Mutex<Instant>,
) -> End {
    loop {
        let left = match poll_fn(|cx| step(cx, source, sink)).await {
            Ok(left) => left,
            Err(end) => return end,
        };
        let mut left = &left[..];
        *moved.lock() = Instant::now();
        while !left.is_empty() {
            let Ok(Ok(count @ 1..)) = timeout(patience, sink.write(left)).await else {
                return End::SinkFailed;
            };
            left = &left[count..];
            *moved.lock() = Instant::now();
        }
    }
}

/// Reads once and writes once, and returns what the sink did not take.
fn step(
    cx: &mut Context<'_>,
    source: &mut ReadHalf<'_>,
    sink: &WriteHalf<'_>,
) -> Poll<Result<Vec<u8>, End>> {
    let mut space = [MaybeUninit::uninit(); STEP];
    let mut buffer = ReadBuf::uninit(&mut space);
    ready!(Pin::new(source).poll_read(cx, &mut buffer)).or(Err(End::SourceFailed))?;
    Poll::Ready(match buffer.filled() {
        [] => Err(End::Closed),
        bytes => match sink.try_write(bytes) {
            Ok(count) => Ok(bytes[count..].to_vec()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(bytes.to_vec()),
            Err(_) => Err(End::SinkFailed),
        },
    })
}
