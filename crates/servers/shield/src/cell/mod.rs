//! The programs' mount, PID, IPC and host-name namespaces.
//!
//! One thread enters them, and so does all that it starts: the reaper, which is process 1, and the
//! programs. They remain the shield's own children. When the shield ends, so does the reaper, and
//! the kernel then kills the rest.

pub(crate) mod entry;
mod filter;
mod layout;
mod root;
mod stage;
mod user;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, mpsc};

use channel::{Post, Sender};
use clock::Clock;
use entry::{Launch, Report};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, getegid, geteuid};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags, capabilities};
use secret::Digest;
use stage::Stage;
use startup::{Name, Plan, Program};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use crate::network::Network;
use crate::servers::KernelServers;
use crate::time::Offset;
use crate::{Settings, context};

pub(crate) struct Cell {
    thread: Thread,
    launches: BTreeMap<Name, Launch>,
    offset: Offset,
    reaper: Running,
    _lifeline: UnixStream,
}

/// A process of the cell.
pub(crate) struct Running {
    pid: Pid,
    /// Readable once it has ended. A pipe's reader is what Tokio offers for any such descriptor.
    handle: pipe::Receiver,
}

#[derive(Clone)]
struct Thread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

/// Without root, enters a user namespace in which this user stays who they are. Call it before any
/// thread starts.
pub fn gain_namespaces() -> io::Result<()> {
    if capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
        return Ok(());
    }
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let entered = unshare(UnshareFlags::NEWUSER).and_then(|()| {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
    });
    entered.map_err(context("make a user namespace, which running without root needs"))
}

/// The whole of `phoenix internal reaper`.
#[allow(unsafe_code)]
pub fn run_reaper() -> ExitCode {
    _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: ignoring a signal installs no handler. With this one, the kernel reaps the orphans.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    _ = io::copy(&mut io::stdin(), &mut io::sink());
    ExitCode::SUCCESS
}

impl Cell {
    pub(crate) async fn build(
        network: &Network,
        plan: Arc<Plan>,
        settings: Settings,
        files: (File, Digest),
        servers: &KernelServers,
        clock: Clock,
    ) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        network.start_thread("cell", move || queue.into_iter().for_each(|job| job())).await?;
        let (thread, name) = (Thread(jobs), plan.name.clone());
        let (lifeline, theirs) = UnixStream::pair()?;
        thread.run(move || enter(&name).map_err(context("make the programs' namespaces"))).await?;
        let reaper = thread.spawn("reaper", theirs).await?;

        let mut stage = thread.run(move || Stage::set(plan, settings, files, &clock)).await?;
        for (volume, owner, device) in stage.devices.drain(..) {
            let doing = format!("open the volume {}", volume.name);
            servers.serve_volume(volume, owner, device).await.map_err(context(doing))?;
        }
        for (member, user, listener) in std::mem::take(&mut stage.keyservers) {
            let stubs = servers.serve_keys(member.clone(), user, listener).await?;
            stage.add_stubs(&member, stubs);
        }
        let (launches, offset) = thread.run(move || stage.finish()).await?;
        Ok(Self { thread, launches, offset, reaper, _lifeline: lifeline })
    }

    pub(crate) fn offset(&self) -> Offset {
        self.offset
    }

    pub(crate) fn owner_of(&self, member: &Name) -> (u32, u32) {
        self.launches[member].user.ids()
    }

    /// Returns once the program itself runs, with the descriptor on which its socket calls arrive.
    pub(crate) async fn start(
        &self,
        program: &Program,
        streams: [BorrowedFd<'_>; 3],
        needs_landlock: bool,
    ) -> io::Result<(Running, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (running, post) =
            (self.thread.spawn("program", theirs).await?, Post::new(ours, Sender::Peer)?);
        post.send(&(&self.launches[&program.name], needs_landlock), &streams).await?;
        let mut calls = None;
        loop {
            let cause = match (post.receive().await, calls.take()) {
                (Ok((Report::Confined, mut enclosed)), _) => {
                    calls = enclosed.pop();
                    continue;
                }
                (Ok((Report::Failed(cause), _)), _) => cause,
                // The socket closes when the program takes the process over.
                (Err(_), Some(calls)) => return Ok((running, calls)),
                (Err(error), None) => error.to_string(),
            };
            running.signal(Signal::KILL);
            _ = running.wait().await;
            return Err(io::Error::other(format!("{}: {cause}", program.name)));
        }
    }

    /// Kills what is left, and returns once all that it wrote is on the host's disk.
    pub(crate) async fn close(&self, servers: &KernelServers) -> io::Result<()> {
        self.reaper.signal(Signal::KILL);
        // Process 1 is the last to go, and only after the shield has reaped its own children.
        let reap_all = || {
            while rustix::process::wait(rustix::process::WaitOptions::empty()).is_ok() {}
            Ok(())
        };
        self.thread.run(reap_all).await?;
        let mounts: Vec<_> = self.launches.values().flat_map(Launch::encrypted).collect();
        self.thread.run(move || stage::unmount(mounts)).await?;
        servers.close_volumes().await
    }
}

fn enter(name: &str) -> io::Result<()> {
    use UnshareFlags as New;
    unshare(New::FS | New::NEWNS | New::NEWPID | New::NEWIPC | New::NEWUTS)?;
    use rustix::mount::MountPropagationFlags as Propagation;
    rustix::mount::mount_change("/", Propagation::PRIVATE | Propagation::REC)?;
    rustix::system::sethostname(name.as_bytes())?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if geteuid().is_root() {
        return Ok(());
    }
    // Any other user would lose them in starting the process that sets a program up.
    let sets = capabilities(None)?;
    rustix::thread::set_capabilities(None, CapabilitySets { inheritable: sets.permitted, ..sets })?;
    let raise = |(_, one)| rustix::thread::configure_capability_in_ambient_set(one, true);
    Ok(sets.permitted.iter_names().try_for_each(raise)?)
}

#[allow(unsafe_code)]
pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only a table of descriptors that is no longer shared could mislead other threads.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

impl Thread {
    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, done) = oneshot::channel();
        _ = self.0.send(Box::new(move || drop(reply.send(job()))));
        done.await.map_err(|_| io::Error::other("the cell's thread has ended"))?
    }

    /// Runs `phoenix internal KIND` with `socket` as its standard input.
    async fn spawn(&self, kind: &'static str, socket: UnixStream) -> io::Result<Running> {
        let spawned = self.run(move || {
            let mut command = Command::new("/proc/self/exe");
            command.arg0("phoenix").args(["internal", kind]).env_clear().current_dir("/");
            command.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        });
        let pid = Pid::from_child(&spawned.await.map_err(context(format!("start the {kind}")))?);
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Running { pid, handle: pipe::Receiver::from_owned_fd_unchecked(handle)? })
    }
}

impl Running {
    pub(crate) fn signal(&self, signal: Signal) {
        _ = rustix::process::pidfd_send_signal(&self.handle, signal);
    }

    /// Its status, as a shell gives it. The rest of its process group is killed.
    pub(crate) async fn wait(&self) -> io::Result<u8> {
        self.handle.ready(Interest::READABLE).await?;
        // Until it is reaped, its number cannot pass to another process.
        _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        let ended = rustix::process::waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED)?;
        let status =
            ended.and_then(|it| it.exit_status().or(it.terminating_signal().map(|n| 128 + n)));
        Ok(status.and_then(|status| status.try_into().ok()).unwrap_or(u8::MAX))
    }
}
