//! The kernel's side: file systems, drivers, what is switched off, and the end.

use std::fs::{self, File};
use std::io;
use std::time::{Duration, Instant};

use notation::log;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::system::{self, RebootCommand};

use crate::{context, layout};

pub(crate) const INERT: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
/// The kernel's own ceiling, `fs.nr_open`.
const OPEN_FILES: u64 = 1 << 20;
/// `MODULE_INIT_COMPRESSED_FILE`.
const COMPRESSED: i32 = 4;
/// For a device to appear once its driver is loaded.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn mount_all() -> io::Result<()> {
    // The kernel's first root cannot be pivoted away from, which a shield must do. A copy of it can.
    mount::mount_bind("/", "/mnt").map_err(context("copy the root"))?;
    process::chdir("/mnt")?;
    mount::mount_move(".", "/").map_err(context("move the root"))?;
    process::chroot(".")?;
    process::chdir("/")?;
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
    mount::mount_remount("/", read_only, "").map_err(context("make the root read-only"))?;
    for (kind, folder, flags) in [
        ("devtmpfs", "/dev", MountFlags::NOSUID | MountFlags::NOEXEC),
        ("proc", "/proc", INERT),
        ("sysfs", "/sys", INERT),
        ("tmpfs", "/run", INERT),
    ] {
        mount::mount(kind, folder, kind, flags, None)
            .map_err(context(format!("mount {folder}")))?;
    }
    // Nothing ever reads the console.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let files = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
    Ok(process::setrlimit(Resource::Nofile, files)?)
}

/// In the order of their names. One that needs a later one succeeds in a later round.
pub(crate) fn load_modules() -> io::Result<()> {
    let entries = fs::read_dir(layout::MODULES)?.map(|entry| Ok(entry?.path()));
    let mut left = entries.collect::<io::Result<Vec<_>>>()?;
    left.sort();
    loop {
        let mut failed = Vec::new();
        for path in &left {
            let flags = if path.extension().is_some_and(|it| it == "ko") { 0 } else { COMPRESSED };
            match system::finit_module(File::open(path)?, c"", flags) {
                // Each platform's driver says this on every other platform.
                Ok(()) | Err(Errno::NODEV | Errno::EXIST) => {}
                Err(error) => failed.push((path.clone(), error)),
            }
        }
        if failed.is_empty() || failed.len() == left.len() {
            failed.iter().for_each(|(path, e)| log(format!("cannot load {}: {e}", path.display())));
            break;
        }
        left = failed.into_iter().map(|(path, _)| path).collect();
    }
    // Only TDX and SEV-SNP need it, and their driver says so if it is missing.
    _ = mount::mount("configfs", "/sys/kernel/config", "configfs", INERT, None);
    Ok(())
}

/// Nobody can log in to look, so it logs what the kernel then says.
pub(crate) fn lock_down() -> io::Result<()> {
    let mut shown = Vec::new();
    for (name, value) in [
        ("modules_disabled", "1"),
        ("kexec_load_disabled", "1"),
        // The host can send a break on the serial line, or raise an interrupt, and the kernel
        // would answer with the registers of whatever ran.
        ("sysrq", "0"),
        ("printk", "0"),
    ] {
        // A kernel that was built without the feature has no such file.
        let path = format!("/proc/sys/kernel/{name}");
        if fs::exists(&path)? {
            fs::write(&path, value).map_err(context(format!("set kernel.{name}")))?;
            let values = fs::read_to_string(&path)?;
            shown.push(format!("{name}={}", values.split_whitespace().next().unwrap_or_default()));
        }
    }
    log(format!("the kernel has {}", shown.join(" ")));
    Ok(())
}

/// Polls until `find` has a value. `missing` is the error if it never does.
pub(crate) fn await_device<T>(
    missing: &str,
    mut find: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match find()? {
            Some(found) => return Ok(found),
            None if start.elapsed() > PATIENCE => return Err(io::Error::other(missing)),
            None => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

#[allow(unsafe_code)]
pub(crate) fn power_off() -> ! {
    // As a group, process 1 stands for every other process.
    _ = process::kill_process_group(Pid::INIT, Signal::KILL);
    while process::wait(WaitOptions::empty()).is_ok() {}
    rustix::fs::sync();
    _ = mount::unmount(layout::STATE, UnmountFlags::empty());
    // SAFETY: it takes no pointer, and only waits until the console has sent the last lines.
    unsafe { libc::tcdrain(libc::STDERR_FILENO) };
    _ = system::reboot(RebootCommand::PowerOff);
    // The kernel stops when process 1 does.
    std::process::exit(1)
}
