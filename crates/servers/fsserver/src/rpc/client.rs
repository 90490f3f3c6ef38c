//! The calling side, and paths.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use channel::{Client, Stream};
use rustix::io::Errno;
use tokio::runtime::Handle;

use super::{Answer, LIMIT, Operation};
use crate::{Attributes, Entry, Error, Kind, New, Owner, ROOT, Result};

/// A file system in this process, or at the other end of a link.
pub trait Files {
    fn call(&mut self, operation: Operation) -> Result<Answer>;

    /// Paths start at the volume's root, and no link leads out of it. `follow` says whether a
    /// symbolic link at the very end is followed.
    fn resolve(&mut self, path: &Path, follow: bool) -> Result<Attributes> {
        let root = self.call(Operation::Attributes(ROOT))?.attributes()?;
        let (mut here, mut links) = (root, 0);
        let mut ahead: Vec<_> = names(path.as_os_str().as_bytes()).rev().collect();
        while let Some(name) = ahead.pop() {
            let found = self
                .call(Operation::Lookup { folder: here.inode, name: name.into() })?
                .attributes()?;
            if found.kind != Kind::Symlink || (ahead.is_empty() && !follow) {
                here = found;
                continue;
            }
            links += 1;
            if links > MOST_LINKS {
                return Err(Errno::LOOP.into());
            }
            let target = self.target(found.inode)?;
            if target.starts_with(b"/") {
                here = root;
            }
            ahead.extend(names(&target).rev());
        }
        Ok(here)
    }

    /// The folder that a path is in, and its last name.
    fn locate(&mut self, path: &Path) -> Result<(u64, Vec<u8>)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.resolve(folder, true)?.inode, name.as_bytes().to_vec()))
    }

    /// As `mkdir -p`.
    fn make_folders(&mut self, path: &Path) -> Result<Attributes> {
        let mut last = self.resolve(Path::new("/"), true)?;
        for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            last = match (self.resolve(step, true), step.file_name()) {
                (Err(Error::Refused(Errno::NOENT)), Some(name)) => {
                    let owner = Owner::of_this_process();
                    let new = New { kind: Kind::Folder, permissions: 0o755, owner, device: 0 };
                    let (name, target) = (name.as_bytes().to_vec().into(), Vec::new().into());
                    self.call(Operation::Make { folder: last.inode, name, new, target })?
                        .attributes()?
                }
                (found, _) => found?,
            };
        }
        if last.kind == Kind::Folder { Ok(last) } else { Err(Errno::NOTDIR.into()) }
    }

    /// All of a folder but `.` and `..`, by name.
    fn entries(&mut self, folder: u64) -> Result<Vec<Entry>> {
        let mut all = Vec::<Entry>::new();
        loop {
            let after = all.last().map_or(0, |last| last.cookie);
            match self.call(Operation::List { folder, after })? {
                Answer::Entries(batch) if batch.is_empty() => break,
                Answer::Entries(batch) => all.extend(batch),
                _ => return Err(Errno::PROTO.into()),
            }
        }
        all.retain(|entry| Entry::is_name(&entry.name));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// Of a symbolic link.
    fn target(&mut self, inode: u64) -> Result<Vec<u8>> {
        self.call(Operation::Read { inode, offset: 0, length: crate::BLOCK })?.data()
    }
}

/// The fsserver at the other end of a link. Its calls block, so make them outside the runtime.
#[derive(Debug)]
pub struct Remote {
    client: Client,
    runtime: Handle,
}

/// Followed in one path, as on Linux.
const MOST_LINKS: usize = 40;
/// A sync may have a gigabyte to write.
const DEADLINE: Duration = Duration::from_secs(600);

impl Remote {
    /// The link runs on the present runtime.
    pub fn new(link: impl Stream) -> Self {
        Self { client: Client::new(link, LIMIT), runtime: Handle::current() }
    }
}

impl Files for Remote {
    fn call(&mut self, operation: Operation) -> Result<Answer> {
        let reply = self.runtime.block_on(self.client.call(&operation, DEADLINE));
        let reply =
            reply.map_err(|error| Error::Remote(Errno::IO, format!("fsserver: {error}")))?;
        reply.map_err(|(number, cause)| {
            let errno = Errno::from_raw_os_error(number.clamp(1, 4095));
            cause.map_or(Error::Refused(errno), |cause| Error::Remote(errno, cause))
        })
    }
}

impl Answer {
    pub fn attributes(self) -> Result<Attributes> {
        if let Self::Attributes(attributes) = self {
            Ok(attributes)
        } else {
            Err(Errno::PROTO.into())
        }
    }

    pub fn data(self) -> Result<Vec<u8>> {
        if let Self::Data(data) = self { Ok(data.into_vec()) } else { Err(Errno::PROTO.into()) }
    }
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = Vec<u8>> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}
