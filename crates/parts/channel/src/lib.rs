//! How Phoenix's processes talk to each other.
//!
//! Remote calls run over any stream: start at [`Call`], [`Client`] and [`serve`]. Inside a conclave
//! that stream is a [`LocalStream`] from init. Between hosts it is the attested channel: start at
//! [`dial`] and [`accept`].

mod attested;
mod local;
mod rpc;

pub use attested::credential::{Attester, Credential, PlatformAttester};
pub use attested::handshake::{HandshakeError, accept, dial, dial_keyserver, dial_pinned};
pub use attested::peer::{Admitted, AttestedPeer, OwnerPeer, Peer};
pub use attested::session::{Nonce, Proof, Session};
pub use attested::tls::AttestedStream;
pub use local::LocalStream;
pub use rpc::client::{CallError, Client};
pub use rpc::server::{Request, Response, serve};
pub use rpc::wire::LinkError;
pub use rpc::{Call, Stream};
