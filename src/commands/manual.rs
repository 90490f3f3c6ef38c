//! `phoenix manual`: a man page for each command, from the same words as `--help`.

use std::path::Path;

use crate::failure::Failure;

pub(crate) fn run(command: clap::Command, out: &Path) -> Result<(), Failure> {
    std::fs::create_dir_all(out)
        .and_then(|()| clap_mangen::generate_to(command, out))
        .map_err(|error| Failure::new(format!("cannot write {}: {error}", out.display())))
}
