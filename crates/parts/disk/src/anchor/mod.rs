//! What is kept outside a volume: its key, and which of its commits is the newest.

mod folder;

use std::fmt;

pub use folder::FolderAnchor;
use notation::Format;
use secret::Key;

use crate::log::take;
use crate::{Error, Result, VolumeId};

/// One volume's place in storage that its host cannot put back.
pub trait Anchor: fmt::Debug + Send + Sync {
    fn key(&self) -> &Key;

    /// Gives nothing before the first swap.
    fn read(&mut self) -> Result<Option<Mark>>;

    /// Replaces `old` with `new`, or fails with [`Error::Fenced`] if something else is there.
    /// Finding `new` there is a success, so a swap can be repeated.
    fn swap(&mut self, old: Option<&Mark>, new: &Mark) -> Result<()>;

    /// Whether an older copy may be accepted. Where the host gives the orders, it takes the owner's word.
    fn may_accept(&self) -> bool {
        true
    }

    /// Waits until the last swap would outlast a power cut.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A volume's writer and its newest commit. It holds no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub(crate) volume: VolumeId,
    /// Rises each time that the volume is opened for writing.
    pub(crate) epoch: u64,
    /// Random for each epoch, whose number comes again if the anchor is put back.
    pub(crate) writer: [u8; 16],
    pub(crate) sequence: u64,
    /// The commit's tag.
    pub(crate) root: [u8; 16],
}

const MARK: Format = Format::new("volume's anchor", 1);

impl Mark {
    const LENGTH: usize = 65;

    pub fn volume(&self) -> VolumeId {
        self.volume
    }

    /// The epoch and the commit's number. Each swap raises the pair.
    pub fn version(&self) -> (u64, u64) {
        (self.epoch, self.sequence)
    }

    pub fn encode(&self) -> Vec<u8> {
        let (epoch, sequence) = (self.epoch.to_le_bytes(), self.sequence.to_le_bytes());
        [&[MARK.version()][..], &self.volume.0, &epoch, &self.writer, &sequence, &self.root]
            .concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let fields = |mut body: &[u8]| {
            let mark = Self {
                volume: VolumeId(take(&mut body)?),
                epoch: u64::from_le_bytes(take(&mut body)?),
                writer: take(&mut body)?,
                sequence: u64::from_le_bytes(take(&mut body)?),
                root: take(&mut body)?,
            };
            body.is_empty().then_some(mark)
        };
        fields(MARK.body(bytes)?).ok_or_else(|| Error::Anchor("its record is damaged".into()))
    }
}
