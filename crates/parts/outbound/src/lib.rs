//! The client that the edge uses to reach origins.
//!
//! Build one [`Upstream`] for each site from its [`Origin`]s, share it between workers, and call
//! [`Upstream::send`]. Each worker thread gets its own pool of connections on first use.
//!
//! `upstream.rs` shows the way of a request. `http1/` and `http2.rs` each run one attempt,
//! and `balance.rs` says which origin gets it.
//! Nothing here reads the environment, the host's CA store or the host's clock for a date.

mod balance;
mod body;
mod connect;
mod error;
mod head;
mod health;
mod http1;
mod http2;
mod origin;
mod per_thread;
mod pool;
mod socket;
mod tls;
mod upload;
mod upstream;

#[cfg(test)]
mod tests;

pub use body::ResponseBody;
pub use error::{BoxError, Error, SetupError};
#[doc(hidden)]
pub use http1::Reader;
pub use origin::{HealthCheck, Origin, Reach, Scheme, Settings, Timeouts};
pub use tls::{Dialler, Handshake, Identity};
pub use upstream::Upstream;
