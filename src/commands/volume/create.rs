//! `phoenix volume create`.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use disk::{Io, Protection};
use secret::Digest;

use super::progress::Progress;
use super::server::Server;
use super::{Place, size_of_blocks};
use crate::failure::Failure;
use crate::members::fsserver::orders::{Export, Purpose};
use crate::output::{print, shell_path};
use crate::state::State;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A new or empty folder on the host
    path: PathBuf,
    /// How much it can hold, such as 10GiB. The host's space is taken only as it fills
    #[arg(long, value_parser = super::blocks, value_name = "SIZE", required_unless_present = "read_only")]
    size: Option<u64>,
    /// vericrypt (hidden, and changes and older copies are refused), crypt (hidden) or plain
    #[arg(long, default_value = "vericrypt", value_name = "KIND")]
    protection: Protection,
    /// Fill it with a copy of this folder
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Make one that never changes, and is authenticated but not encrypted
    #[arg(long, requires = "from", conflicts_with = "protection")]
    read_only: bool,
}

/// 64 GiB. What a read-only volume does not fill costs nothing, and is room for ephemeral writes.
const READ_ONLY_BLOCKS: u64 = 1 << 24;

pub(super) async fn run(arguments: Arguments, state: &State) -> Result<(), Failure> {
    let Arguments { path, size, protection, from, read_only } = arguments;
    let (name, blocks) = (shell_path(&path), size.unwrap_or(READ_ONLY_BLOCKS));
    if let Some(from) = &from {
        if !from.is_dir() {
            return Err(Failure::usage(format!("--from: {} is not a folder", shell_path(from))));
        }
        super::files::refuse_own_copy(from, &path, state)?;
    }
    let purpose =
        if read_only { Purpose::Draft { blocks } } else { Purpose::Create { blocks, protection } };
    let _claim = claim(&path).map_err(|cause| Failure::new(format!("{name} {cause}")))?;
    let place = Place { path, root: None, io: Io::default() };
    match make(&place, purpose, from, state).await {
        Ok(Some(root)) => print(format!("created {name}: read-only, with the root {root}")),
        Ok(None) => print(format!("created {name}: {protection}, {}", size_of_blocks(blocks))),
        Err(failure) => {
            // The folder was empty, and half a copy must not pass for the whole.
            fs::read_dir(&place.path)?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
            return Err(failure);
        }
    }
    Ok(())
}

/// Locks an empty folder, so that whatever appears in it is this command's to remove.
fn claim(path: &Path) -> Result<File, String> {
    let taken = || "exists, and is not an empty folder".to_owned();
    if path.exists() && !path.is_dir() {
        return Err(taken());
    }
    let folder = notation::file::create_private_folder(path).and_then(|()| File::open(path));
    let folder = folder.map_err(|error| format!("cannot be made: {error}"))?;
    // Some network file systems lock no folders.
    let is_ours = !matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
    let is_empty = fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
    if is_ours && is_empty { Ok(folder) } else { Err(taken()) }
}

/// Gives the root of a read-only volume.
async fn make(
    place: &Place,
    purpose: Purpose,
    from: Option<PathBuf>,
    state: &State,
) -> Result<Option<Digest>, Failure> {
    let read_only = matches!(purpose, Purpose::Draft { .. });
    let mut server = Server::start(place, purpose, state).await?;
    let made = async {
        if let Some(from) = from {
            let copy = move |files: &mut _| {
                let mut progress = Progress::new("copied");
                Ok(fsserver::copy_in(files, &from, Path::new("/"), &mut |bytes| {
                    progress.add(bytes)
                })?)
            };
            server.with_files(copy).await?;
        }
        let root = if read_only { Some(server.order(&Export).await?) } else { None };
        server.warn(state);
        Ok(root)
    };
    let made = made.await;
    server.finish(made).await
}
