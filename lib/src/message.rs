//! What is to be signed. The keyserver gets the message itself, so that it can tell a TLS handshake
//! from anything else. Only one that is too long for a call goes as its digest.

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384, SHA512};
use protocol::keys::Input;

use crate::boundary::{Error, Result};

#[derive(Clone)]
pub(crate) enum Message {
    Whole(Vec<u8>),
    Hashed(Box<Context>),
}

/// Leaves room in a call of 1 MiB for the other fields.
const LONGEST_WHOLE: usize = 1_000_000;

impl Message {
    pub(crate) fn input_of(bytes: &[u8], scheme: u16) -> Result<Input> {
        let mut message = Self::default();
        message.extend(bytes, || Ok(scheme))?;
        Ok(message.into())
    }

    /// `scheme` is asked for only once the message has grown too long.
    pub(crate) fn extend(&mut self, bytes: &[u8], scheme: impl FnOnce() -> Result<u16>) -> Result {
        match self {
            Self::Whole(whole) if bytes.len() <= LONGEST_WHOLE - whole.len() => {
                whole.extend_from_slice(bytes);
            }
            Self::Whole(whole) => {
                let mut context = Context::new(digest_of(scheme()?).ok_or_else(too_long)?);
                context.update(whole);
                context.update(bytes);
                *self = Self::Hashed(context.into());
            }
            Self::Hashed(context) => context.update(bytes),
        }
        Ok(())
    }

    pub(crate) fn whole(&self) -> Result<&[u8]> {
        match self {
            Self::Whole(whole) => Ok(whole),
            Self::Hashed(_) => Err(too_long()),
        }
    }
}

fn digest_of(scheme: u16) -> Option<&'static Algorithm> {
    match scheme.to_be_bytes() {
        [4, _] | [8, 4] => Some(&SHA256),
        [5, _] | [8, 5] => Some(&SHA384),
        [6, _] | [8, 6] => Some(&SHA512),
        _ => None,
    }
}

fn too_long() -> Error {
    Error::invalid(format_args!("this takes a message of at most {LONGEST_WHOLE} bytes"))
}

impl Default for Message {
    fn default() -> Self {
        Self::Whole(Vec::new())
    }
}

impl From<Message> for Input {
    fn from(message: Message) -> Self {
        match message {
            Message::Whole(whole) => Self::Message(whole.into()),
            Message::Hashed(context) => Self::Digest(context.finish().as_ref().to_vec().into()),
        }
    }
}
