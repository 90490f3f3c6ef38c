//! Turns a query string or a request body into the fields that rules read.

mod json;
mod multipart;
mod xml;

use crate::fields::{Fields, Span};
use crate::operator::has_bad_url_encoding;
use crate::rule::Settings;
use crate::transform::percent;
use crate::variable::Source;

/// The sources that only a parsed body can fill.
pub(crate) const PARSED: &[Source] = &[
    Source::BodyArguments,
    Source::ArgumentsSize,
    Source::BodyError,
    Source::BodyErrorMessage,
    Source::UrlEncodingError,
    Source::Files,
    Source::FileSizes,
    Source::FilesSize,
    Source::PartHeaders,
    Source::PartNames,
    Source::XmlText,
    Source::XmlAttributes,
    Source::StrictError,
    Source::BoundaryQuoted,
    Source::BoundaryWhitespace,
    Source::DataBefore,
    Source::DataAfter,
    Source::HeaderFolding,
    Source::LfLine,
    Source::CrlfLfLines,
    Source::MissingSemicolon,
    Source::InvalidQuoting,
    Source::InvalidPart,
    Source::InvalidHeaderFolding,
    Source::FileLimitExceeded,
    Source::UnmatchedBoundary,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Processor {
    UrlEncoded,
    Multipart,
    Json,
    Xml,
}

impl Processor {
    pub(crate) const ALL: [Self; 4] = [Self::UrlEncoded, Self::Multipart, Self::Json, Self::Xml];

    pub(crate) fn name(self) -> &'static str {
        ["URLENCODED", "MULTIPART", "JSON", "XML"][self as usize]
    }

    /// ModSecurity leaves JSON and XML to two rules in its recommended file. Rules that came
    /// without those would be blind to such bodies, so the type decides then.
    pub(crate) fn for_type(content_type: &[u8], settings: &Settings) -> Option<Self> {
        let essence = essence(content_type).to_ascii_lowercase();
        let processor = match essence.as_slice() {
            t if t.starts_with(b"application/x-www-form-urlencoded") => {
                return Some(Self::UrlEncoded);
            }
            t if t.starts_with(b"multipart/form-data") => return Some(Self::Multipart),
            t if t.starts_with(b"application/json") || t.ends_with(b"+json") => Self::Json,
            b"application/xml" | b"text/xml" | b"application/soap+xml" => Self::Xml,
            _ => return None,
        };
        (!settings.chosen_by_rules.contains(&processor)).then_some(processor)
    }
}

/// A media type without its parameters.
pub(crate) fn essence(content_type: &[u8]) -> &[u8] {
    content_type[..memchr::memchr(b';', content_type).unwrap_or(content_type.len())].trim_ascii()
}

/// Why the rules did not see all of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Malformed(&'static str),
    /// A multipart body that parsers may read in different ways.
    Ambiguous,
    TooLarge,
    TooManyArguments,
    TooDeep,
}

impl Fault {
    pub(crate) fn status(self) -> u16 {
        if self == Self::TooLarge { 413 } else { 400 }
    }

    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Malformed(reason) => reason,
            Self::Ambiguous => "the multipart body does not keep to its format",
            Self::TooLarge => "the request body is larger than the firewall's limit",
            Self::TooManyArguments => "the request has more arguments than the firewall's limit",
            Self::TooDeep => "the request body is nested more deeply than the firewall's limit",
        }
    }
}

/// Fills [`Fields`] from one query string or body.
pub(crate) struct Reader<'a> {
    pub(crate) fields: &'a mut Fields,
    pub(crate) settings: &'a Settings,
}

impl Reader<'_> {
    pub(crate) fn body(
        &mut self,
        processor: Processor,
        content_type: &[u8],
        body: &[u8],
    ) -> Result<(), Fault> {
        match processor {
            Processor::UrlEncoded => self.form(Source::BodyArguments, body),
            Processor::Multipart => self.multipart(content_type, body),
            Processor::Json => self.json(body),
            Processor::Xml => self.xml(body),
        }
    }

    pub(crate) fn form(&mut self, source: Source, text: &[u8]) -> Result<(), Fault> {
        if self.fields.wanted.has(Source::UrlEncodingError) && has_bad_url_encoding(text) {
            self.fields.set_flag(Source::UrlEncodingError, true);
        }
        let separator = self.settings.separator;
        for pair in text.split_inclusive(|byte| *byte == separator) {
            let (name, value) = split_pair(pair.strip_suffix(&[separator]).unwrap_or(pair));
            let name = self.fields.write(|out| percent(name, true, None, out));
            let value = self.fields.write(|out| percent(value, true, None, out));
            self.argument(source, name, value)?;
        }
        Ok(())
    }

    pub(crate) fn sum_up_arguments(&mut self) {
        let arguments =
            self.fields.of(Source::QueryArguments).chain(self.fields.of(Source::BodyArguments));
        let size: usize = arguments.map(|(_, field)| field.key.len() + field.value.len()).sum();
        self.fields.set_shown(Source::ArgumentsSize, size);
    }

    fn argument(&mut self, source: Source, name: Span, value: Span) -> Result<(), Fault> {
        let count = self.fields.of(Source::QueryArguments).len()
            + self.fields.of(Source::BodyArguments).len();
        if count >= self.settings.argument_limit {
            return Err(Fault::TooManyArguments);
        }
        self.fields.add(source, name, value);
        Ok(())
    }
}

/// At the first `=`. With none, the value is empty.
pub(crate) fn split_pair(pair: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(b'=', pair).map_or((pair, &[]), |at| (&pair[..at], &pair[at + 1..]))
}
