//! From a program to an address that it declared.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use notation::log;
use startup::{Destination, Wrapping};
use tee::Policy;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::{MOST_CONNECTIONS, PATIENCE, Relay, accept_each, join, reset, tune};

struct Exit {
    relay: Arc<Relay>,
    destination: Destination,
    wrapper: Wrapper,
    outside: Handle,
    /// Only the first of a run of failures is logged.
    is_failing: std::sync::atomic::AtomicBool,
}

enum Wrapper {
    Tls(outbound::Dialler),
    Attested(Policy),
}

impl Relay {
    /// Must be called in the programs' runtime. Returns the port on which it listens at `address`.
    pub(crate) fn outward(
        self: Arc<Self>,
        destination: Destination,
        address: Ipv4Addr,
        outside: Handle,
    ) -> io::Result<u16> {
        let wrapper = match &destination.wrapping {
            Wrapping::Passed => {
                return Err(io::Error::other("what is passed through has no relay"));
            }
            Wrapping::Attested(policy) => Wrapper::Attested(policy.clone()),
            Wrapping::Tls(login) => {
                let identity = login.chain.as_ref().map(|chain| self.keyserver.identity(chain));
                let dialler = outbound::Dialler::new(
                    login.name.clone().try_into().map_err(io::Error::other)?,
                    &login.ca,
                    identity,
                    &self.clock,
                );
                Wrapper::Tls(dialler.map_err(io::Error::other)?)
            }
        };
        let listener = std::net::TcpListener::bind((address, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let exit =
            Arc::new(Exit { relay: self, destination, wrapper, outside, is_failing: false.into() });
        let serve = move |program, _| exit.clone().serve(program);
        tokio::spawn(accept_each(TcpListener::from_std(listener)?, MOST_CONNECTIONS, serve));
        Ok(port)
    }
}

impl Exit {
    async fn serve(self: Arc<Self>, program: TcpStream) {
        let opened = timeout(PATIENCE, self.open()).await.unwrap_or_else(|late| Err(late.into()));
        let was_failing =
            self.is_failing.swap(opened.is_err(), std::sync::atomic::Ordering::Relaxed);
        match opened {
            Ok(stream) => join(program, stream).await,
            Err(error) => {
                // The host sees this address on the wire anyway.
                let Destination { host, port, .. } = &self.destination;
                (!was_failing).then(|| log(format_args!("cannot reach {host}:{port}: {error}")));
                reset(program);
            }
        }
    }

    async fn open(&self) -> io::Result<Box<dyn Duplex>> {
        let destination = self.destination.clone();
        let dialling = self.outside.spawn(async move {
            let addresses = tokio::task::spawn_blocking(move || look_up(&destination)).await??;
            timeout(PATIENCE, TcpStream::connect(&addresses[..])).await??.into_std()
        });
        let (stream, Relay { credential, clock, .. }) =
            (TcpStream::from_std(dialling.await??)?, &*self.relay);
        tune(&stream);
        Ok(match &self.wrapper {
            Wrapper::Tls(dialler) => {
                clock.spend().map_err(io::Error::other)?;
                Box::new(dialler.connect(stream).await.map_err(io::Error::other)?)
            }
            Wrapper::Attested(policy) => Box::new(
                channel::dial_link(stream, credential, policy, clock)
                    .await
                    .map_err(io::Error::other)?,
            ),
        })
    }
}

trait Duplex: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send> Duplex for T {}

/// IPv4 first. Must run in the host's network.
pub(crate) fn look_up(Destination { host, port, .. }: &Destination) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> =
        std::net::ToSocketAddrs::to_socket_addrs(&(host.as_str(), *port))?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
