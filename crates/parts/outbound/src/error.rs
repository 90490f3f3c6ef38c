//! Why a request failed, and whose fault it was. No error holds anything of a request or a
//! response, or an origin's name.

use std::io;

use http::StatusCode;

use crate::balance::MAX_ORIGINS;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Holds the error of the body that the caller gave, so that it can tell its own limits.
    #[error("the visitor's request body failed")]
    VisitorBody(BoxError),
    #[error("the visitor stopped sending the request body")]
    VisitorSlow,
    #[error("the request's path is too long, or leads out of the origin's base path")]
    VisitorPath,
    #[error("too many requests are waiting for the origin")]
    Busy,
    #[error("the origin's name does not resolve")]
    Unresolved,
    #[error("the origin is in a network that the operator does not allow")]
    OutOfReach,
    #[error("could not connect to the origin: {0}")]
    Unreachable(io::ErrorKind),
    #[error("the origin did not accept a connection in time")]
    ConnectTimeout,
    #[error("the origin's certificate {0}")]
    Certificate(&'static str),
    #[error("the TLS handshake with the origin failed")]
    Handshake,
    #[error("the origin does not offer HTTP/2")]
    NoHttp2,
    #[error("the origin closed the connection before its response was complete")]
    Closed,
    #[error("the origin's response is not valid HTTP, or its head is too large")]
    Malformed,
    #[error("the origin did not answer in time")]
    ResponseTimeout,
}

impl Error {
    /// What to tell the visitor.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::VisitorBody(_) | Self::VisitorPath => StatusCode::BAD_REQUEST,
            Self::VisitorSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::ConnectTimeout | Self::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
            Self::Unresolved
            | Self::OutOfReach
            | Self::Unreachable(_)
            | Self::Certificate(_)
            | Self::Handshake
            | Self::NoHttp2
            | Self::Closed
            | Self::Malformed => StatusCode::BAD_GATEWAY,
        }
    }
}

/// How one attempt failed.
pub(crate) struct Failed {
    pub(crate) error: Error,
    /// Whether the origin cannot have acted on the request.
    pub(crate) untouched: bool,
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self { error, untouched: false }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SetupError {
    #[error("a site has from 1 to {MAX_ORIGINS} origins, counting each of their addresses")]
    Count,
    #[error("the health check's host or path is not valid")]
    HealthCheck,
    #[error("the origin's host is neither a DNS name nor an IP address")]
    Host,
    #[error("the Host for the origin is not a host name with an optional port")]
    HostHeader,
    #[error("the origin's path is not a valid path")]
    BasePath,
    #[error("the origin's CA is not a certificate that can be trusted")]
    Ca,
}
