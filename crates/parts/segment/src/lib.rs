//! Named locks, and segments of memory that processes share through a memserver.
//!
//! Each handle has a private copy of its segment. Locking learns which pages others have changed,
//! and unlocking publishes those that this handle changed, all or none. Start at [`Segment`].
//!
//! ```no_run
//! use phoenix_segment::{Options, Segment};
//!
//! let mut visits = Segment::open(Options::new("state/memserver.sock", "visits", 4096))?;
//! let (mut held, mut count) = (visits.lock()?, [0; 8]);
//! held.read(0, &mut count)?;
//! held.write(0, &(u64::from_le_bytes(count) + 1).to_le_bytes())?;
//! held.unlock()?;
//! # Ok::<(), phoenix_segment::Error>(())
//! ```

mod error;
mod form;
mod handle;
mod keepers;
mod link;
mod pages;
pub mod protocol;
mod replica;
mod tickets;

pub use channel::Routing;
pub use error::{Error, Refusal};
pub use form::{Form, FormError};
pub use handle::{Held, Options, Segment};

/// The memserver's socket, in its state folder.
pub const SOCKET: &str = "memserver.sock";
/// The unit in which changes move.
pub const PAGE: usize = 4096;
