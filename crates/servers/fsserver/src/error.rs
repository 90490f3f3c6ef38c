//! Why an operation failed. No error holds a name or data from the volume.

use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// As any POSIX file system would refuse it.
    #[error(transparent)]
    Refused(#[from] Errno),
    /// The disk gave bytes that this code never wrote, as only `crypt` and `plain` can.
    #[error("the volume is damaged: {0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Format(#[from] notation::FormatError),
    #[error(transparent)]
    Disk(#[from] disk::Error),
    /// What the fsserver said of a failure of its own, or why it said nothing.
    #[error("{1}")]
    Remote(Errno, String),
}

impl Error {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Refused(errno) | Self::Remote(errno, _) => *errno,
            Self::Damaged(_) | Self::Format(_) => Errno::IO,
            Self::Disk(error) => Errno::from_raw_os_error(error.errno()),
        }
    }
}
