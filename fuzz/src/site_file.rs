//! The `[[site]]` tables of `phoenix.toml`: each mistake is reported with the file's name.

use std::path::Path;

use clock::Time;
use notation::{ConfigFile, decode_text};
use site::config::{Reader, SiteTable};

#[derive(serde::Deserialize)]
struct Tables {
    site: Vec<SiteTable>,
}

/// No file can lie beside this one, so every relative path in the input is missing.
const PATH: &str = "/dev/null/phoenix.toml";

pub fn run(input: &[u8]) {
    let file = ConfigFile::new(Path::new(PATH), input);
    let reader = Reader { file: &file, now: Time::EPOCH, only_sim: true, allow_plain: false };
    let text = decode_text(input);
    let may_name_a_real_file = ["'/", "\"/", "\n/", "\\"].iter().any(|start| text.contains(start));
    let outcome = file.parse().and_then(|tables: Tables| match may_name_a_real_file {
        true => Ok(Vec::new()),
        false => reader.drafts(tables.site),
    });
    if let Err(error) = outcome {
        let shown = error.to_string();
        assert!(shown.starts_with(PATH) && !shown.contains(char::is_control), "{shown:?}");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "[[site]]\ndomains = ['a.test', '*.a.test']\norigin = 'https://o.test'\nlease = '1h'\n\
         [[site]]\nname = 'b'\ndomains = 'b.test'\nmax_body = '1MiB'\ntimeouts = { idle = '1s' }",
        "[[site]]\ndomains = 'a.test'\ncert = ['a.crt']\nkey = 'a.key'\norigin_ca = 'ca.pem'",
        "[[site]]\ndomains = 'a.test'\norigin = ['http://[::1]:80/a', { url = 'http://o.test', \
         address = '127.0.0.1:1', host = 'h.test', allow_plain = true, backup = true }]",
    ])
}
