//! The answer to each of the kernel's requests.
//!
//! `lseek` has none. The kernel would ask for holes without first sending the writes that it holds
//! back, and `cp` would skip their data. Left to itself it reports no holes, which is always safe.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FallocateFlags, FileAttr, FileHandle, FileType, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, Notifier, OpenFlags, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;

use crate::{Attributes, Change, Entry, FileSystem, Kind, New, Owner, Replace, Stamp, Volume};

pub(super) struct Requests {
    volume: Volume,
    /// Whether the kernel can open files, and folders, without asking.
    opens_alone: [bool; 2],
    /// The files for which a write that the kernel had held back has failed.
    failed: Mutex<HashMap<INodeNo, Errno>>,
    notifier: Arc<OnceLock<Notifier>>,
}

const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);
const LARGEST_REQUEST: u32 = 1 << 20;
const BLOCK: u32 = 4096;
const NO_HANDLE: FileHandle = FileHandle(0);

thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// Sends the error, and leaves the handler.
macro_rules! or_fail {
    ($reply:ident, $outcome:expr) => {
        match $outcome {
            Ok(value) => value,
            Err(errno) => return $reply.error(errno),
        }
    };
}

impl Requests {
    pub(super) fn new(volume: Volume, notifier: Arc<OnceLock<Notifier>>) -> Self {
        Self { volume, opens_alone: [false; 2], failed: Mutex::default(), notifier }
    }

    fn with<T>(&self, work: impl FnOnce(&mut FileSystem) -> crate::Result<T>) -> Result<T, Errno> {
        self.volume.with(work).map_err(|error| Errno::from_i32(error.errno().raw_os_error()))
    }

    fn done(&self, reply: ReplyEmpty, work: impl FnOnce(&mut FileSystem) -> crate::Result<()>) {
        or_fail!(reply, self.with(work));
        reply.ok();
    }

    /// The kernel holds each inode that it is told of, until it says `forget`.
    fn held(
        &self,
        work: impl FnOnce(&mut FileSystem) -> crate::Result<Attributes>,
    ) -> Result<FileAttr, Errno> {
        self.with(|files| work(files).inspect(|found| files.hold(found.inode))).map(convert)
    }

    fn make(&self, folder: INodeNo, name: &OsStr, new: New, target: &[u8], reply: ReplyEntry) {
        let made =
            or_fail!(reply, self.held(|files| files.make(folder.0, name.as_bytes(), new, target)));
        reply.entry(&FOREVER, &made, Generation(0));
    }

    fn send(&self, inode: INodeNo, offset: u64, size: u32, reply: ReplyData) {
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(size as usize), 0);
            let into = &mut buffer[..size as usize];
            let length = or_fail!(reply, self.with(|files| files.read(inode.0, offset, into)));
            reply.data(&buffer[..length]);
        });
    }

    fn sync(&self, inode: INodeNo, only_data: bool, reply: ReplyEmpty) {
        self.failed.lock().remove(&inode);
        self.done(reply, if only_data { FileSystem::sync_data } else { FileSystem::sync });
    }
}

#[rustfmt::skip]
impl fuser::Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let offered = config.capabilities();
        let wanted = InitFlags::FUSE_WRITEBACK_CACHE | InitFlags::FUSE_CACHE_SYMLINKS | InitFlags::FUSE_ASYNC_DIO;
        _ = config.add_capabilities(wanted & offered);
        _ = config.set_max_write(LARGEST_REQUEST);
        self.opens_alone = [InitFlags::FUSE_NO_OPEN_SUPPORT, InitFlags::FUSE_NO_OPENDIR_SUPPORT]
            .map(|flag| offered.contains(flag));
        Ok(())
    }

    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = match self.held(|files| files.lookup(folder.0, name.as_bytes())) {
            // Inode 0 lets the kernel remember that there is no such name.
            Err(errno) if errno == Errno::ENOENT => NOTHING,
            found => or_fail!(reply, found),
        };
        reply.entry(&FOREVER, &found, Generation(0));
    }

    fn forget(&self, _: &Request, inode: INodeNo, times: u64) {
        self.failed.lock().remove(&inode);
        _ = self.with(|files| files.release(inode.0, times));
    }

    /// `write` asks this with its handle when the attributes are stale, and `stat` never sends one.
    /// So a writer hears of a failure before `close`, and does not write to a full volume for ever.
    fn getattr(&self, _: &Request, inode: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        if let Some(errno) = handle.and_then(|_| self.failed.lock().remove(&inode)) {
            return reply.error(errno);
        }
        let attributes = or_fail!(reply, self.with(|files| files.attributes(inode.0)));
        reply.attr(&FOREVER, &convert(attributes));
    }

    fn setattr(
        &self, _: &Request, inode: INodeNo, permissions: Option<u32>, uid: Option<u32>,
        gid: Option<u32>, size: Option<u64>, accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>, changed: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>,
        _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        let [accessed, modified] = [accessed, modified].map(|time| time.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time.into(),
            TimeOrNow::Now => Stamp::now(),
        }));
        // This comes with `close` and `truncate`, after which no writer needs telling.
        self.failed.lock().remove(&inode);
        let change = Change { permissions, uid, gid, size, accessed, modified, changed: changed.map(Into::into) };
        let attributes = or_fail!(reply, self.with(|files| files.change(inode.0, &change)));
        reply.attr(&FOREVER, &convert(attributes));
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        self.send(inode, 0, BLOCK - 1, reply);
    }

    fn mknod(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, device: u32,
        owner: fuser::Owner, reply: ReplyEntry,
    ) {
        let kind = or_fail!(reply, Kind::of_mode(mode).ok_or(Errno::EINVAL));
        self.make(folder, name, New { device, ..new(kind, mode, owner) }, &[], reply);
    }

    fn mkdir(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        self.make(folder, name, new(Kind::Folder, mode, owner), &[], reply);
    }

    fn symlink(
        &self, _: &Request, folder: INodeNo, name: &OsStr, target: &Path, owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        self.make(folder, name, new(Kind::Symlink, 0o777, owner), target.as_os_str().as_bytes(), reply);
    }

    fn create(
        &self, _: &Request, folder: INodeNo, name: &OsStr, mode: u32, _: u32, _: i32, _: bool,
        owner: fuser::Owner, reply: ReplyCreate,
    ) {
        let new = new(Kind::File, mode, owner);
        let made = or_fail!(reply, self.held(|files| files.make(folder.0, name.as_bytes(), new, &[])));
        reply.created(&FOREVER, &made, Generation(0), NO_HANDLE, FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn tmpfile(
        &self, _: &Request, folder: INodeNo, mode: u32, _: u32, _: i32, _: bool,
        owner: fuser::Owner, reply: ReplyCreate,
    ) {
        let made = or_fail!(reply, self.with(|files| files.make_unnamed(folder.0, new(Kind::File, mode, owner))));
        // The kernel takes away one link.
        let made = FileAttr { nlink: 1, ..convert(made) };
        reply.created(&FOREVER, &made, Generation(0), NO_HANDLE, FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn link(&self, _: &Request, inode: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let linked = or_fail!(reply, self.held(|files| files.link(inode.0, folder.0, name.as_bytes())));
        reply.entry(&FOREVER, &linked, Generation(0));
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.done(reply, |files| files.remove(folder.0, name.as_bytes(), false));
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.done(reply, |files| files.remove(folder.0, name.as_bytes(), true));
    }

    fn rename(
        &self, _: &Request, from: INodeNo, name: &OsStr, to: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<fuser::Owner>, reply: ReplyEmpty,
    ) {
        let replace = match flags.bits() {
            0 => Replace::Allowed,
            libc::RENAME_NOREPLACE => Replace::Refused,
            libc::RENAME_EXCHANGE => Replace::Exchange,
            _ => return reply.error(Errno::EINVAL),
        };
        self.done(reply, |files| files.rename((from.0, name.as_bytes()), (to.0, new_name.as_bytes()), replace));
    }

    /// After `ENOSYS` the kernel no longer asks, and keeps its cache.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        if self.opens_alone[0] {
            return reply.error(Errno::ENOSYS);
        }
        reply.opened(NO_HANDLE, FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.opens_alone[1] {
            return reply.error(Errno::ENOSYS);
        }
        reply.opened(NO_HANDLE, FopenFlags::empty());
    }

    fn read(
        &self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        self.send(inode, offset, size, reply);
    }

    fn write(
        &self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, data: &[u8],
        flags: WriteFlags, _: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let written = self.with(|files| files.write(inode.0, Some(offset), data));
        if let (Err(errno), true) = (&written, flags.contains(WriteFlags::FUSE_WRITE_CACHE)) {
            self.failed.lock().insert(inode, *errno);
            // A negative offset leaves the pages alone, which the kernel has locked.
            _ = self.notifier.get().map(|kernel| kernel.inval_inode(inode, -1, 0));
        }
        or_fail!(reply, written);
        reply.written(data.len().try_into().unwrap_or(u32::MAX));
    }

    fn fallocate(
        &self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = FallocateFlags::from_bits_retain(mode);
        if !FallocateFlags::all().contains(mode) {
            return reply.error(Errno::EOPNOTSUPP);
        }
        self.done(reply, |files| {
            if mode.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE) {
                files.punch(inode.0, offset, length)?;
            }
            if mode.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
                return Ok(());
            }
            files.allocate(inode.0, offset, length, mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE))
        });
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, only_data: bool, reply: ReplyEmpty) {
        self.sync(inode, only_data, reply);
    }

    fn fsyncdir(&self, _: &Request, inode: INodeNo, _: FileHandle, only_data: bool, reply: ReplyEmpty) {
        self.sync(inode, only_data, reply);
    }

    fn syncfs(&self, _: &Request, inode: INodeNo, reply: ReplyEmpty) {
        self.sync(inode, false, reply);
    }

    fn readdir(&self, _: &Request, folder: INodeNo, _: FileHandle, after: u64, mut reply: ReplyDirectory) {
        let add = |Entry { name, inode, kind, cookie }| {
            !reply.add(INodeNo(inode), cookie, file_type(kind), OsStr::from_bytes(&name))
        };
        or_fail!(reply, self.with(|files| files.list(folder.0, after, add)));
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let usage = or_fail!(reply, self.with(|files| Ok(files.usage())));
        // Inodes have no table of their own. About this many empty files fit in a block.
        let [inodes, free_inodes] = [usage.blocks, usage.available].map(|blocks| blocks * 16);
        reply.statfs(usage.blocks, usage.free, usage.available, inodes, free_inodes, BLOCK, 255, BLOCK);
    }
}

fn new(kind: Kind, permissions: u32, fuser::Owner { uid, gid }: fuser::Owner) -> New {
    New { kind, permissions, owner: Owner { uid, gid }, device: 0 }
}

const NOTHING: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: BLOCK,
    flags: 0,
};

fn convert(attributes: Attributes) -> FileAttr {
    FileAttr {
        ino: INodeNo(attributes.inode),
        size: attributes.size,
        blocks: attributes.blocks * (crate::BLOCK / 512),
        atime: attributes.accessed.into(),
        mtime: attributes.modified.into(),
        ctime: attributes.changed.into(),
        kind: file_type(attributes.kind),
        perm: attributes.permissions,
        nlink: attributes.links,
        uid: attributes.owner.uid,
        gid: attributes.owner.gid,
        rdev: attributes.device,
        ..NOTHING
    }
}

fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Folder => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Pipe => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
        Kind::CharacterDevice => FileType::CharDevice,
        Kind::BlockDevice => FileType::BlockDevice,
    }
}
