//! The way of a request: a place in the pool, a connection, the exchange, and perhaps a retry.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use clock::Clock;
use http::{Request, Response};
use http_body::Body;

use crate::connect::Endpoint;
use crate::exchange::{Connection, Failed};
use crate::pool::{Pool, Pools};
use crate::upload::Upload;
use crate::{BoxError, Error, Origin, ResponseBody, Settings, SetupError, Timeouts, head, tls};

/// A site's way to its origin. Clones share their connections. One that is not in use holds no
/// connection, buffer or task.
#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    pools: Pools,
}

impl Upstream {
    /// Does no I/O and needs no runtime.
    pub fn new(origin: &Origin, settings: &Settings, clock: &Clock) -> Result<Self, SetupError> {
        let trust = tls::Trust::new(&settings.ca, clock)?;
        let endpoint = Endpoint::new(origin, &trust)?;
        Ok(Self(Arc::new(Shared { endpoint, pools: Pools::new(settings) })))
    }

    /// Sends a visitor's request, of any HTTP version, and returns once the response's head is in.
    ///
    /// This sets the target, `Host` and the body's framing, and joins `Cookie` fields. The caller
    /// drops the other hop-by-hop fields, both ways, and adds the forwarding fields.
    ///
    /// The future and the response's body are `Send`. Dropping either ends the request. They do
    /// the connection's I/O themselves, so the rest of an upload moves only while one is polled.
    pub async fn send<B>(
        &self,
        request: Request<B>,
        timeouts: Timeouts,
    ) -> Result<Response<ResponseBody>, Error>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let Shared { endpoint, pools } = &*self.0;
        let mut request = request.map(Upload::new);
        head::prepare(&mut request, endpoint)?;
        let place = Pool::enter(pools.local(), timeouts.connect).await?;

        if let Some(mut connection) = place.take_idle() {
            // The origin may be closing this connection right now (RFC 9112, section 9.3.1).
            let spare = head::copy_if_safe(&request);
            match connection.exchange(request, timeouts).await {
                Ok(response) => return Ok(connection.stream(response, place, timeouts)),
                Err(Failed { unsent: Some(unsent), .. }) => request = *unsent,
                Err(Failed { error: Error::Closed, .. }) => request = spare.ok_or(Error::Closed)?,
                Err(Failed { error, .. }) => return Err(error),
            }
        }

        // Boxed, because a TLS handshake would make every request's future several times larger.
        let mut connection = Box::pin(Connection::open(endpoint, timeouts.connect)).await?;
        let response = connection.exchange(request, timeouts).await.map_err(|f| f.error)?;
        Ok(connection.stream(response, place, timeouts))
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").finish_non_exhaustive()
    }
}
