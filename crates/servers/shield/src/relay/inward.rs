//! From a client to a program.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use rustls::{RootCertStore, ServerConfig};
use secret::Certificate;
use site::Chain;
use socket2::SockRef;
use startup::{Exposure, Guard};
use tee::Policy;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{MOST_CONNECTIONS, PATIENCE, Relay, accept_each, join};

#[derive(Clone)]
enum Door {
    Tls(TlsAcceptor),
    Attested(Arc<Policy>),
}

/// For a client whose address does not fit the family that the program listens in: reserved
/// (RFC 1112, RFC 6666), so that it seems neither local nor anyone else.
const SOMEONE_V4: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
const SOMEONE_V6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1);

impl Relay {
    /// Must be called in the programs' runtime.
    pub(crate) fn inward(
        self: &Arc<Self>,
        exposure: &Exposure,
        listeners: Vec<std::net::TcpListener>,
    ) -> io::Result<()> {
        let door = match &exposure.guard {
            Guard::Passed => return Ok(()),
            Guard::Tls { chain, client_ca } => Door::Tls(self.acceptor(chain, client_ca)?),
            Guard::Attested(policy) => Door::Attested(policy.clone().into()),
        };
        for listener in listeners {
            let (relay, door, port) = (self.clone(), door.clone(), exposure.port);
            let admit = move |stream, peer: SocketAddr| {
                relay.clone().admit(door.clone(), stream, peer.ip(), port)
            };
            tokio::spawn(accept_each(TcpListener::from_std(listener)?, MOST_CONNECTIONS, admit));
        }
        Ok(())
    }

    fn acceptor(&self, chain: &Chain, client_ca: &[Certificate]) -> io::Result<TlsAcceptor> {
        let (provider, mut roots) =
            (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
        client_ca.iter().try_for_each(|ca| roots.add(ca.der())).map_err(io::Error::other)?;
        let verifier = if client_ca.is_empty() {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            verifier.build().map_err(io::Error::other)?
        };
        let builder = ServerConfig::builder_with_details(provider, Arc::new(self.clock.clone()));
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let key = SingleCertAndKey::from(self.keyserver.certified(chain));
        Ok(Arc::new(builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::new(key)))
            .into())
    }

    /// The program hears of a client only once the handshake has succeeded.
    async fn admit(
        self: Arc<Self>,
        door: Door,
        stream: TcpStream,
        client: IpAddr,
        port: u16,
    ) -> Option<()> {
        match door {
            Door::Tls(acceptor) => {
                self.clock.spend().ok()?;
                let stream = timeout(PATIENCE, acceptor.accept(stream)).await.ok()?.ok()?;
                join(reach(client, port).await?, stream).await;
            }
            Door::Attested(policy) => {
                let stream = channel::accept_link(stream, &self.credential, &policy, &self.clock)
                    .await
                    .ok()?;
                join(reach(client, port).await?, stream).await;
            }
        }
        Some(())
    }
}

/// Connects to the program from the client's own address.
async fn reach(client: IpAddr, port: u16) -> Option<TcpStream> {
    for source in sources(client.to_canonical()) {
        let connecting = async {
            let (socket, own): (_, IpAddr) = match source {
                IpAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST.into()),
                IpAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into()),
            };
            if source.is_ipv6() {
                SockRef::from(&socket).set_freebind_v6(true)?;
            }
            socket.set_nodelay(true)?;
            // The kernel's own choice is the same, and can use ports that are still in TIME_WAIT.
            if source != own {
                socket.bind((source, 0).into())?;
            }
            timeout(PATIENCE, socket.connect((own, port).into())).await?
        };
        if let Ok(stream) = connecting.await {
            return Some(stream);
        }
    }
    None
}

fn sources(client: IpAddr) -> [IpAddr; 2] {
    let other = match (client.is_ipv4(), client.is_loopback()) {
        (true, true) => Ipv6Addr::LOCALHOST.into(),
        (true, false) => SOMEONE_V6.into(),
        (false, true) => Ipv4Addr::LOCALHOST.into(),
        (false, false) => SOMEONE_V4.into(),
    };
    [client, other]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_seems_local_in_the_other_family_only_if_it_is() {
        for client in ["192.0.2.1", "2001:db8::1", "127.0.0.2", "::1"].map(|it| it.parse().unwrap())
        {
            let [own, other] = sources(client);
            assert!(own == client && other.is_ipv4() != client.is_ipv4());
            assert_eq!(other.is_loopback(), client.is_loopback());
        }
    }
}
