//! A body that is compressed as it streams.

use std::io::{self, Write};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use site::rules::Encoding;
use store::BoxError;

use crate::connection::Content;
use crate::floods::Held;

/// How much is compressed before the worker's other connections get a turn.
const TURN: usize = 64 * 1024;
const GZIP_LEVEL: u32 = 5;
const BROTLI_QUALITY: u32 = 4;
const ZSTD_LEVEL: i32 = 3;
/// 256 KiB. It bounds memory on both sides.
const WINDOW_BITS: u32 = 18;

pub(super) struct Compressed {
    source: Content,
    /// Taken from the source, and not yet compressed.
    input: Bytes,
    stage: Stage,
    unflushed: bool,
}

enum Stage {
    Running { encoder: Encoder, _place: Held },
    Ended(Option<HeaderMap>),
}

pub(super) enum Encoder {
    Gzip(Box<flate2::write::GzEncoder<Vec<u8>>>),
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl Compressed {
    pub(super) fn new(source: Content, encoder: Encoder, place: Held) -> Self {
        let stage = Stage::Running { encoder, _place: place };
        Self { source, input: Bytes::new(), stage, unflushed: false }
    }

    fn finish(&mut self, trailers: Option<HeaderMap>) -> io::Result<Vec<u8>> {
        match mem::replace(&mut self.stage, Stage::Ended(trailers)) {
            Stage::Running { encoder, .. } => encoder.finish(),
            Stage::Ended(_) => Ok(Vec::new()),
        }
    }
}

impl Body for Compressed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut budget = TURN;
        loop {
            let encoder = match &mut this.stage {
                Stage::Running { encoder, .. } => encoder,
                Stage::Ended(trailers) => {
                    return Poll::Ready(trailers.take().map(Frame::trailers).map(Ok));
                }
            };
            let output = if budget == 0 {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            } else if !this.input.is_empty() {
                let piece = this.input.split_to(this.input.len().min(budget));
                (budget, this.unflushed) = (budget - piece.len(), true);
                encoder.writer().write_all(&piece)?;
                encoder.take()
            } else {
                match Pin::new(&mut this.source).poll_frame(cx)? {
                    Poll::Ready(Some(frame)) => match frame.into_data() {
                        Ok(data) => {
                            this.input = data;
                            continue;
                        }
                        Err(frame) => this.finish(frame.into_trailers().ok())?,
                    },
                    Poll::Ready(None) => this.finish(None)?,
                    // The origin pauses, so the visitor gets all that has come so far.
                    Poll::Pending if mem::take(&mut this.unflushed) => {
                        encoder.writer().flush()?;
                        encoder.take()
                    }
                    Poll::Pending => return Poll::Pending,
                }
            };
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(output.into()))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.stage, Stage::Ended(None))
    }
}

impl Encoder {
    pub(super) fn new(encoding: Encoding) -> io::Result<Self> {
        Ok(match encoding {
            Encoding::Gzip => {
                let level = flate2::Compression::new(GZIP_LEVEL);
                Self::Gzip(flate2::write::GzEncoder::new(Vec::new(), level).into())
            }
            Encoding::Br => {
                let buffer = 16 * 1024;
                Self::Brotli(
                    brotli::CompressorWriter::new(Vec::new(), buffer, BROTLI_QUALITY, WINDOW_BITS)
                        .into(),
                )
            }
            Encoding::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
                encoder.window_log(WINDOW_BITS)?;
                Self::Zstd(encoder)
            }
        })
    }

    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Gzip(encoder) => encoder,
            Self::Brotli(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }

    fn take(&mut self) -> Vec<u8> {
        mem::take(match self {
            Self::Gzip(encoder) => encoder.get_mut(),
            Self::Brotli(encoder) => encoder.get_mut(),
            Self::Zstd(encoder) => encoder.get_mut(),
        })
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(encoder) => encoder.finish(),
            Self::Brotli(encoder) => Ok(encoder.into_inner()),
            Self::Zstd(encoder) => encoder.finish(),
        }
    }
}
