//! The client that the edge uses to reach origins.
//!
//! Build one [`Upstream`] for each site from an [`Origin`], share it between workers, and call
//! [`Upstream::send`]. Each worker thread gets its own pool of connections on first use.
//!
//! `upstream.rs` shows the way of a request. `exchange.rs` runs one request on one connection.
//! Nothing here reads the environment, the host's CA store or the host's clock for a date.

mod connect;
mod error;
mod exchange;
mod head;
mod origin;
mod pool;
mod relay;
mod tls;
mod upload;
mod upstream;

#[cfg(test)]
mod tests;

pub use error::{BoxError, Error, SetupError};
pub use exchange::ResponseBody;
pub use origin::{Origin, Scheme, Settings, Timeouts};
pub use upstream::Upstream;
