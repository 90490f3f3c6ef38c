// Runs a program with only the system calls that Gramine has. The others fail as they do there.
// The list follows libos_table.c and net/ip.c in Gramine's source, less what starts a process.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define HAS(call) UNLESS(SYS_##call, 1), ALLOW
// These three leave the call's number loaded.
#define HAS_WITH(call, n, value) UNLESS(SYS_##call, 4), LOAD(args[n]), UNLESS(value, 1), ALLOW, LOAD(nr)
#define HAS_OPTION(level, name) \
    UNLESS(SYS_setsockopt, 6), LOAD(args[1]), UNLESS(level, 3), LOAD(args[2]), UNLESS(name, 1), ALLOW, LOAD(nr)
#define ELSE(call, error) UNLESS(SYS_##call, 1), FAIL(error)

static struct sock_filter filter[] = {
    LOAD(nr),
    HAS(accept), HAS(accept4), HAS(access), HAS(arch_prctl), HAS(bind), HAS(brk), HAS(chmod),
    HAS(clock_getres), HAS(clock_gettime), HAS(clock_nanosleep), HAS(close), HAS(connect), HAS(dup),
    HAS(dup2), HAS(dup3), HAS(epoll_create1), HAS(epoll_ctl), HAS(epoll_pwait), HAS(epoll_wait),
    HAS(eventfd2), HAS(execve), HAS(exit), HAS(exit_group), HAS(faccessat), HAS(fadvise64),
    HAS(fallocate), HAS(fchmod), HAS(fdatasync), HAS(fstat), HAS(fstatfs), HAS(fsync), HAS(ftruncate),
    HAS(futex), HAS(getcpu), HAS(getcwd), HAS(getdents64), HAS(getegid), HAS(geteuid), HAS(getgid),
    HAS(getpeername), HAS(getpid), HAS(getrandom), HAS(getrlimit), HAS(getsockname), HAS(getsockopt),
    HAS(gettid), HAS(gettimeofday), HAS(getuid), HAS(listen), HAS(lseek), HAS(lstat), HAS(madvise),
    HAS(mkdir), HAS(mkdirat), HAS(mmap), HAS(mprotect), HAS(munmap), HAS(nanosleep), HAS(newfstatat),
    HAS(open), HAS(openat), HAS(pipe2), HAS(poll), HAS(ppoll), HAS(pread64), HAS(prlimit64),
    HAS(pwrite64), HAS(read), HAS(readlink), HAS(readlinkat), HAS(readv), HAS(recvfrom), HAS(recvmsg),
    HAS(rename), HAS(renameat), HAS(rmdir), HAS(rt_sigaction), HAS(rt_sigprocmask), HAS(rt_sigreturn),
    HAS(sched_getaffinity), HAS(sched_yield), HAS(sendmmsg), HAS(sendto), HAS(set_robust_list),
    HAS(set_tid_address), HAS(shutdown), HAS(sigaltstack), HAS(socketpair), HAS(stat), HAS(statfs),
    HAS(sysinfo), HAS(tgkill), HAS(time), HAS(uname), HAS(unlink), HAS(unlinkat), HAS(write),
    HAS(writev),
    // Gramine has sendmsg too, but passes no descriptors in it, which a filter cannot see.
    HAS_WITH(socket, 0, AF_INET), HAS_WITH(socket, 0, AF_INET6), ELSE(socket, EAFNOSUPPORT),
    HAS_OPTION(SOL_SOCKET, SO_REUSEADDR), HAS_OPTION(SOL_SOCKET, SO_RCVTIMEO),
    HAS_OPTION(SOL_SOCKET, SO_SNDTIMEO), HAS_OPTION(IPPROTO_TCP, TCP_NODELAY),
    HAS_OPTION(IPPROTO_IP, IP_RECVERR), HAS_OPTION(IPPROTO_IPV6, IPV6_RECVERR),
    HAS_OPTION(IPPROTO_IPV6, IPV6_V6ONLY), ELSE(setsockopt, ENOPROTOOPT),
    HAS_WITH(fcntl, 1, F_DUPFD_CLOEXEC), HAS_WITH(fcntl, 1, F_GETFD), HAS_WITH(fcntl, 1, F_SETFD),
    HAS_WITH(fcntl, 1, F_GETFL), HAS_WITH(fcntl, 1, F_SETFL), ELSE(fcntl, EINVAL),
    HAS_WITH(ioctl, 1, FIONBIO), HAS_WITH(ioctl, 1, FIONREAD), HAS_WITH(ioctl, 1, FIOCLEX),
    UNLESS(SYS_clone, 3), LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_THREAD, 0, 1), ALLOW,
    FAIL(ENOSYS),
};

int main(int count, char **arguments) {
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (count > 1 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
        !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        execv(arguments[1], arguments + 1);
    perror("lacking");
    return 127;
}
