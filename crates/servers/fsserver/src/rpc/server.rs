//! The answering side.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use channel::{LinkError, Request, Stream};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::task::spawn_blocking;

use super::{Answer, Files, LARGEST_TRANSFER, LIMIT, Operation};
use crate::{Error, FileSystem, Result, Volume, narrow};

/// One link, and what it has to give back when it ends.
struct Caller {
    number: u64,
    volume: Volume,
    holds: Mutex<HashSet<u64>>,
}

const MOST_HOLDS: usize = 1 << 20;
/// Of entries in one answer.
const BATCH: usize = 1024;

impl Volume {
    /// Answers [`Operation`]s until the caller hangs up. Those in flight together have no order.
    pub async fn serve_calls(&self, link: impl Stream) -> Result<(), LinkError> {
        static CALLERS: AtomicU64 = AtomicU64::new(0);
        let number = CALLERS.fetch_add(1, Ordering::Relaxed);
        let caller = Arc::new(Caller { number, volume: self.clone(), holds: Mutex::default() });
        let answer = |request: Request| {
            let caller = caller.clone();
            request.answer(move |operation: Operation| async move {
                let answer = spawn_blocking(move || caller.answer(operation)).await;
                Ok(answer.map_err(|_| "the fsserver failed")?.map_err(|error| {
                    let cause = (!matches!(error, Error::Refused(_))).then(|| error.to_string());
                    (error.errno().raw_os_error(), cause)
                }))
            })
        };
        let ended = channel::serve(link, LIMIT, answer).await;
        _ = spawn_blocking(move || drop(caller)).await;
        ended
    }
}

impl Caller {
    fn answer(&self, operation: Operation) -> Result<Answer> {
        self.volume.with(|files| {
            let mut holds = self.holds.lock();
            match operation {
                Operation::Lock { inode, bytes, lock } => {
                    self.volume.locks().set(self.number, inode, bytes, lock)?;
                    Ok(Answer::Done)
                }
                Operation::Hold(inode) if holds.contains(&inode) => {
                    files.call(Operation::Attributes(inode))
                }
                Operation::Release(inode) if !holds.remove(&inode) => Err(Errno::BADF.into()),
                Operation::Hold(_) | Operation::MakeUnnamed { .. } => {
                    if holds.len() >= MOST_HOLDS {
                        return Err(Errno::MFILE.into());
                    }
                    let held = files.call(operation)?.attributes()?;
                    holds.insert(held.inode);
                    Ok(Answer::Attributes(held))
                }
                _ => files.call(operation),
            }
        })
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.volume.locks().release(self.number);
        for inode in self.holds.get_mut().drain() {
            _ = self.volume.with(|files| files.release(inode, 1));
        }
    }
}

/// With no link there is no other caller, so every lock is granted.
impl Files for FileSystem {
    fn call(&mut self, operation: Operation) -> Result<Answer> {
        use Operation as Op;
        let done = |()| Answer::Done;
        match operation {
            Op::Attributes(inode) => self.attributes(inode).map(Answer::Attributes),
            Op::Change(inode, change) => self.change(inode, &change).map(Answer::Attributes),
            Op::Lookup { folder, name } => self.lookup(folder, &name).map(Answer::Attributes),
            Op::List { folder, after } => {
                let mut entries = Vec::new();
                self.list(folder, after, |entry| {
                    entries.push(entry);
                    entries.len() < BATCH
                })?;
                Ok(Answer::Entries(entries))
            }
            Op::Make { folder, name, new, target } => {
                self.make(folder, &name, new, &target).map(Answer::Attributes)
            }
            Op::MakeUnnamed { folder, new } => {
                self.make_unnamed(folder, new).map(Answer::Attributes)
            }
            Op::Link { inode, folder, name } => {
                self.link(inode, folder, &name).map(Answer::Attributes)
            }
            Op::Remove { folder, name, is_folder } => {
                self.remove(folder, &name, is_folder).map(done)
            }
            Op::Rename { from, to, replace } => {
                self.rename((from.0, &from.1), (to.0, &to.1), replace).map(done)
            }
            Op::Read { length, .. } if length > LARGEST_TRANSFER => Err(Errno::MSGSIZE.into()),
            Op::Read { inode, offset, length } => {
                let mut data = vec![0; narrow(length)];
                let length = self.read(inode, offset, &mut data)?;
                data.truncate(length);
                Ok(Answer::Data(data.into()))
            }
            Op::Write { inode, offset, data } => {
                self.write(inode, offset, &data).map(Answer::Offset)
            }
            Op::Allocate { inode, offset, length, keep_size } => {
                self.allocate(inode, offset, length, keep_size).map(done)
            }
            Op::Punch { inode, offset, length } => self.punch(inode, offset, length).map(done),
            Op::NextData { inode, offset } => self.next_data(inode, offset).map(Answer::Stretch),
            Op::Hold(inode) => {
                self.attributes(inode).inspect(|_| self.hold(inode)).map(Answer::Attributes)
            }
            Op::Release(inode) => self.release(inode, 1).map(done),
            Op::Lock { .. } => Ok(Answer::Done),
            Op::Sync { only_data: true } => self.sync_data().map(done),
            Op::Sync { only_data: false } => self.sync().map(done),
            Op::Usage => Ok(Answer::Usage(self.usage())),
        }
    }
}
