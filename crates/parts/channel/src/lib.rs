//! How Phoenix's processes talk to each other.
//!
//! Remote calls run over any stream: start at [`Call`], [`Client`] and [`serve`]. Inside a conclave
//! that stream is a [`LocalStream`] from init. Between hosts it is the attested channel: start at
//! [`dial`] and [`accept`]. A program with no runtime makes blocking calls on a [`Line`], by socket
//! or by shared-memory ring.

mod attested;
mod line;
mod local;
mod memory;
mod post;
mod rpc;
pub mod unix;

pub use attested::credential::{Attester, Credential, PlatformAttester};
pub use attested::handshake::{
    HandshakeError, accept, accept_edge, dial, dial_keyserver, dial_pinned,
};
pub use attested::link::{accept_link, dial_link};
pub use attested::peer::{Admitted, AttestedPeer, OwnerPeer, Peer};
pub use attested::session::{Nonce, Proof, Session};
pub use attested::tls::AttestedStream;
pub use line::{Line, Message, Route, Routing, RoutingError};
pub use local::LocalStream;
pub use memory::SharedMemory;
pub use post::{Post, Sender};
pub use rpc::client::{CallError, Client};
pub use rpc::server::{Request, Response, serve};
pub use rpc::wire::LinkError;
pub use rpc::{Call, Stream};
