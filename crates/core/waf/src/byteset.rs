//! A set of byte values.

use std::ops::{BitOr, Not};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ByteSet([u64; 4]);

impl ByteSet {
    pub(crate) const ALL: Self = Self([u64::MAX; 4]);
    pub(crate) const DIGIT: Self = Self::range(b'0', b'9');
    pub(crate) const LOWER: Self = Self::range(b'a', b'z');
    pub(crate) const UPPER: Self = Self::range(b'A', b'Z');
    pub(crate) const LETTER: Self = Self::LOWER.with(Self::UPPER);
    pub(crate) const WORD: Self = Self::LETTER.with(Self::DIGIT).with(Self::of(b"_"));
    /// C's `isspace`, which unlike Rust's has the vertical tab.
    pub(crate) const SPACE: Self = Self::of(b" \t\n\x0b\x0c\r");
    pub(crate) const HIGH: Self = Self::range(0x80, 0xff);

    pub(crate) const fn of(bytes: &[u8]) -> Self {
        let mut set = Self([0; 4]);
        let mut at = 0;
        while at < bytes.len() {
            set.0[(bytes[at] >> 6) as usize] |= 1 << (bytes[at] & 63);
            at += 1;
        }
        set
    }

    pub(crate) const fn range(mut first: u8, last: u8) -> Self {
        let mut set = Self::of(&[last]);
        while first < last {
            set = set.with(Self::of(&[first]));
            first += 1;
        }
        set
    }

    pub(crate) const fn with(self, other: Self) -> Self {
        let (a, b) = (self.0, other.0);
        Self([a[0] | b[0], a[1] | b[1], a[2] | b[2], a[3] | b[3]])
    }

    #[inline]
    pub(crate) fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte >> 6)] >> (byte & 63) & 1 == 1
    }

    #[inline]
    pub(crate) fn meets(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] & b[0]) | (a[1] & b[1]) | (a[2] & b[2]) | (a[3] & b[3]) != 0
    }

    pub(crate) fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Adds the other case of each ASCII letter.
    pub(crate) fn in_both_cases(mut self) -> Self {
        let letters = (self.0[1] | self.0[1] >> 32) & Self::UPPER.0[1];
        self.0[1] |= letters | letters << 32;
        self
    }

    pub(crate) fn bytes(mut self) -> impl Iterator<Item = u8> {
        std::iter::from_fn(move || {
            let (word, base) = self.0.iter_mut().zip([0, 64, 128, 192]).find(|(w, _)| **w != 0)?;
            let bit = word.trailing_zeros();
            *word &= *word - 1;
            u8::try_from(base + bit).ok()
        })
    }
}

impl BitOr for ByteSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.with(other)
    }
}

impl Not for ByteSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}
