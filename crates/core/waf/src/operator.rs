//! The operators: what a rule asks of a value.

use std::cmp::Ordering;
use std::net::IpAddr;
use std::panic::catch_unwind;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use ipnet::IpNet;
use libinjectionrs::xss::{Html5Flags, Html5State, TokenType};
use memchr::memmem;

use crate::byteset::ByteSet;
use crate::meter::{Exhausted, Meter};
use crate::need::Need;
use crate::pattern::{Groups, Pattern};
use crate::rule::Template;
use crate::transform::{hex_pair, trim_start};

#[derive(Clone, Debug)]
pub(crate) enum Operator {
    Pattern(Arc<Pattern>),
    /// A pattern with macros in it, which is compiled when it is met.
    ComputedPattern(Template),
    Phrases(Arc<Phrases>),
    Compare(Comparison, Template),
    /// Sorted, and none inside another.
    Networks(Arc<[IpNet]>),
    /// Matches a value with one of these bytes.
    Bytes(ByteSet),
    BadUrlEncoding,
    BadUtf8,
    SqlInjection,
    CrossSiteScripting,
    Always(bool),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Comparison {
    Contains,
    ContainsWord,
    BeginsWith,
    EndsWith,
    Equals,
    Within,
    /// Whether the value's order against the operand is this one, or is not.
    Number(Ordering, bool),
}

#[derive(Debug)]
pub(crate) struct Phrases {
    pub(crate) list: Vec<Vec<u8>>,
    pub(crate) finder: AhoCorasick,
}

/// What `capture` stores.
pub(crate) enum Captured {
    Nothing,
    Groups(Box<Groups>),
    Text(Vec<u8>),
}

impl Operator {
    /// The text that [`Self::matches`] must be given, with its macros filled in.
    #[inline]
    pub(crate) fn operand(&self) -> Option<&Template> {
        match self {
            Self::Compare(_, operand) | Self::ComputedPattern(operand) => Some(operand),
            _ => None,
        }
    }

    pub(crate) fn matches(
        &self,
        value: &[u8],
        operand: &[u8],
        meter: &mut Meter<'_>,
    ) -> Result<bool, Exhausted> {
        let work_a_byte = match self {
            Self::Pattern(_) | Self::Always(_) => 0,
            Self::SqlInjection | Self::CrossSiteScripting => 16,
            Self::Phrases(_) => 3,
            _ => 1,
        };
        meter.spend(8 + work_a_byte * (value.len() + operand.len()))?;
        Ok(match self {
            Self::Pattern(pattern) => pattern.is_match(value, meter)?,
            Self::ComputedPattern(_) => meter.pattern(operand)?.is_match(value, meter)?,
            Self::Phrases(phrases) => phrases.finder.is_match(value),
            Self::Compare(comparison, _) => comparison.holds(value, operand),
            Self::Networks(networks) => {
                let address = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
                address.map(|address: IpAddr| address.to_canonical()).is_some_and(|address| {
                    let after = networks.partition_point(|network| network.network() <= address);
                    networks[..after].last().is_some_and(|network| network.contains(&address))
                })
            }
            Self::Bytes(set) => value.iter().any(|byte| set.has(*byte)),
            Self::BadUrlEncoding => has_bad_url_encoding(value),
            Self::BadUtf8 => str::from_utf8(value).is_err(),
            Self::SqlInjection => sql_fingerprint(value).is_some(),
            Self::CrossSiteScripting => is_cross_site_scripting(value),
            Self::Always(result) => *result,
        })
    }

    /// For a value that matches.
    pub(crate) fn capture(
        &self,
        value: &[u8],
        operand: &[u8],
        meter: &mut Meter<'_>,
    ) -> Result<Captured, Exhausted> {
        let captured = match self {
            Self::ComputedPattern(_) => {
                meter.pattern(operand)?.find(value, meter)?.map(|g| Captured::Groups(g.into()))
            }
            Self::Pattern(pattern) => {
                pattern.find(value, meter)?.map(|g| Captured::Groups(g.into()))
            }
            Self::Phrases(phrases) => phrases
                .finder
                .find(value)
                .map(|hit| Captured::Text(phrases.list[hit.pattern()].clone())),
            Self::SqlInjection => sql_fingerprint(value).map(Captured::Text),
            Self::CrossSiteScripting => Some(Captured::Text(value.to_vec())),
            _ => None,
        };
        Ok(captured.unwrap_or(Captured::Nothing))
    }

    pub(crate) fn need(&self) -> Need {
        match self {
            Self::Pattern(pattern) => pattern.need(),
            Self::Phrases(phrases) => Need::of_words(phrases.list.iter().map(Vec::as_slice), 16),
            Self::Compare(Comparison::Within | Comparison::Number(..), _) => Need::default(),
            Self::Compare(_, operand) => Need::of_words(operand.constant().into_iter(), 64),
            Self::Bytes(set) => Need::of_byte(*set),
            Self::BadUrlEncoding => Need::of_byte(ByteSet::of(b"%")),
            Self::BadUtf8 => Need::of_byte(ByteSet::HIGH),
            // One bare word is a single token, and no attack's fingerprint is that.
            Self::SqlInjection => Need::of_byte(!(ByteSet::LETTER | ByteSet::of(b"_"))),
            // The library looks for tags and for attributes with a value.
            Self::CrossSiteScripting => Need::of_byte(ByteSet::of(b"<=")),
            Self::ComputedPattern(_) | Self::Networks(_) | Self::Always(_) => Need::default(),
        }
    }
}

impl Comparison {
    fn holds(self, value: &[u8], operand: &[u8]) -> bool {
        match self {
            Self::Contains => memmem::find(value, operand).is_some(),
            Self::ContainsWord => {
                let is_word = |byte: Option<&u8>| byte.is_some_and(|byte| ByteSet::WORD.has(*byte));
                operand.is_empty()
                    || memmem::find_iter(value, operand).any(|at| {
                        !is_word(value[..at].last()) && !is_word(value.get(at + operand.len()))
                    })
            }
            Self::BeginsWith => value.starts_with(operand),
            Self::EndsWith => value.ends_with(operand),
            Self::Equals => value == operand,
            Self::Within => memmem::find(operand, value).is_some(),
            Self::Number(order, wanted) => {
                (integer(value).cmp(&integer(operand)) == order) == wanted
            }
        }
    }
}

/// The number that `text` starts with, or 0, as C's `atoll` reads it.
pub(crate) fn integer(text: &[u8]) -> i64 {
    let (sign, digits) = match trim_start(text) {
        [b'-', digits @ ..] => (-1, digits),
        [b'+', digits @ ..] | digits => (1, digits),
    };
    let digits = digits.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |n: i64, digit| {
        n.saturating_mul(10).saturating_add(sign * i64::from(digit - b'0'))
    })
}

pub(crate) fn has_bad_url_encoding(text: &[u8]) -> bool {
    memchr::memchr_iter(b'%', text).any(|at| hex_pair(&text[at + 1..]).is_none())
}

fn sql_fingerprint(value: &[u8]) -> Option<Vec<u8>> {
    let detect = || {
        let mut state = libinjectionrs::SqliState::new(value, libinjectionrs::SqliFlags::FLAG_NONE);
        state.detect().then(|| state.fingerprint_string().into_bytes())
    };
    // A value that trips the library up must not pass for that reason.
    catch_unwind(detect).unwrap_or(Some(Vec::new()))
}

fn is_cross_site_scripting(value: &[u8]) -> bool {
    // The library knows event handlers from a list. The older one in ModSecurity 3.0.9 takes any
    // attribute that starts like one, and so also those that browsers have added since.
    let sets_handler = |context| {
        let (mut html, mut is_handler) = (Html5State::new(value, context), false);
        while html.next() {
            if is_handler && html.token_type == TokenType::AttrValue {
                return true;
            }
            is_handler = html.token_type == TokenType::AttrName
                && html.token_len >= 5
                && html.token_start[..2].eq_ignore_ascii_case(b"on");
        }
        false
    };
    use Html5Flags::{DataState, ValueBackQuote, ValueDoubleQuote, ValueNoQuote, ValueSingleQuote};
    let contexts = [DataState, ValueNoQuote, ValueSingleQuote, ValueDoubleQuote, ValueBackQuote];
    let has_on = || value.windows(2).any(|pair| pair.eq_ignore_ascii_case(b"on"));
    let detect = || {
        libinjectionrs::detect_xss(value).is_injection()
            || has_on() && contexts.into_iter().any(sets_handler)
    };
    // A value that trips the library up must not pass for that reason.
    catch_unwind(detect).unwrap_or(true)
}
