//! The attested channel: TLS 1.3 between throwaway keys, then proofs bound to that one connection.

pub(crate) mod credential;
pub(crate) mod handshake;
pub(crate) mod link;
pub(crate) mod peer;
pub(crate) mod session;
#[cfg(test)]
mod tests;
pub(crate) mod tls;
