//! `libphoenix.so`: a C API, and an OpenSSL 3 provider.
//!
//! Each file in `api` is a section of `include/phoenix.h`, which a test generates from their `pub`
//! items. Every function that C calls runs inside `boundary::guard`. The provider starts at
//! `provider::OSSL_provider_init`.

#![allow(unsafe_code, reason = "C passes raw pointers")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules for pointers once")]

pub mod api;
mod boundary;
mod link;
mod message;
mod provider;
