//! What can go wrong with a volume. No message holds any of its data.

use std::io::{self, ErrorKind};

use notation::FormatError;
use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the host's I/O failed: {0}")]
    Host(io::Error),
    #[error("the host's disk is full")]
    Full,
    #[error("the volume was changed or damaged on the host")]
    Damaged,
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(
        "this copy of the volume is older than the last one written, or its newest part is \
         damaged (a rollback); to use it anyway, run `phoenix volume accept`"
    )]
    Older,
    #[error(
        "this copy of the volume is not the one that its anchor knows: another copy was written \
         since, or the anchor was lost or put back; to use it anyway, run `phoenix volume accept`"
    )]
    Diverged,
    #[error("the anchor belongs to another volume")]
    OtherVolume,
    #[error("another copy of the volume was opened for writing, so this one may no longer write")]
    Fenced,
    #[error("the volume's anchor failed: {0}")]
    Anchor(String),
    #[error("the host failed to sync, so nothing more can be written; open the volume again")]
    Unsynced,
    #[error("the volume is in use by another process")]
    InUse,
    #[error("there is a volume already")]
    Exists,
    #[error("there is no volume")]
    Missing,
    #[error("the volume is read-only")]
    ReadOnly,
    #[error("it is a read-only image, which opens by its root hash")]
    Image,
    #[error("the request is not for whole blocks within the volume")]
    Range,
    #[error("a volume has at most 8TiB")]
    TooLarge,
}

impl Error {
    /// What a system call on the volume should fail with.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Full => Errno::NOSPC,
            Self::ReadOnly => Errno::ROFS,
            Self::Range | Self::TooLarge => Errno::INVAL,
            _ => Errno::IO,
        };
        errno.raw_os_error()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::Full
            }
            ErrorKind::UnexpectedEof => Self::Damaged,
            _ => Self::Host(error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
