//! Reading and writing a volume's files with no mount, by RPC.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fsserver::{Attributes, Files, Kind, Operation, Remote, Replace};
use notation::printable;
use serde::Serialize;

use super::Place;
use super::progress::Progress;
use super::server::Server;
use crate::failure::Failure;
use crate::members::fsserver::VOLUMES;
use crate::members::fsserver::orders::Purpose;
use crate::output::{print, print_json, shell_path};
use crate::state::State;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List a folder in a volume, with no mount
    Ls {
        #[command(flatten)]
        volume: Place,
        /// A folder or file in the volume
        #[arg(default_value = "/")]
        name: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy a file or folder out of a volume
    Get {
        #[command(flatten)]
        volume: Place,
        /// A folder or file in the volume
        name: PathBuf,
        /// A new file or folder, or - for standard output
        #[arg(default_value = STREAM)]
        target: PathBuf,
    },
    /// Copy a file or folder into a volume
    Put {
        #[command(flatten)]
        volume: Place,
        /// A file or folder, or - for standard input
        source: PathBuf,
        /// Its name in the volume
        name: PathBuf,
    },
    /// Rename a file or folder in a volume
    Mv {
        #[command(flatten)]
        volume: Place,
        name: PathBuf,
        new_name: PathBuf,
    },
    /// Remove a file or an empty folder from a volume
    Rm {
        #[command(flatten)]
        volume: Place,
        name: PathBuf,
        /// Remove a folder with all that it holds
        #[arg(short, long)]
        recursive: bool,
    },
}

#[derive(Serialize)]
struct Listed {
    name: String,
    kind: Kind,
    mode: String,
    uid: u32,
    gid: u32,
    links: u32,
    size: u64,
    /// In seconds since 1970.
    modified: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

const STREAM: &str = "-";

pub(super) async fn run(command: Command, state: &State) -> Result<(), Failure> {
    let (volume, purpose) = match &command {
        Command::Ls { volume, .. } | Command::Get { volume, .. } => (volume, Purpose::Read),
        Command::Mv { volume, .. } | Command::Rm { volume, .. } => (volume, Purpose::Write),
        Command::Put { volume, source, .. } => {
            refuse_own_copy(source, &volume.path, state)?;
            (volume, Purpose::Write)
        }
    };
    let mut server = Server::start(volume, purpose, state).await?;
    let done = server.with_files(move |files| command.apply(files)).await;
    server.finish(done).await
}

/// A copy of the volume would grow as it is read, and a copy of the keys may end up unencrypted.
pub(super) fn refuse_own_copy(source: &Path, volume: &Path, state: &State) -> Result<(), Failure> {
    let Ok(real) = source.canonicalize() else { return Ok(()) };
    for (path, what) in
        [(std::path::absolute(volume)?, "volume"), (state.path().join(VOLUMES), "state folder")]
    {
        let nearest = path.ancestors().find_map(|path| path.canonicalize().ok());
        if nearest.is_some_and(|nearest| nearest.starts_with(&real)) {
            return Err(Failure::usage(format!(
                "cannot copy {}: the {what} is inside it",
                shell_path(source)
            )));
        }
    }
    Ok(())
}

impl Command {
    fn apply(self, files: &mut Remote) -> Result<(), Failure> {
        let mut progress = Progress::new("copied");
        let progress = &mut |bytes| progress.add(bytes);
        match self {
            Self::Ls { name, json, .. } => {
                let listed = list(files, &name).map_err(about(&name))?;
                if json {
                    return print_json(&listed);
                }
                listed.iter().for_each(Listed::print);
            }
            Self::Get { name, target, .. } if target.as_os_str() == STREAM => {
                fsserver::read_to(files, &name, io::stdout().lock())?;
            }
            Self::Get { name, target, .. } => fsserver::copy_out(files, &name, &target, progress)?,
            Self::Put { source, name, .. } if source.as_os_str() == STREAM => {
                fsserver::write_from(files, io::stdin().lock(), &name, progress)?;
            }
            Self::Put { source, mut name, .. } => {
                let is_folder = name.as_os_str().as_bytes().ends_with(b"/")
                    || files.resolve(&name, true).is_ok_and(|found| found.kind == Kind::Folder);
                name.extend(source.file_name().filter(|_| is_folder && !source.is_dir()));
                fsserver::copy_in(files, &source, &name, progress)?;
            }
            Self::Mv { name, new_name, .. } => {
                let (from, to) = (
                    files.locate(&name).map_err(about(&name))?,
                    files.locate(&new_name).map_err(about(&new_name))?,
                );
                let [from, to] = [from, to].map(|(folder, name)| (folder, name.into()));
                files
                    .call(Operation::Rename { from, to, replace: Replace::Allowed })
                    .map_err(about(&name))?;
            }
            Self::Rm { name, recursive: true, .. } => fsserver::remove_all(files, &name)?,
            Self::Rm { name, .. } => remove(files, &name).map_err(about(&name))?,
        }
        Ok(())
    }
}

fn list(files: &mut Remote, path: &Path) -> fsserver::Result<Vec<Listed>> {
    let found = files.resolve(path, true)?;
    if found.kind != Kind::Folder {
        return Ok(vec![Listed::new(
            files,
            path.file_name().unwrap_or_default().as_bytes(),
            &found,
        )?]);
    }
    let entries = files.entries(found.inode)?;
    let describe = |entry: fsserver::Entry| {
        let found = files.call(Operation::Attributes(entry.inode))?.attributes()?;
        Listed::new(files, &entry.name, &found)
    };
    entries.into_iter().map(describe).collect()
}

fn remove(files: &mut Remote, path: &Path) -> fsserver::Result<()> {
    let ((folder, name), found) = (files.locate(path)?, files.resolve(path, false)?);
    files
        .call(Operation::Remove {
            folder,
            name: name.into(),
            is_folder: found.kind == Kind::Folder,
        })
        .map(drop)
}

fn about(path: &Path) -> impl Fn(fsserver::Error) -> Failure {
    move |error| Failure::new(format!("{}: {error}", printable(&path.to_string_lossy())))
}

impl Listed {
    fn new(files: &mut Remote, name: &[u8], found: &Attributes) -> fsserver::Result<Self> {
        let target =
            (found.kind == Kind::Symlink).then(|| files.target(found.inode)).transpose()?;
        Ok(Self {
            name: String::from_utf8_lossy(name).into_owned(),
            kind: found.kind,
            mode: format!("{:04o}", found.permissions),
            uid: found.owner.uid,
            gid: found.owner.gid,
            links: found.links,
            size: found.size,
            modified: found.modified.seconds,
            target: target.map(|target| String::from_utf8_lossy(&target).into_owned()),
        })
    }

    fn print(&self) {
        let Self { name, mode, uid, gid, size, .. } = self;
        let suffix = match &self.target {
            Some(target) => format!(" -> {}", printable(target)),
            None => if self.kind == Kind::Folder { "/" } else { "" }.into(),
        };
        print(format!("{mode} {uid:>5} {gid:>5} {size:>12} {}{suffix}", printable(name)));
    }
}
