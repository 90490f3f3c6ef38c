//! Text as people save it, and text that is safe to show.

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark, and ends every line with `\n`.
///
/// Bytes that are not UTF-8 are read as Latin-1, so an accent in a comment does not stop a file
/// from loading.
pub fn decode_text(bytes: &[u8]) -> String {
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = body.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes),
        [1..=0x7f, 0, 1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=0x7f, 0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().copied().map(char::from).collect(),
        },
    };
    // Files joined with `cat` have marks in the middle too.
    if !text.contains(['\r', '\u{feff}']) {
        return text;
    }
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Escapes control characters, so that outside text cannot forge a log line or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let units = || "\u{feff}a = \"é\"\r\nb".encode_utf16();
        let saved: [Vec<u8>; 6] = [
            "\u{feff}a = \"é\"\r\nb".into(),
            "a = \"é\"\rb".into(),
            b"a = \"\xe9\"\nb".to_vec(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
            units().skip(1).flat_map(u16::to_le_bytes).collect(),
        ];
        for bytes in saved {
            assert_eq!(decode_text(&bytes), "a = \"é\"\nb");
        }
    }

    #[test]
    fn only_a_close_word_is_suggested() {
        assert_eq!(nearest("orign", ["domains", "origin", "origin_ca"]), Some("origin"));
        assert_eq!(nearest("zzz", ["domains", "origin"]), None);
    }

    #[test]
    fn control_characters_are_shown_and_not_obeyed() {
        assert_eq!(printable("é\n\x1b[0m"), "é\\n\\u{1b}[0m");
    }
}
