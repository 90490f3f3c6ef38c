//! What init says to its parent and its members, and they to it.
//!
//! The enums are letters, which can carry descriptors. The rest are a member's calls to init.

use std::time::Duration;

use channel::Call;
use manifest::{Manifest, Role, Sandbox};
use notation::Size;
use platform::Choice;
use secret::{Digest, Key};
use serde::{Deserialize, Serialize};
use tee::{Evidence, ReportData};

use crate::setup::Packed;

/// Of the calls to init, whose largest reply is evidence with its collateral.
pub(crate) const CALL_LIMIT: Size = Size::kib(256);
/// The report data of a probe. It names no role, so no channel takes it.
pub(crate) const NO_ROLE: ReportData = ReportData([0; 64]);

#[derive(Serialize, Deserialize)]
pub(crate) enum FromParent {
    /// Before `Start`, and again on each reload.
    Setup(Role, Packed),
    Start(Manifest, Box<Choice>),
    /// Starts one more process of a role under this name, or gives it a new setup.
    Extra(Role, String, Packed),
    Dismiss(Role, String, Duration),
    /// In place of `Start`: init gives its evidence and ends.
    Probe(Manifest, Box<Choice>),
    Stop(Duration),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToParent {
    Ready,
    ExtraReady(Role, String),
    Evidence(Box<Evidence>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToMember {
    /// The first letter. It carries the socket for calls to init, and a `Setup` follows it.
    Start(Sandbox, Manifest),
    Setup(Packed),
    /// Carries the socket that the `Connect` with this number asked for.
    Connected(u64),
    NotConnected(u64, String),
    /// Carries a socket whose other end went to this role.
    Caller(Role),
    /// In place of `Start`: this process only looks up one name.
    LookUp(String),
    Stop(Duration),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromMember {
    Ready,
    /// With the name of an extra, if that is the callee.
    Connect(u64, Role, Option<String>),
    Failed(String),
}

/// Names no role: init knows who is asking.
#[derive(Serialize, Deserialize)]
pub(crate) struct Attest(pub(crate) Digest);

impl Call for Attest {
    const METHOD: &str = "attest";
    type Reply = Evidence;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GetSealingKey {
    pub(crate) by_signer: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SealingKey(#[serde(with = "secret::exposed")] pub(crate) Key);

impl Call for GetSealingKey {
    const METHOD: &str = "sealing_key";
    type Reply = Option<SealingKey>;
}
