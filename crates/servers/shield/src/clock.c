/* Preloaded into every program of a conclave. Reading the clock makes no system call, so this is
 * the only place where the date can be put right: it is the monotonic clock plus an offset that the
 * shield keeps within signed time. Deadlines are moved back onto the kernel's clock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

/* Before glibc 2.34, only programs that link libdl have it. */
#pragma weak dlsym

#define BILLION INT64_C(1000000000)
/* A condition variable hides its clock, but no machine has been up for twenty years. */
#define EARLIEST_DATE (20 * 365 * 86400)

static const volatile int64_t *offset;
static int (*quick_clock)(clockid_t, struct timespec *);

static int kernels_clock(clockid_t id, struct timespec *now) {
    return quick_clock ? quick_clock(id, now) : (int)syscall(SYS_clock_gettime, id, now);
}

static int64_t kernels(clockid_t id) {
    struct timespec now = {0, 0};
    kernels_clock(id, &now);
    return now.tv_sec * BILLION + now.tv_nsec;
}

/* An allocator may ask for the time before any constructor has run, so this allocates nothing. */
static int64_t trusted(void) {
    if (!offset) {
        long file = syscall(SYS_openat, AT_FDCWD, "/.phoenix/clock", O_RDONLY | O_CLOEXEC);
        long page = syscall(SYS_mmap, 0L, 8L, (long)PROT_READ, (long)MAP_SHARED, file, 0L);
        syscall(SYS_close, file);
        if (page == -1) _exit(127);
        offset = (const volatile int64_t *)page;
    }
    return kernels(CLOCK_MONOTONIC) + *offset;
}

__attribute__((constructor)) static void start(void) {
    trusted();
    if (dlsym) quick_clock = dlsym(RTLD_NEXT, "clock_gettime");
}

int clock_gettime(clockid_t id, struct timespec *now) {
    if (id != CLOCK_REALTIME && id != CLOCK_REALTIME_COARSE) return kernels_clock(id, now);
    int64_t date = trusted();
    *now = (struct timespec){date / BILLION, date % BILLION};
    return 0;
}

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    int64_t date = trusted();
    *now = (struct timeval){date / BILLION, date % BILLION / 1000};
    if (zone) *(struct timezone *)zone = (struct timezone){0, 0};
    return 0;
}

time_t time(time_t *now) {
    time_t seconds = trusted() / BILLION;
    if (now) *now = seconds;
    return seconds;
}

int timespec_get(struct timespec *now, int base) {
    return base == TIME_UTC && clock_gettime(CLOCK_REALTIME, now) == 0 ? base : 0;
}

static struct timespec for_the_kernel(const struct timespec *deadline) {
    struct timespec moved = *deadline;
    if (moved.tv_sec < EARLIEST_DATE || moved.tv_sec > INT64_MAX / BILLION / 2) return moved;
    int64_t date = moved.tv_sec * BILLION + moved.tv_nsec - trusted() + kernels(CLOCK_REALTIME);
    return date < 0 ? (struct timespec){0, 0} : (struct timespec){date / BILLION, date % BILLION};
}

/* Defines `name`, whose deadline is `until`, as the C library's own with the deadline moved. */
#define MOVED(name, parameters, ...)                     \
    int name parameters {                                \
        static int(*next) parameters;                    \
        if (!next) next = dlsym(RTLD_NEXT, #name);       \
        struct timespec moved = for_the_kernel(until);   \
        return next(__VA_ARGS__);                        \
    }

typedef const struct timespec *deadline;
MOVED(pthread_cond_timedwait, (pthread_cond_t *c, pthread_mutex_t *m, deadline until), c, m, &moved)
MOVED(pthread_cond_clockwait, (pthread_cond_t *c, pthread_mutex_t *m, clockid_t id, deadline until),
      c, m, id, &moved)
MOVED(pthread_mutex_timedlock, (pthread_mutex_t *m, deadline until), m, &moved)
MOVED(sem_timedwait, (sem_t *s, deadline until), s, &moved)
MOVED(sem_clockwait, (sem_t *s, clockid_t id, deadline until), s, id, &moved)
MOVED(clock_nanosleep, (clockid_t id, int flags, deadline until, struct timespec *left), id, flags,
      flags & TIMER_ABSTIME ? &moved : until, left)
