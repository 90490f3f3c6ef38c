// A host that lies about time and chance to one process and to all that it starts.
// host.rs builds it with DIALS set to the path of a file that holds the struct below.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { OTHER, PROVISIONER, KEYSERVER, EDGE };

static volatile struct {
    int64_t seconds_back, frozen, fixed_random, no_jitter;
    // How often each kind of process was lied to.
    int64_t clock_lies[4], random_lies[4];
} *dials;

static int role;
static char preload[4096];
static int (*real_clock_gettime)(clockid_t, struct timespec *);
static long (*real_syscall)(long, ...);

// This runs before a member enters its sandbox.
__attribute__((constructor)) static void start(int count, char **arguments) {
    const char *last = arguments[count - 1];
    role = !strcmp(last, "provisioner") ? PROVISIONER
           : !strcmp(last, "keyserver") ? KEYSERVER
           : !strcmp(last, "edge")      ? EDGE
                                        : OTHER;
    snprintf(preload, sizeof preload, "LD_PRELOAD=%s", getenv("LD_PRELOAD"));
    real_clock_gettime = REAL(clock_gettime);
    real_syscall = REAL(syscall);
    int file = open(DIALS, O_RDWR);
    dials = mmap(NULL, sizeof *dials, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (dials == MAP_FAILED) abort();
    close(file);
}

// Phoenix gives its children no environment, so the host has to put this back.
int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[], char *const _[]) {
    return REAL(posix_spawnp)(pid, file, actions, attributes, arguments, (char *[]){preload, NULL});
}

int execvp(const char *file, char *const arguments[]) {
    return execvpe(file, arguments, (char *[]){preload, NULL});
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    static __thread struct timespec last[2];
    int failed = real_clock_gettime(clock, time);
    if (failed || (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC)) return failed;
    if (clock == CLOCK_REALTIME) time->tv_sec -= dials->seconds_back;
    if (dials->frozen && last[clock].tv_sec) *time = last[clock];
    last[clock] = *time;
    if (dials->frozen || dials->seconds_back) dials->clock_lies[role]++;
    return 0;
}

static long draw(void *bytes, size_t length, unsigned flags) {
    if (!dials->fixed_random) return real_syscall(SYS_getrandom, bytes, length, flags);
    memset(bytes, 0, length);
    // Rust's hash tables take 16 bytes. AWS-LC takes more.
    if (length > 16) dials->random_lies[role]++;
    return length;
}

ssize_t getrandom(void *bytes, size_t length, unsigned flags) { return draw(bytes, length, flags); }

int getentropy(void *bytes, size_t length) { return draw(bytes, length, 0) < 0 ? -1 : 0; }

long syscall(long number, ...) {
    long a[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    if (number == SYS_getrandom) return draw((void *)a[0], a[1], a[2]);
    return real_syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

// AWS-LC takes no CPU jitter on a machine that has this device.
static const char *disguise(const char *path) {
    return !strcmp(path, "/dev/sysgenid") && dials->no_jitter ? DIALS : path;
}

int lying_stat(const char *path, void *facts) __asm__("stat");
int lying_stat(const char *path, void *facts) {
    return real_syscall(SYS_newfstatat, AT_FDCWD, disguise(path), facts, 0);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    int is_random = !strcmp(path, "/dev/urandom") || !strcmp(path, "/dev/random");
    if (is_random && dials->fixed_random) path = "/dev/zero";
    return real_syscall(SYS_openat, AT_FDCWD, disguise(path), flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));
