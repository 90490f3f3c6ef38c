//! A raw HTTP request, as it was captured or as someone typed it.
//!
//! It is lenient where a server is not, since the rules are to judge odd requests too.

use std::path::{Path, PathBuf};

use notation::{ConfigError, Size};

use crate::output::log;

const MAX_FILE: Size = Size::mib(256);

pub(super) struct RequestFile {
    pub(super) path: PathBuf,
    pub(super) method: Vec<u8>,
    pub(super) target: Vec<u8>,
    pub(super) protocol: Vec<u8>,
    pub(super) headers: Vec<(Vec<u8>, Vec<u8>)>,
    pub(super) body: Vec<u8>,
}

impl RequestFile {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let bytes = notation::file::read(path, MAX_FILE)
            .map_err(|error| ConfigError::in_file(path, error))?;
        Self::parse(path, &bytes)
    }

    fn parse(path: &Path, bytes: &[u8]) -> Result<Self, ConfigError> {
        let is_utf16 = matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, ..] | [0, ..]);
        let decoded = (is_utf16 || !bytes.contains(&b'\n')).then(|| notation::decode_text(bytes));
        let bytes = decoded.as_ref().map_or(bytes, String::as_bytes);
        let mut rest = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii_start();
        let error = |line: &[u8], cause: &str| {
            let before = bytes.element_offset(&line[0]).unwrap_or(0);
            let line = 1 + bytes[..before].iter().filter(|byte| **byte == b'\n').count();
            ConfigError { path: path.into(), line: Some(line), cause: cause.into() }
        };
        if rest.is_empty() {
            return Err(ConfigError::in_file(path, "the file is empty"));
        }
        let first = next_line(&mut rest).trim_ascii_end();
        let spaces = first
            .iter()
            .position(|byte| *byte == b' ')
            .zip(first.iter().rposition(|byte| *byte == b' '));
        let Some((left, right)) =
            spaces.filter(|(left, right)| left < right && first[*right..].starts_with(b" HTTP/"))
        else {
            let hint = if path.extension().is_some_and(|e| e == "conf") {
                "; put a glob after --rules in quotes"
            } else {
                ""
            };
            return Err(error(
                first,
                &format!("a request starts with a line such as `GET / HTTP/1.1`{hint}"),
            ));
        };
        let mut request = Self {
            path: path.into(),
            method: first[..left].into(),
            target: first[left..right].trim_ascii().into(),
            protocol: first[right + 1..].into(),
            headers: Vec::new(),
            body: Vec::new(),
        };
        while let line @ [_, ..] = next_line(&mut rest).trim_ascii_end() {
            let colon = line.iter().position(|byte| *byte == b':');
            let colon = colon.ok_or_else(|| {
                error(line, "a header is `Name: value`, and an empty line comes before the body")
            })?;
            request
                .headers
                .push((line[..colon].trim_ascii().into(), line[colon + 1..].trim_ascii().into()));
        }
        request.body = request
            .frame(rest)
            .ok_or_else(|| ConfigError::in_file(path, "the chunked body is broken"))?;
        Ok(request)
    }

    fn frame(&self, mut rest: &[u8]) -> Option<Vec<u8>> {
        let header = |wanted: &str| {
            let (_, value) = self
                .headers
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted.as_bytes()))?;
            str::from_utf8(value).ok()
        };
        if rest.trim_ascii().is_empty() && header("content-length").is_none() {
            return Some(Vec::new());
        }
        if header("transfer-encoding").is_some_and(|coding| coding.eq_ignore_ascii_case("chunked"))
        {
            let mut body = Vec::new();
            loop {
                let size = str::from_utf8(next_line(&mut rest)).ok()?.split(';').next()?.trim();
                match usize::from_str_radix(size, 16).ok()? {
                    0 => return Some(body),
                    size => body.extend(rest.split_off(..size)?),
                }
                next_line(&mut rest).is_empty().then_some(())?;
            }
        }
        // The line feed that an editor adds is no part of the body.
        let typed = rest.strip_suffix(b"\r\n").or(rest.strip_suffix(b"\n")).unwrap_or(rest);
        let Some(length) = header("content-length").and_then(|length| length.parse().ok()) else {
            return Some(typed.into());
        };
        let declared =
            rest.split_at_checked(length).filter(|(_, after)| after.trim_ascii().is_empty());
        if declared.is_none() {
            let (path, found) = (self.path.display(), typed.len());
            log(format!(
                "warning: {path}: Content-Length says {length}; all {found} bytes of the body are tested"
            ));
        }
        Some(declared.map_or(typed, |(body, _)| body).into())
    }
}

fn next_line<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let line = rest.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    *rest = &rest[line.len()..];
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn captured_and_typed_requests_read_alike() {
        for text in [
            "POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: 3\r\n\r\nx=1",
            "\u{feff}\nPOST /a HTTP/1.1 \nHost:h\nContent-Length: 3\n\nx=1\n\n",
            "POST /a HTTP/1.1\nHost: h\n\nx=1\n",
            "POST /a HTTP/1.1\nHost: h\nContent-Length: 1\n\nx=1\n",
            "POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nx=\r\n1;e\r\n1\r\n0\r\n\r\n",
        ] {
            let request = RequestFile::parse(Path::new("r"), text.as_bytes()).unwrap();
            let parts = [
                request.method,
                request.target,
                request.protocol,
                request.headers[0].1.clone(),
                request.body,
            ];
            assert_eq!(parts.join(&b' '), b"POST /a HTTP/1.1 h x=1", "{text}");
        }
    }

    #[test]
    fn what_is_no_request_is_refused_with_its_line() {
        for (text, error) in [
            ("", "r: the file is empty"),
            ("\nhello", "r:2: a request starts"),
            ("GET / HTTP/1.1\nA: b\nx=1", "r:3: a header is"),
        ] {
            let found =
                RequestFile::parse(Path::new("r"), text.as_bytes()).err().unwrap().to_string();
            assert!(found.starts_with(error), "{found}");
        }
    }
}
