//! Takes fields from the front of bytes that came from outside.

use crate::Refusal;

#[derive(Debug)]
pub struct Reader<'a> {
    name: &'static str,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// `name` completes "the ... is cut short".
    pub fn new(name: &'static str, bytes: &'a [u8]) -> Self {
        Self { name, rest: bytes }
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Refusal> {
        let cut = || Refusal::Malformed(format!("the {} is cut short", self.name));
        let (taken, rest) = self.rest.split_at_checked(length).ok_or_else(cut)?;
        self.rest = rest;
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Refusal> {
        self.take(N).map(|bytes| field(bytes, 0))
    }

    pub fn u16_le(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32_le(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u16_be(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32_be(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_be_bytes)
    }

    /// Bytes behind their length, as a TPM writes them.
    pub fn tpm2b(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.u16_be()?;
        self.take(length.into())
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

/// A field at a fixed place in a structure whose length has been checked.
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
