//! `multipart/form-data` (RFC 7578), read strictly: what an origin might cut into other parts than
//! we do is flagged or refused.

use memchr::memmem;

use super::{Fault, Reader, split_pair};
use crate::transform::percent;
use crate::variable::{Source, Sources};

const MAX_HEADERS: usize = 32;
const BOUNDARY: Fault = Fault::Malformed("the multipart body needs one valid boundary");
const UNFINISHED: Fault = Fault::Malformed("the multipart body lacks its final boundary");
const STRAY: Fault = Fault::Malformed("the multipart boundary appears inside a part");
const HEADER: Fault =
    Fault::Malformed("a part of the multipart body has a broken or repeated header");
const DISPOSITION: Fault =
    Fault::Malformed("a part of the multipart body lacks a valid Content-Disposition");

/// Each of these sets `MULTIPART_STRICT_ERROR`. A boundary in quotes does not: RFC 2046 allows
/// it, and .NET sends it.
const ODDITIES: &[Source] = &[
    Source::BoundaryWhitespace,
    Source::DataBefore,
    Source::DataAfter,
    Source::HeaderFolding,
    Source::LfLine,
    Source::MissingSemicolon,
    Source::InvalidQuoting,
    Source::InvalidPart,
    Source::InvalidHeaderFolding,
    Source::FileLimitExceeded,
];

#[derive(Default)]
struct Form<'a> {
    parts: Vec<Part<'a>>,
    flags: Sources,
    has_crlf: bool,
}

#[derive(Default)]
struct Part<'a> {
    name: Vec<u8>,
    /// `filename` and `filename*`. Only a part with the first is a file, as PHP sees it.
    filenames: [Option<Vec<u8>>; 2],
    headers: Vec<Vec<u8>>,
    content: &'a [u8],
}

impl Reader<'_> {
    pub(super) fn multipart(&mut self, content_type: &[u8], body: &[u8]) -> Result<(), Fault> {
        let mut form = Form::default();
        let read =
            form.read(content_type, body, self.settings.argument_limit + self.settings.file_limit);
        let Form { parts, mut flags, has_crlf } = form;
        let (files, values): (Vec<&Part<'_>>, Vec<_>) =
            parts.iter().partition(|part| part.filenames[0].is_some());
        let stored = values.iter().try_for_each(|part| {
            let (name, value) = (self.fields.store(&part.name), self.fields.store(part.content));
            self.argument(Source::BodyArguments, name, value)
        });
        let names: Vec<_> = parts.iter().map(|part| self.fields.store(&part.name)).collect();
        let mut list = |source, values: &dyn Fn(&Part<'_>) -> Vec<Vec<u8>>| {
            for (part, name) in parts.iter().zip(&names) {
                for value in values(part) {
                    let value = self.fields.store(&value);
                    self.fields.add(source, *name, value);
                }
            }
        };
        list(Source::Files, &|part| part.file_names());
        list(Source::FileSizes, &|part| {
            part.file_names()
                .iter()
                .take(1)
                .map(|_| part.content.len().to_string().into())
                .collect()
        });
        list(Source::PartHeaders, &|part| part.headers.clone());
        list(Source::PartNames, &|_| vec![Vec::new()]);
        self.fields.set_shown(
            Source::FilesSize,
            files.iter().map(|file| file.content.len()).sum::<usize>(),
        );

        if files.len() > self.settings.file_limit {
            flags.add(&[Source::FileLimitExceeded]);
        }
        for flag in ODDITIES.iter().chain(&[Source::BoundaryQuoted]) {
            self.fields.set_flag(*flag, flags.has(*flag));
        }
        self.fields.set_flag(Source::CrlfLfLines, has_crlf && flags.has(Source::LfLine));
        self.fields.set_flag(Source::UnmatchedBoundary, read == Err(STRAY));
        self.fields.set_flag(
            Source::StrictError,
            read.is_err_and(|fault| fault != HEADER) || flags.has_any(ODDITIES),
        );
        read.and(stored)?;
        if body.len() - files.iter().map(|file| file.content.len()).sum::<usize>()
            > self.settings.no_files_limit
        {
            return Err(Fault::TooLarge);
        }
        if flags.has_any(ODDITIES) { Err(Fault::Ambiguous) } else { Ok(()) }
    }
}

impl<'a> Form<'a> {
    fn read(
        &mut self,
        content_type: &[u8],
        body: &'a [u8],
        most_parts: usize,
    ) -> Result<(), Fault> {
        let delimiter = [b"--", self.boundary(content_type).ok_or(BOUNDARY)?].concat();
        let finder = memmem::Finder::new(&delimiter);
        let first = finder.find(body).ok_or(UNFINISHED)?;
        self.flag(Source::DataBefore, !body[..first].trim_ascii().is_empty());
        let mut rest = &body[first + delimiter.len()..];
        loop {
            if let Some(epilogue) = rest.strip_prefix(b"--") {
                self.flag(Source::DataAfter, !epilogue.trim_ascii().is_empty());
                return Ok(());
            }
            if !self.line(&mut rest).ok_or(UNFINISHED)?.is_empty() {
                return Err(STRAY);
            }
            if self.parts.len() >= most_parts {
                return Err(Fault::TooManyArguments);
            }
            let end = finder.find(rest);
            let mut inside = &rest[..end.unwrap_or(rest.len())];
            let mut part = self.head(&mut inside)?;
            let content = inside.strip_suffix(b"\n").map(|front| self.without_cr(front));
            part.content = content.unwrap_or(inside);
            self.parts.push(part);
            rest = &rest[end.ok_or(UNFINISHED)? + delimiter.len()..];
            if content.is_none() && !inside.is_empty() {
                return Err(STRAY);
            }
        }
    }

    fn boundary<'t>(&mut self, content_type: &'t [u8]) -> Option<&'t [u8]> {
        let is_word = |text: &[u8]| text.eq_ignore_ascii_case(b"boundary");
        let mut parameters = content_type.split(|byte| *byte == b';').map(split_pair);
        let (name, written) = parameters.find(|(name, _)| is_word(name.trim_ascii()))?;
        let value = written.trim_ascii();
        self.flag(Source::BoundaryWhitespace, name.ends_with(b" ") || written.starts_with(b" "));
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        self.flag(Source::BoundaryQuoted, unquoted.is_some());
        let value = unquoted.unwrap_or(value);
        // Lax parsers take the first or the last `boundary` that they find, wherever it stands.
        let mentions = |text: &[u8]| text.windows(8).filter(|text| is_word(text)).count();
        let is_valid = |byte: &u8| byte.is_ascii_alphanumeric() || b"'()+_-./:=? *".contains(byte);
        let is_alone = mentions(content_type) == 1 + mentions(value);
        (is_alone && (1..=200).contains(&value.len()) && value.iter().all(is_valid))
            .then_some(value)
    }

    fn head(&mut self, rest: &mut &'a [u8]) -> Result<Part<'a>, Fault> {
        let mut part = Part::default();
        loop {
            match self.line(rest).ok_or(HEADER)? {
                [] => break,
                line @ [first, ..] if first.is_ascii_whitespace() || *first == 0x0b => {
                    self.flag(Source::HeaderFolding, true);
                    self.flag(Source::InvalidHeaderFolding, !matches!(first, b' ' | b'\t'));
                    part.headers.last_mut().ok_or(HEADER)?.extend(line);
                }
                line if part.headers.len() == MAX_HEADERS || line.contains(&0) => {
                    return Err(HEADER);
                }
                line => part.headers.push(line.into()),
            }
        }
        let mut names: Vec<Vec<u8>> = Vec::new();
        let mut disposition = None;
        for header in &part.headers {
            let colon = memchr::memchr(b':', header).ok_or(HEADER)?;
            let name = header[..colon].trim_ascii().to_ascii_lowercase();
            if name.is_empty() || names.contains(&name) {
                return Err(HEADER);
            }
            if header[..colon].eq_ignore_ascii_case(b"content-disposition") {
                disposition = Some(header[colon + 1..].trim_ascii());
            }
            names.push(name);
        }
        let [name, filename, encoded] =
            disposition.and_then(|value| self.disposition(value)).ok_or(DISPOSITION)?;
        part.name = name.ok_or(DISPOSITION)?;
        if encoded.is_some() && filename.is_none() {
            return Err(DISPOSITION);
        }
        part.filenames = [filename, encoded];
        Ok(part)
    }

    /// The values of `name`, `filename` and `filename*`.
    fn disposition(&mut self, text: &[u8]) -> Option<[Option<Vec<u8>>; 3]> {
        let (kind, mut rest) = text.split_at_checked(9)?;
        kind.eq_ignore_ascii_case(b"form-data").then_some(())?;
        let mut values = [None, None, None];
        while !rest.trim_ascii().is_empty() {
            let separated = rest.trim_ascii_start().strip_prefix(b";");
            self.flag(Source::MissingSemicolon, separated.is_none());
            let (name, after) = split_pair(separated.unwrap_or(rest));
            let names: [&[u8]; 3] = [b"name", b"filename", b"filename*"];
            let which =
                names.iter().position(|known| known.eq_ignore_ascii_case(name.trim_ascii()))?;
            rest = after.trim_ascii_start();
            let mut value = Vec::new();
            if let [quote @ (b'"' | b'\''), after @ ..] = rest {
                self.flag(Source::InvalidQuoting, *quote == b'\'');
                rest = after;
                loop {
                    match (*rest.split_off_first()?, rest.first()) {
                        (b'\\', Some(next)) if next == quote || *next == b'\\' => {
                            value.push(*rest.split_off_first()?)
                        }
                        (byte, _) if byte == *quote => break,
                        (byte, _) => value.push(byte),
                    }
                }
            } else {
                let length = rest.iter().take_while(|byte| !b"; \t".contains(byte)).count();
                value.extend(rest.split_off(..length)?);
                self.flag(
                    Source::InvalidQuoting,
                    value.contains(&b'"') || which < 2 && value.contains(&b'\''),
                );
            }
            values[which].replace(value).is_none().then_some(())?;
        }
        Some(values)
    }

    fn line(&mut self, rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        let line = rest.split_off(..=memchr::memchr(b'\n', rest)?)?;
        Some(self.without_cr(&line[..line.len() - 1]))
    }

    fn without_cr(&mut self, line: &'a [u8]) -> &'a [u8] {
        let front = line.strip_suffix(b"\r");
        self.has_crlf |= front.is_some();
        self.flag(Source::LfLine, front.is_none());
        front.unwrap_or(line)
    }

    fn flag(&mut self, flag: Source, is_set: bool) {
        if is_set {
            self.flags.add(&[flag]);
        }
    }
}

impl Part<'_> {
    /// Origins differ on which of the two they use, so the rules see both.
    fn file_names(&self) -> Vec<Vec<u8>> {
        let [plain, encoded] = &self.filenames;
        let mut names: Vec<Vec<u8>> = plain.iter().cloned().collect();
        if let Some(encoded) = encoded {
            let mut name = Vec::new();
            percent(
                encoded.splitn(3, |byte| *byte == b'\'').last().unwrap_or_default(),
                false,
                None,
                &mut name,
            );
            names.push(name);
        }
        names.dedup();
        // A browser sends a file field that was left blank like this.
        names.retain(|name| !name.is_empty() || !self.content.is_empty());
        names
    }
}
