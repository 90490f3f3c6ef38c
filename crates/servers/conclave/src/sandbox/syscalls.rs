//! The system calls that a member may make. All others fail with `ENOSYS`, on which the C library
//! falls back to an older call where it has one.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use manifest::{Role, Sandbox};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_madvise, SYS_membarrier, SYS_mlock, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_msync,
    SYS_memfd_create, SYS_memfd_secret, SYS_munlock, SYS_munmap,
    // Threads, signals and time.
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_exit, SYS_exit_group, SYS_futex,
    SYS_gettimeofday, SYS_nanosleep, SYS_restart_syscall, SYS_rseq, SYS_rt_sigaction,
    SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity, SYS_sched_yield,
    SYS_set_robust_list, SYS_sigaltstack,
    // Facts about this process and machine.
    SYS_getcpu, SYS_getcwd, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getpid, SYS_getppid,
    SYS_getrandom, SYS_getrusage, SYS_gettid, SYS_getuid, SYS_sysinfo, SYS_uname,
    // Descriptors.
    SYS_close, SYS_dup, SYS_dup3, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
    SYS_epoll_pwait2, SYS_eventfd2, SYS_fcntl, SYS_lseek, SYS_pipe2, SYS_ppoll, SYS_pread64,
    SYS_preadv, SYS_preadv2, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read, SYS_readv,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_write, SYS_writev,
    // Files, which Landlock confines.
    SYS_faccessat, SYS_faccessat2, SYS_fallocate, SYS_fchmod, SYS_fdatasync, SYS_flock, SYS_fstat,
    SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_linkat, SYS_mkdirat, SYS_newfstatat,
    SYS_openat, SYS_openat2, SYS_readlinkat, SYS_renameat2, SYS_statfs, SYS_statx,
    SYS_unlinkat,
    // Sockets that it already has.
    SYS_accept, SYS_accept4, SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_recvfrom,
    SYS_recvmmsg, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_HERE: &[c_long] = &[
    SYS_access, SYS_dup2, SYS_epoll_wait, SYS_fadvise64, SYS_link, SYS_lstat, SYS_mkdir, SYS_open,
    SYS_poll, SYS_readlink, SYS_rename, SYS_renameat, SYS_rmdir, SYS_stat, SYS_time, SYS_unlink,
];

/// `renameat`, which the libc crate does not name here.
#[cfg(target_arch = "aarch64")]
const ALLOWED_HERE: &[c_long] = &[38];

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const ALLOWED_HERE: &[c_long] = &[];

/// Returns whether the kernel has seccomp.
pub(super) fn confine(role: Role, profile: Sandbox) -> io::Result<bool> {
    apply(|architecture| filter(role, profile, architecture))
}

/// seccomp does not see the calls that go through a ring of io_uring. So an fsserver makes its
/// rings, restricts each to one file, and calls this before it serves anyone.
pub fn forbid_new_rings() -> io::Result<()> {
    let rules = NEW_RINGS.map(|call| (call, Vec::new())).into();
    let refuse = SeccompAction::Errno(ENOSYS.cast_unsigned());
    apply(|it| SeccompFilter::new(rules, SeccompAction::Allow, refuse, it)?.try_into()).map(drop)
}

const NEW_RINGS: [c_long; 2] = [SYS_io_uring_setup, SYS_io_uring_register];

fn apply(filter: impl FnOnce(TargetArch) -> Result<BpfProgram, BackendError>) -> io::Result<bool> {
    let failed =
        |error: &dyn std::fmt::Display| io::Error::other(format!("seccomp failed: {error}"));
    let Ok(architecture) = std::env::consts::ARCH.try_into() else { return Ok(false) };
    let filter = filter(architecture).map_err(|error| failed(&error))?;
    match seccompiler::apply_filter_all_threads(&filter) {
        Ok(()) => Ok(true),
        Err(seccompiler::Error::Seccomp(error))
            if matches!(error.raw_os_error(), Some(ENOSYS | EINVAL)) =>
        {
            Ok(false)
        }
        Err(error) => Err(failed(&error)),
    }
}

fn filter(
    role: Role,
    profile: Sandbox,
    architecture: TargetArch,
) -> Result<BpfProgram, BackendError> {
    let always = |&call| (call, Vec::new());
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().chain(ALLOWED_HERE).map(always).collect();
    let int = |value: c_int| u64::from(value.cast_unsigned());
    let (thread, any) = (int(CLONE_THREAD), u64::from(u32::MAX));
    // Not TIOCSTI, which types into the operator's terminal.
    #[allow(clippy::unnecessary_cast, reason = "the type differs between C libraries")]
    let requests = [FIOCLEX, FIONBIO, FIONREAD, TCGETS, TIOCOUTQ].map(|request| request as u64);
    rules.extend([
        // Threads, and no processes. clone3 hides its flags from seccomp, so it is left out.
        (SYS_clone, one_of(0, thread, &[thread])?),
        (SYS_tgkill, one_of(0, any, &[std::process::id().into()])?),
        (SYS_prlimit64, one_of(0, any, &[0])?),
        (SYS_sched_setaffinity, one_of(0, any, &[0])?),
        // Not those that would undo the death signal or allow dumps.
        (SYS_prctl, one_of(0, any, &[PR_GET_DUMPABLE, PR_GET_NAME, PR_SET_NAME].map(int))?),
        (SYS_ioctl, one_of(1, any, &requests)?),
        // A datagram socket could send to any of the host's.
        (SYS_socketpair, one_of(1, 0xf, &[int(SOCK_STREAM)])?),
    ]);
    if profile == Sandbox::Networked {
        // No Unix sockets: behind those are the host's container engine and service manager.
        rules.insert(SYS_socket, one_of(0, any, &[AF_INET, AF_INET6].map(int))?);
        rules.extend([SYS_bind, SYS_connect].iter().map(always));
    }
    if role == Role::Fsserver {
        // Another filter can only take calls away.
        rules.extend(NEW_RINGS.iter().chain(&[SYS_io_uring_enter, SYS_seccomp]).map(always));
        rules.entry(SYS_prctl).or_default().extend(one_of(0, any, &[int(PR_SET_NO_NEW_PRIVS)])?);
    }
    let otherwise = SeccompAction::Errno(ENOSYS.cast_unsigned());
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, architecture)?.try_into()
}

/// Allows a call if the masked argument has one of these values.
fn one_of(argument: u8, mask: u64, values: &[u64]) -> Result<Vec<SeccompRule>, BackendError> {
    let rule = |&value| {
        let equal = SeccompCmpOp::MaskedEq(mask);
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            equal,
            value,
        )?])
    };
    values.iter().map(rule).collect()
}
