//! Bytes in transit, which may be keys.

use std::io;
use std::ops::{Deref, DerefMut};

use notation::Format;
use serde::Serialize;

/// A vector that wipes whatever it lets go of, also when it grows.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

/// An idle link keeps no more memory than this in a buffer.
pub(super) const IDLE_CAPACITY: usize = 32 << 10;

impl Buffer {
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    /// Appends what [`Format::encode`] would return.
    pub(super) fn encode(&mut self, format: Format, value: &impl Serialize) -> io::Result<()> {
        self.extend(&[format.version()]);
        ciborium::into_writer(value, self).map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    pub(crate) fn zeroed(length: usize) -> Self {
        Self(vec![0; length])
    }

    pub(super) fn truncate(&mut self, length: usize) {
        wipe(&mut self.0[length..]);
        self.0.truncate(length);
        if length == 0 && self.0.capacity() > IDLE_CAPACITY {
            self.0 = Vec::new();
        }
    }

    fn reserve(&mut self, more: usize) {
        let needed = self.0.len() + more;
        if needed > self.0.capacity() {
            let mut larger = Vec::with_capacity(needed.max(2 * self.0.capacity()).max(256));
            larger.extend_from_slice(&self.0);
            *self = Self(larger);
        }
    }
}

pub(crate) fn wipe(bytes: &mut [u8]) {
    bytes.fill(0);
    zeroize::optimization_barrier(bytes);
}

impl Drop for Buffer {
    fn drop(&mut self) {
        wipe(&mut self.0);
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
