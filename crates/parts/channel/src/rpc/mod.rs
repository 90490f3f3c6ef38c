//! Typed calls with many in flight. One side of a link calls and the other answers.

pub(crate) mod buffer;
pub(crate) mod client;
pub(crate) mod server;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use notation::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::Route;

/// A request, which names its method and its reply.
pub trait Call: Serialize + DeserializeOwned {
    /// Unique on its link, and at most 255 bytes.
    const METHOD: &'static str;
    /// Of the request and the reply together. A new field with a default needs no new version.
    const VERSION: u8 = 1;
    /// Running it twice does no harm, so a reconnecting client sends it again if its link is lost.
    const REPEATABLE: bool = false;
    /// What suits it on a [`Line`](crate::Line), unless the user chooses.
    const ROUTE: Route = Route::Socket;

    type Reply: Serialize + DeserializeOwned;
}

/// What a link can run over.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

const fn format<C: Call>() -> Format {
    Format::new("message", C::VERSION)
}
