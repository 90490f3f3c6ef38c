//! All of a transaction's text, in one buffer.

use std::fmt::Display;
use std::io::Write;
use std::ops::Range;

use crate::variable::{Source, Sources};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    /// The limits on bodies and stored values keep a buffer far below 4 GiB.
    fn new(range: Range<usize>) -> Self {
        let narrow = |at| u32::try_from(at).unwrap_or(u32::MAX);
        Self { start: narrow(range.start), end: narrow(range.end) }
    }

    pub(crate) fn len(self) -> usize {
        self.range().len()
    }

    pub(crate) fn part(self, range: Range<usize>) -> Self {
        Self::new(self.start as usize + range.start..self.start as usize + range.end)
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub(crate) key: Span,
    pub(crate) value: Span,
}

#[derive(Clone)]
pub(crate) struct Fields {
    pub(crate) text: Vec<u8>,
    list: Vec<Field>,
    /// Each source's stretch of `list`.
    sources: [Span; Source::COUNT],
    /// What no rule reads is not stored.
    pub(crate) wanted: Sources,
}

impl Fields {
    pub(crate) fn new(wanted: Sources) -> Self {
        let (text, list) = (Vec::with_capacity(1000), Vec::with_capacity(48));
        Self { text, list, sources: [Span::default(); Source::COUNT], wanted }
    }

    #[inline]
    pub(crate) fn get(&self, span: Span) -> &[u8] {
        &self.text[span.range()]
    }

    /// Each field of `source`, with a number that is its own in the transaction.
    #[inline]
    pub(crate) fn of(&self, source: Source) -> impl ExactSizeIterator<Item = (usize, Field)> {
        self.sources[source as usize].range().map(|number| (number, self.list[number]))
    }

    pub(crate) fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Span {
        let start = self.text.len();
        write(&mut self.text);
        self.since(start)
    }

    pub(crate) fn since(&self, start: usize) -> Span {
        Span::new(start..self.text.len())
    }

    pub(crate) fn store(&mut self, bytes: &[u8]) -> Span {
        self.write(|text| text.extend_from_slice(bytes))
    }

    pub(crate) fn store_shown(&mut self, value: impl Display) -> Span {
        self.write(|text| drop(write!(text, "{value}")))
    }

    pub(crate) fn store_again(&mut self, span: Span) {
        self.text.extend_from_within(span.range());
    }

    /// A source's fields must be added with no others between them: a later batch replaces them.
    pub(crate) fn add(&mut self, source: Source, key: Span, value: Span) {
        let stretch = &mut self.sources[source as usize];
        let next = self.list.len();
        let start = if stretch.end as usize == next { stretch.start as usize } else { next };
        *stretch = Span::new(start..next + 1);
        self.list.push(Field { key, value });
    }

    #[inline]
    pub(crate) fn set_with(&mut self, source: Source, write: impl FnOnce(&mut Vec<u8>)) {
        if self.wanted.has(source) {
            let value = self.write(write);
            self.sources[source as usize] = Span::default();
            self.add(source, Span::default(), value);
        }
    }

    #[inline]
    pub(crate) fn set(&mut self, source: Source, value: &[u8]) {
        self.set_with(source, |text| text.extend_from_slice(value));
    }

    #[inline]
    pub(crate) fn set_shown(&mut self, source: Source, value: impl Display) {
        self.set_with(source, |text| drop(write!(text, "{value}")));
    }

    #[inline]
    pub(crate) fn set_flag(&mut self, source: Source, value: bool) {
        self.set(source, if value { b"1" } else { b"0" });
    }

    pub(crate) fn add_pair(&mut self, source: Source, key: &[u8], value: &[u8]) {
        let (key, value) = (self.store(key), self.store(value));
        self.add(source, key, value);
    }
}
