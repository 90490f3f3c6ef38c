//! Signing on a PKCS#11 device, after STYX (section 4.2).
//!
//! The keyserver has a [`Device`], which wraps each key for the identity that its owner pinned.
//! Another process has the [`Driver`], which loads the vendor's module. Each call between them
//! carries the wrapped key, so the driver can put it back whenever the device has forgotten it.

mod calls;
mod device;
mod driver;
mod sandbox;
#[cfg(test)]
mod tests;
mod token;
mod wrap;

pub use device::{Device, DeviceError, DeviceKey, PinnedDevice};
pub use driver::Driver;
pub use sandbox::confine;
pub use token::{Settings, Token, TokenError};
