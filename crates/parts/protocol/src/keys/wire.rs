//! Messages between a keyserver and a local caller, one call at a time.
//!
//! They travel on a [`channel::Line`]. A call is its method behind one byte of length, then the
//! method's version and CBOR. So is a reply, less the method.

use std::fmt;

use channel::Call;
use notation::{Format, FormatError, Size};
use serde::Serialize;

use super::Refusal;

/// The largest call or reply. It holds the list of a full store.
pub const MESSAGE_LIMIT: Size = Size::mib(32);

/// A call as the keyserver gets it.
pub struct Request<'a> {
    method: &'a str,
    body: &'a [u8],
}

const fn format<C: Call>() -> Format {
    Format::new("message", C::VERSION)
}

pub(super) fn encode_call<C: Call>(call: &C, bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.push(C::METHOD.len().try_into().expect("a method has at most 255 bytes"));
    bytes.extend_from_slice(C::METHOD.as_bytes());
    format::<C>().encode_into(call, bytes);
}

pub(super) fn decode_reply<C: Call>(
    bytes: &[u8],
) -> Result<Result<C::Reply, Refusal>, FormatError> {
    format::<C>().decode(bytes)
}

impl<'a> Request<'a> {
    /// What is not a call has a method that nobody knows.
    pub fn new(message: &'a [u8]) -> Self {
        let parts = message.split_first().and_then(|(&n, rest)| rest.split_at_checked(n.into()));
        let (method, body) = parts.unwrap_or_default();
        Self { method: str::from_utf8(method).unwrap_or_default(), body }
    }

    pub fn method(&self) -> &'a str {
        self.method
    }

    /// Appends the reply to `reply`.
    pub fn answer<C: Call>(
        &self,
        reply: &mut Vec<u8>,
        run: impl FnOnce(C) -> Result<C::Reply, Refusal>,
    ) {
        let call = format::<C>().decode(self.body);
        self.reply(reply, call.map_err(|error| Refusal::Invalid(error.to_string())).and_then(run));
    }

    pub fn refuse(&self, reply: &mut Vec<u8>, refusal: Refusal) {
        self.reply::<()>(reply, Err(refusal));
    }

    /// In the caller's version, so that it can read a refusal of that very version.
    fn reply<T: Serialize>(&self, reply: &mut Vec<u8>, outcome: Result<T, Refusal>) {
        Format::new("message", self.body.first().copied().unwrap_or(1))
            .encode_into(&outcome, reply);
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("method", &self.method).finish_non_exhaustive()
    }
}
