//! Config text in any encoding: an error is one printable line that starts with the file's name.

use std::path::Path;

use notation::{ConfigFile, Domain, List, Period, Size};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "only the parsing is of interest")]
struct Sample {
    memory: Option<Size>,
    lease: Option<Period>,
    #[serde(default)]
    domains: List<Domain>,
    #[serde(default)]
    site: Vec<Sample>,
}

pub fn run(input: &[u8]) {
    if let Err(error) = ConfigFile::new(Path::new("a.toml"), input).parse::<Sample>() {
        let shown = error.to_string();
        assert!(shown.starts_with("a.toml:") && !shown.contains(char::is_control), "{shown:?}");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let text = "\u{feff}memory = '1MiB' # é\r\n[[site]]\r\ndomains = [\"a.test\"]\r\nlease = '1h'";
    let mut seeds = crate::texts(&[text, "site = [{ memory = 1 }]", "memroy = “1k”"]);
    seeds.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
    seeds
}
