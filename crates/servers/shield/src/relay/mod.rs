//! Adds TLS, or the attested channel, to the connections of programs that have none.

mod inward;
mod key;
mod outward;

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use channel::Credential;
use clock::Clock;
use key::Keyserver;
pub(crate) use outward::look_up;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

pub(crate) struct Relay {
    credential: Credential,
    clock: Clock,
    keyserver: Arc<Keyserver>,
}

/// On each address. Further ones wait in the kernel's queue.
const MOST_CONNECTIONS: usize = 16_384;
/// To connect and to finish a handshake. An open connection may idle for as long as its ends like.
const PATIENCE: Duration = Duration::from_secs(30);
/// One TLS record.
const BUFFER: usize = 16 * 1024;
/// After this long a silent peer is asked whether it is still there.
const KEEPALIVE: Duration = Duration::from_secs(300);

impl Relay {
    pub(crate) fn new(
        credential: Credential,
        clock: Clock,
        signer: UnixStream,
    ) -> io::Result<Self> {
        Ok(Self { credential, clock, keyserver: Keyserver::new(signer)?.into() })
    }
}

/// Runs `serve` in a task for each connection, at most `limit` at once.
pub(crate) async fn accept_each<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    limit: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let room = Arc::new(Semaphore::new(limit));
    while let Ok(permit) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, peer)) => {
                tune(&stream);
                let serving = serve(stream, peer);
                tokio::spawn(async move { drop((serving.await, permit)) });
            }
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

fn tune(stream: &TcpStream) {
    _ = stream.set_nodelay(true);
    _ = SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
}

/// A connection that the host cuts reaches the program as a reset, never as a clean end.
async fn join(mut program: TcpStream, mut outside: impl AsyncRead + AsyncWrite + Unpin) {
    let copied =
        tokio::io::copy_bidirectional_with_sizes(&mut program, &mut outside, 4 * BUFFER, BUFFER);
    if copied.await.is_err() {
        reset(program);
    }
}

fn reset(stream: TcpStream) {
    _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
}
