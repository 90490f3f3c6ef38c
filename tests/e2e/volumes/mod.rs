//! `phoenix volume`.

mod anchors;
mod commands;
mod host;
mod mounts;
mod programs;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use rustix::io::Errno;

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all())
}

#[track_caller]
fn errno<T>(outcome: io::Result<T>) -> Errno {
    Errno::from_io_error(&outcome.err().expect("it must fail")).unwrap()
}
