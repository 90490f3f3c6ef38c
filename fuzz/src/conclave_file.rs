//! The tables of `conclave.toml`: an error is one printable line that starts with the file's name.

use std::path::Path;

use notation::ConfigFile;
use startup::{Description, MemberTable, VolumeTable};

#[derive(serde::Deserialize)]
struct Tables {
    member: Vec<MemberTable>,
    #[serde(default)]
    volume: Vec<VolumeTable>,
}

pub fn run(input: &[u8]) {
    let file = ConfigFile::new(Path::new("a.toml"), input);
    let tables = file.parse::<Tables>();
    match tables.and_then(|tables| Description::new(file, None, tables.member, tables.volume)) {
        Ok(description) => assert!(description.listeners().iter().all(|(port, _)| *port != 0)),
        Err(error) => {
            let shown = error.to_string();
            assert!(shown.starts_with("a.toml:") && !shown.contains(char::is_control), "{shown:?}");
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        include_str!("../../examples/conclaves/nginx/conclave.toml"),
        include_str!("../../examples/conclaves/memcached/conclave.toml"),
    ])
}
