//! What the command that started an fsserver may ask of it. None of this is open to members.

use std::ffi::OsString;

use channel::Call;
use disk::{Io, Protection};
use fsserver::{Findings, Usage};
use secret::Digest;
use serde::{Deserialize, Serialize};

/// The names of the descriptors that it is handed.
pub(crate) const ORDERS: &str = "orders";
pub(crate) const FUSE: &str = "fuse";
pub(crate) const LIMIT: notation::Size = notation::Size::mib(1);

/// The first order, and only once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Open {
    /// The volume's, on the host.
    pub(crate) folder: OsString,
    pub(crate) state: OsString,
    pub(crate) purpose: Purpose,
    pub(crate) io: Io,
    /// Of a read-only volume, in place of the one in the state folder.
    pub(crate) root: Option<Digest>,
    /// With none, the state folder anchors the volume.
    pub(crate) provisioner: Option<super::Provisioner>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Create {
        blocks: u64,
        protection: Protection,
    },
    /// An empty volume that lasts only if it is exported.
    Draft {
        blocks: u64,
    },
    /// For writing, and made if the folder is not there.
    Keep {
        blocks: u64,
        protection: Protection,
    },
    Read,
    Write,
    Accept,
    Ephemeral,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Opened {
    pub(crate) protection: Protection,
    pub(crate) is_read_only: bool,
    pub(crate) usage: Usage,
}

/// Serves the descriptor that a reload brings.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ServeFuse;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AwaitUnmount;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Check;

/// How many blocks a check has read.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checked;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Resize(pub(crate) u64);

/// Writes a draft as a read-only volume, and gives its root.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Export;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Close;

macro_rules! calls {
    ($($call:ident -> $reply:ty,)*) => {$(
        impl Call for $call {
            const METHOD: &str = stringify!($call);
            type Reply = $reply;
        }
    )*};
}

calls! {
    Open -> Opened,
    ServeFuse -> (),
    AwaitUnmount -> (),
    Check -> Findings,
    Checked -> u64,
    Resize -> Usage,
    Export -> Digest,
    Close -> (),
}
