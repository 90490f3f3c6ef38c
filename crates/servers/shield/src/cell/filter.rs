//! What a program may ask of the kernel.
//!
//! A program that speaks TLS itself holds sockets of the host's network. So Landlock forbids it to
//! bind or connect any TCP socket, and seccomp sends those calls to the shield, which makes the
//! allowed ones for it. Nothing then depends on a check that the program could race.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use landlock::{AccessNet, Ruleset, RulesetAttr, RulesetStatus};
use libc::*;

use crate::context;

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(not(target_arch = "x86_64"))]
const ARCHITECTURE: u32 = 0xc000_00b7;

const ANSWERED: [c_long; 3] = [SYS_bind, SYS_connect, SYS_listen];
/// These hide their arguments from seccomp. Programs fall back on older calls.
const ABSENT: [c_long; 2] = [SYS_io_uring_setup, SYS_clone3];
/// These reach what no namespace divides.
#[rustfmt::skip]
const FORBIDDEN: [c_long; 8] = [
    SYS_add_key, SYS_keyctl, SYS_request_key, SYS_bpf, SYS_perf_event_open, SYS_syslog, SYS_setns,
    SYS_open_by_handle_at,
];
/// A call, one of its arguments, and a flag in it. Fast Open connects without `connect`.
const FORBIDDEN_FLAGS: [(c_long, u32, c_int); 5] = [
    (SYS_sendto, 3, MSG_FASTOPEN),
    (SYS_sendmsg, 2, MSG_FASTOPEN),
    (SYS_sendmmsg, 3, MSG_FASTOPEN),
    (SYS_clone, 0, CLONE_NEWUSER),
    (SYS_unshare, 0, CLONE_NEWUSER),
];
/// Not vsock, which leads from a virtual machine straight to its host.
const FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

/// Returns the descriptor on which the calls that the shield answers arrive.
#[allow(unsafe_code)]
pub(super) fn install(needs_landlock: bool) -> io::Result<OwnedFd> {
    rustix::thread::set_no_new_privs(true)?;
    let rules = Ruleset::default().handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp);
    let status = rules.and_then(Ruleset::create).and_then(|rules| rules.restrict_self());
    if needs_landlock && !status.is_ok_and(|status| status.ruleset == RulesetStatus::FullyEnforced)
    {
        return Err(io::Error::other(
            "passing a port through needs Landlock in Linux 6.7 or later; have the shield add TLS instead",
        ));
    }
    let mut filter = program();
    let len = filter.len().try_into().map_err(io::Error::other)?;
    let program = sock_fprog { len, filter: filter.as_mut_ptr() };
    // A signal must not abandon a call that the shield has begun to make.
    let flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: `program` points to its instructions for the whole call.
    match unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &raw const program) }
        .try_into()
    {
        // SAFETY: the kernel has just made this descriptor.
        Ok(descriptor @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        _ => Err(context("filter its system calls, which needs Linux 5.19")(
            io::Error::last_os_error(),
        )),
    }
}

/// Classic BPF over `seccomp_data`: the call at 0, the architecture at 4, and arguments from 16 on.
#[allow(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "all are small constants"
)]
fn program() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let unless = |test, value, skipped| step(BPF_JMP | test | BPF_K, value, 0, skipped);
    let give = |action| step(BPF_RET | BPF_K, action, 0, 0);
    let (fail, allow) =
        (|error: c_int| give(SECCOMP_RET_ERRNO | error as u32), give(SECCOMP_RET_ALLOW));

    let mut steps =
        vec![load(4), step(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0), fail(ENOSYS), load(0)];
    // The calls of x32 have other numbers.
    steps.extend([unless(BPF_JGE, 0x4000_0000, 1), fail(ENOSYS)]);
    for (calls, action) in [
        (&ANSWERED[..], give(SECCOMP_RET_USER_NOTIF)),
        (&ABSENT, fail(ENOSYS)),
        (&FORBIDDEN, fail(EPERM)),
    ] {
        steps.extend(calls.iter().flat_map(|&call| [unless(BPF_JEQ, call as u32, 1), action]));
    }
    for (call, argument, flag) in FORBIDDEN_FLAGS {
        steps.extend([unless(BPF_JEQ, call as u32, 4), load(16 + 8 * argument)]);
        steps.extend([unless(BPF_JSET, flag as u32, 1), fail(EPERM), allow]);
    }
    steps.extend([step(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket as u32, 1, 0), allow]);
    // Landlock does not cover multipath TCP. Go asks for it first, and then takes plain TCP.
    steps.extend([load(32), unless(BPF_JEQ, IPPROTO_MPTCP as u32, 1), fail(EPROTONOSUPPORT)]);
    steps.push(load(16));
    steps.extend(FAMILIES.iter().flat_map(|&family| [unless(BPF_JEQ, family as u32, 1), allow]));
    steps.push(fail(EAFNOSUPPORT));
    steps
}
