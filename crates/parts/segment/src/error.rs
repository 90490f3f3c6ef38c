//! Why a segment could not be used. No error holds any of its bytes.

use std::io;
use std::path::PathBuf;

use notation::Size;
use serde::{Deserialize, Serialize};

use crate::Form;
use crate::protocol::{LARGEST, LONGEST_NAME, MOST_HANDLES};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach a memserver at {}: {cause}", path.display())]
    Unreachable { path: PathBuf, cause: io::Error },
    /// An unlock that fails in this way may or may not have published its changes.
    #[error("the link to the memserver was lost; open the segment again")]
    Lost,
    #[error("another process kept the lock for too long")]
    TimedOut,
    #[error("the segment or its lock was tampered with in the host's memory")]
    Tampered,
    #[error("{length} bytes at offset {offset} do not fit in a segment of {size} bytes")]
    OutOfRange { offset: usize, length: usize, size: usize },
    #[error("this process does not hold the lock")]
    NotHeld,
    #[error("this handle holds the lock already")]
    AlreadyHeld,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot use the segment's memory: {0}")]
    Io(#[from] io::Error),
}

/// Why the memserver did not open a segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("user {0} may not use this memserver; start it with --user {0}")]
    Stranger(u32),
    #[error("the memserver has {MOST_HANDLES} handles open already")]
    Crowded,
    #[error("a segment's name takes 1 to {LONGEST_NAME} bytes")]
    Name,
    #[error("a segment has at most {LARGEST}")]
    TooLarge,
    #[error("the memserver's segments would exceed {}; raise its --memory", Size(*.0))]
    Full(u64),
    #[error("a segment of this name is open with {size} bytes, as {form}")]
    Differs { size: usize, form: Form },
    #[error("the segment that this process inherited no longer exists")]
    Gone,
    #[error("the memserver failed: {0}")]
    Failed(String),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;
