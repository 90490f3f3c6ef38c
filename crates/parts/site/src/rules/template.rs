//! Text with parts of the request in it, for a redirect or a header's value.

use std::fmt;
use std::str::FromStr;

use http::HeaderValue;
use notation::{nearest, percent_encoded};

use super::Visit;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    text: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(HeaderValue),
    Host,
    Path,
    Query,
    Rest,
    Client,
}

const VARIABLES: [(&str, Piece); 5] = [
    ("host", Piece::Host),
    ("path", Piece::Path),
    ("query", Piece::Query),
    ("rest", Piece::Rest),
    ("client", Piece::Client),
];
const MAX_LENGTH: usize = 16 << 10;

impl Template {
    /// `rest` is what the last `*` of the rule's path stood for.
    pub(super) fn render(&self, visit: &Visit<'_>, rest: &[u8]) -> HeaderValue {
        if let [Piece::Text(constant)] = &self.pieces[..] {
            return constant.clone();
        }
        let mut value = Vec::new();
        for piece in &self.pieces {
            let escaped = |text: &str, keep| percent_encoded(text.as_bytes(), keep);
            value.extend(match piece {
                Piece::Text(text) => text.as_bytes().to_vec(),
                Piece::Host if visit.host.contains(':') => {
                    format!("[{}]", escaped(visit.host.trim_matches(['[', ']']), b"")).into()
                }
                Piece::Host => escaped(visit.host, b"").into(),
                Piece::Path => escaped(visit.path, b"%").into(),
                Piece::Query => match visit.query {
                    Some(query) => format!("?{}", escaped(query, b"%?[]")).into(),
                    None => Vec::new(),
                },
                Piece::Rest => percent_encoded(rest, b"").into(),
                Piece::Client => visit.client.to_canonical().to_string().into(),
            });
        }
        // A visitor must not turn a path into `//their.host/`.
        let extra = value.iter().skip(1).take_while(|&&byte| byte == b'/').count();
        let start = if value.first() == Some(&b'/') { extra } else { 0 };
        HeaderValue::from_bytes(&value[start..]).unwrap_or(HeaderValue::from_static(""))
    }

    /// Whether it is a URL or a path whose host no visitor can choose.
    pub(super) fn is_location(&self) -> bool {
        let url = self.text.strip_prefix("https://").or(self.text.strip_prefix("http://"));
        let Some(url) = url else {
            return self.text.starts_with("{path}")
                || self.text.starts_with('/') && !self.text.starts_with("//");
        };
        let ends = ["/", "?", "#", "{path}"].iter().filter_map(|end| url.find(end));
        let host = url[..ends.min().unwrap_or(url.len())].trim_end_matches("{query}");
        !host.is_empty() && !host.replace("{host}", "").contains('{')
    }
}

impl FromStr for Template {
    type Err = String;

    /// Braces around anything but a lower-case word stay as they are, as in JSON.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err("a value is at most 16KiB long".into());
        }
        let constant = |text: &str| match HeaderValue::from_bytes(text.as_bytes()) {
            Ok(value) => Ok(Piece::Text(value)),
            Err(_) => Err("a value is one line, with no control characters".to_owned()),
        };
        let (mut pieces, mut done) = (Vec::new(), 0);
        for (at, _) in text.match_indices('{') {
            let word = text[at + 1..].split(|c: char| !c.is_ascii_lowercase()).next().unwrap_or("");
            if word.is_empty() || !text[at + 1 + word.len()..].starts_with('}') {
                continue;
            }
            let Some((_, piece)) = VARIABLES.iter().find(|(name, _)| *name == word) else {
                return Err(match nearest(word, VARIABLES.map(|(name, _)| name)) {
                    Some(meant) => {
                        format!("unknown variable {{{word}}}; did you mean {{{meant}}}?")
                    }
                    None => format!(
                        "unknown variable {{{word}}}; use host, path, query, rest or client"
                    ),
                });
            };
            pieces.extend([constant(&text[done..at])?, piece.clone()]);
            done = at + word.len() + 2;
        }
        pieces.push(constant(&text[done..])?);
        Ok(Self { text: text.to_owned(), pieces })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

notation::serde_as_text!(Template);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_cannot_let_the_visitor_choose_the_host() {
        let is_location = |text: &str| text.parse::<Template>().unwrap().is_location();
        for text in ["/new/{rest}", "{path}/", "https://www.{host}{path}{query}", "https://a.test"]
        {
            assert!(is_location(text), "{text}");
        }
        for text in ["{rest}", "//a.test", "a.test", "https://a.test{rest}", "https://{path}"] {
            assert!(!is_location(text), "{text}");
        }
    }

    #[test]
    fn json_stays_and_a_slip_is_caught() {
        assert_eq!(r#"{"max_age":{}}"#.parse::<Template>().unwrap().pieces.len(), 1);
        assert!("{pth}".parse::<Template>().unwrap_err().contains("did you mean {path}?"));
        assert!("a\r\nb: c".parse::<Template>().is_err());
    }
}
