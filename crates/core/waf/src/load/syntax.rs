//! Cuts a rule file into directives, words and actions.

use std::borrow::Cow;

#[derive(Debug)]
pub(crate) struct Directive {
    /// Where it starts.
    pub(crate) line: usize,
    pub(crate) name: String,
    pub(crate) words: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Include,
    IncludeOptional,
    Data,
}

impl Directive {
    /// The other files that it names.
    pub(crate) fn references(&self) -> Vec<(&str, Reference)> {
        match (self.name.to_ascii_lowercase().as_str(), self.words.as_slice()) {
            ("include", [path]) => vec![(path, Reference::Include)],
            ("includeoptional", [path]) => vec![(path, Reference::IncludeOptional)],
            ("secunicodemapfile", [path, ..]) => vec![(path, Reference::Data)],
            ("secrule", [_, operator, ..]) => {
                let (_, name, paths) = split_operator(operator);
                let reads = ["pmFromFile", "pmf", "ipMatchFromFile", "ipMatchF"];
                let reads = reads.iter().any(|known| known.eq_ignore_ascii_case(name));
                paths
                    .split_whitespace()
                    .filter(|_| reads)
                    .map(|path| (path, Reference::Data))
                    .collect()
            }
            _ => Vec::new(),
        }
    }
}

/// An error comes with its line.
pub(crate) fn directives(text: &str) -> impl Iterator<Item = Result<Directive, (usize, String)>> {
    let mut lines = text.lines().map(str::trim_end).zip(1..).peekable();
    std::iter::from_fn(move || {
        let (mut latest, line) = loop {
            let (mut text, line) = lines.next()?;
            if !text.is_empty() && !text.trim_start().starts_with('#') {
                break (text, line);
            }
            // One `#` puts a whole rule out of use, but must not take the next rule with it.
            let continues = |(next, _): &(&str, usize)| {
                let next = next.trim_start();
                !next.starts_with("Sec") && !next.starts_with("Include")
            };
            while let Some((next, _)) = lines.next_if(|next| text.ends_with('\\') && continues(next)) {
                text = next;
            }
        };
        let mut whole = String::new();
        while let Some(front) = latest.strip_suffix('\\') {
            whole.push_str(front);
            latest = lines.next().map_or("", |(text, _)| text);
        }
        whole.push_str(latest);
        Some(words(&whole).map_err(|cause| (line, cause)).map(|mut words| {
            let name = if words.is_empty() { String::new() } else { words.remove(0) };
            Directive { line, name, words }
        }))
    })
    .filter(|directive| !matches!(directive, Ok(Directive { name, words, .. }) if name.is_empty() && words.is_empty()))
}

/// Only the quote that encloses a word is unescaped: other backslashes belong to patterns.
fn words(text: &str) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let (word, after) = match first {
            '#' if !words.is_empty() => break,
            '"' | '\'' => quoted(&rest[1..], first).ok_or(format!("a {first} is never closed"))?,
            '“' | '”' | '„' => {
                return Err(format!("{first} is a typographic quote; write \""));
            }
            _ => {
                let (word, after) =
                    rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
                (word.into(), after)
            }
        };
        words.push(word);
        rest = after.trim_start();
    }
    Ok(words)
}

/// The text up to the closing `quote`, and what follows that.
fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let mut word = String::new();
    let mut chars = text.chars();
    loop {
        match chars.next()? {
            '\\' => match chars.next()? {
                escaped if escaped == quote => word.push(quote),
                other => word.extend(['\\', other]),
            },
            closing if closing == quote => return Some((word, chars.as_str())),
            other => word.push(other),
        }
    }
}

/// Whether it is negated, its name and its operand.
pub(crate) fn split_operator(text: &str) -> (bool, &str, &str) {
    let (negated, text) =
        text.strip_prefix('!').map_or((false, text), |rest| (true, rest.trim_start()));
    let Some(named) = text.trim_start().strip_prefix('@') else { return (negated, "rx", text) };
    let (name, operand) = named.split_once([' ', '\t']).unwrap_or((named, ""));
    (negated, name, operand.trim_start_matches([' ', '\t']))
}

/// Each action's name and value.
pub(crate) fn actions(text: &str) -> Result<Vec<(&str, Cow<'_, str>)>, String> {
    let mut actions = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
        if rest.is_empty() {
            return Ok(actions);
        }
        let (name, after) = rest.split_at(rest.find([':', ',']).unwrap_or(rest.len()));
        let value;
        (value, rest) = match after.strip_prefix(':').map(str::trim_start) {
            None => (Cow::from(""), after),
            Some(after) if after.starts_with('\'') => {
                let (value, after) = quoted(&after[1..], '\'')
                    .ok_or(format!("the ' after `{name}:` is never closed"))?;
                (value.into(), after)
            }
            Some(after) => {
                // Quotes may also open later, as in `setvar:tx.list='a,b'`.
                let mut inside = false;
                let end = after.find(|c| {
                    inside ^= c == '\'';
                    c == ',' && !inside
                });
                if inside {
                    return Err(format!("a ' after `{name}:` is never closed"));
                }
                let (value, after) = after.split_at(end.unwrap_or(after.len()));
                (value.trim_end().into(), after)
            }
        };
        actions.push((name.trim_end(), value));
    }
}

/// Cuts `ARGS|!ARGS:/a|b/` into each variable and its selector.
pub(crate) fn targets(text: &str) -> Result<Vec<(&str, Option<&str>)>, String> {
    let ends_target = |rest: &str| rest.is_empty() || rest.starts_with(['|', ',']);
    let mut targets = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (name, after) = rest.split_at(rest.find([':', '|', ',']).unwrap_or(rest.len()));
        let mut selector = None;
        rest = after;
        if let Some(after) = after.strip_prefix(':') {
            let is_xml = name.trim_start_matches(['!', '&']).eq_ignore_ascii_case("XML");
            let end = match after.chars().next().filter(|c| *c == '\'' || *c == '/' && !is_xml) {
                Some(mark) => {
                    let ends = after.match_indices(mark).skip(1).map(|(at, _)| at + 1);
                    ends.into_iter()
                        .find(|end| {
                            ends_target(&after[*end..]) && !after[..*end - 1].ends_with('\\')
                        })
                        .ok_or(format!("the {mark} after `{name}:` is never closed"))?
                }
                None => after.find(['|', ',']).unwrap_or(after.len()),
            };
            let written = after[..end].trim();
            selector = Some(unquote(written));
            rest = &after[end..];
        }
        targets.push((name.trim(), selector));
        rest = rest.trim_start_matches(['|', ',', ' ', '\t']);
    }
    Ok(targets)
}

pub(crate) fn unquote(text: &str) -> &str {
    text.strip_prefix('\'').and_then(|text| text.strip_suffix('\'')).unwrap_or(text)
}
