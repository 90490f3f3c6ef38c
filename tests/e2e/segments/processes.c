// What segments promise to processes that fork and die. Arguments: the memserver, and a form.

#include <phoenix.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(claim)                                                                             \
    do {                                                                                           \
        if (!(claim)) {                                                                            \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #claim, phoenix_last_error());         \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) REQUIRE((call) == PHOENIX_OK)

enum { PAGE = 4096, SIZE = 100 * PAGE, PATIENCE = 60000 };

static const char *memserver, *form;

static phoenix_segment *open_segment(const char *name) {
    phoenix_segment *segment;
    char full[64];
    snprintf(full, sizeof full, "%s %s", name, form);
    OK(phoenix_segment_open(memserver, full, SIZE, form, &segment));
    return segment;
}

static void fill(phoenix_segment *segment, size_t offset, size_t length, char byte) {
    static char bytes[SIZE];
    OK(phoenix_segment_lock(segment, PATIENCE));
    OK(phoenix_segment_write(segment, offset, memset(bytes, byte, length), length));
    OK(phoenix_segment_unlock(segment));
}

// The one byte that fills the segment.
static char whole(phoenix_segment *segment) {
    static char bytes[SIZE];
    OK(phoenix_segment_lock(segment, PATIENCE));
    OK(phoenix_segment_read(segment, 0, bytes, SIZE));
    OK(phoenix_segment_unlock(segment));
    REQUIRE(memcmp(bytes, bytes + 1, SIZE - 1) == 0);
    return bytes[0];
}

static int ending_of(pid_t child) {
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    return status;
}

static void a_holder_dies_while_its_child_keeps_its_socket(void) {
    phoenix_segment *segment = open_segment("holder");
    int until_done[2];
    REQUIRE(pipe(until_done) == 0);
    fill(segment, 0, SIZE, 1);
    pid_t holder = fork();
    if (holder == 0) {
        void *mapped;
        OK(phoenix_segment_lock(segment, PHOENIX_FOREVER));
        OK(phoenix_segment_map(segment, &mapped));
        memset(mapped, 2, SIZE / 2);
        close(until_done[1]);
        if (fork() == 0)
            _exit(read(until_done[0], mapped, 1));
        raise(SIGKILL);
    }
    REQUIRE(ending_of(holder) == SIGKILL);
    REQUIRE(whole(segment) == 1);
    close(until_done[1]);
    phoenix_segment_close(segment);
}

static void writers_are_killed_at_any_step(void) {
    phoenix_segment *segment = open_segment("killed");
    for (int round = 0; round < 20; round++) {
        int started[2];
        char byte = 0;
        REQUIRE(pipe(started) == 0);
        pid_t writer = fork();
        if (writer == 0) {
            OK(phoenix_segment_set_calls(segment, round % 2 ? "ring" : "socket"));
            fill(segment, 0, SIZE, 1);
            REQUIRE(write(started[1], &byte, 1) == 1);
            for (;;)
                fill(segment, 0, SIZE, 1 + (byte ^= 1));
        }
        close(started[1]);
        REQUIRE(read(started[0], &byte, 1) == 1);
        close(started[0]);
        // It only varies where the writer is. Any place must do.
        usleep(round * 150);
        kill(writer, SIGKILL);
        REQUIRE(whole(segment) != 0);
        REQUIRE(ending_of(writer) == SIGKILL);
    }
    phoenix_segment_close(segment);
}

static void a_child_has_neither_the_lock_nor_the_changes_of_its_parent(void) {
    phoenix_segment *segment = open_segment("child");
    void *mapped;
    OK(phoenix_segment_map(segment, &mapped));
    OK(phoenix_segment_lock(segment, 0));
    memset(mapped, 1, PAGE);
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(phoenix_segment_unlock(segment) == PHOENIX_INVALID);
        REQUIRE(phoenix_segment_lock(segment, 1) == PHOENIX_TIMED_OUT);
        phoenix_segment_close(segment);
        _exit(0);
    }
    REQUIRE(ending_of(child) == 0);
    if ((child = fork()) == 0)
        _exit(whole(segment));
    OK(phoenix_segment_abandon(segment));
    REQUIRE(ending_of(child) == 0);
    phoenix_segment_close(segment);
}

static void a_daemon_keeps_the_segment_that_its_dead_parent_made(void) {
    int result[2], until_reaped[2];
    char byte = 0;
    REQUIRE(pipe(result) == 0 && pipe(until_reaped) == 0);
    pid_t parent = fork();
    if (parent == 0) {
        phoenix_segment *segment = open_segment("daemon");
        fill(segment, 0, SIZE, 7);
        close(until_reaped[1]);
        if (fork() == 0 && chdir("/") == 0 && read(until_reaped[0], &byte, 1) == 0) {
            byte = whole(segment);
            REQUIRE(write(result[1], &byte, 1) == 1);
        }
        _exit(0);
    }
    REQUIRE(ending_of(parent) == 0);
    close(until_reaped[1]);
    close(result[1]);
    REQUIRE(read(result[0], &byte, 1) == 1 && byte == 7);
}

static void parent_and_child_use_different_nonces(void) {
    phoenix_segment *segment = open_segment("nonces");
    pid_t child = fork();
    fill(segment, child == 0 ? 0 : PAGE, PAGE, 1);
    if (child == 0)
        _exit(0);
    REQUIRE(ending_of(child) == 0);
    int found = 0;
    for (int file = 0; file < 64; file++) {
        char link[32], target[64] = "", nonces[2][12];
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "phoenix-pages")) {
            REQUIRE(pread(file, nonces[0], 12, 0) == 12);
            REQUIRE(pread(file, nonces[1], 12, 2 * (28 + PAGE)) == 12);
            REQUIRE(memcmp(nonces[0], nonces[1], 12) != 0);
            found++;
        }
    }
    REQUIRE(found == (strcmp(form, "vericrypt-basic") != 0));
    phoenix_segment_close(segment);
}

static void mistakes_get_a_status_and_keep_the_lock(void) {
    phoenix_segment *segment = open_segment("mistakes"), *other = segment;
    char byte = 1;
    REQUIRE(phoenix_segment_open(memserver, "x", 1, "plain", &other) == PHOENIX_INVALID && !other);
    REQUIRE(phoenix_segment_open("nowhere", "x", 1, form, &other) == PHOENIX_UNREACHABLE);
    REQUIRE(phoenix_segment_lock(NULL, 0) == PHOENIX_INVALID);
    REQUIRE(phoenix_segment_set_calls(segment, "fast") == PHOENIX_INVALID);
    REQUIRE(phoenix_segment_read(segment, 0, &byte, 1) == PHOENIX_INVALID);
    OK(phoenix_segment_lock(segment, 0));
    REQUIRE(phoenix_segment_lock(segment, 0) == PHOENIX_INVALID);
    REQUIRE(phoenix_segment_write(segment, SIZE, &byte, 1) == PHOENIX_INVALID);
    REQUIRE(phoenix_segment_read(segment, 1, &byte, SIZE_MAX) == PHOENIX_INVALID);
    REQUIRE(phoenix_segment_read(segment, 0, NULL, 1) == PHOENIX_INVALID);
    OK(phoenix_segment_unlock(segment));
    phoenix_segment_close(segment);
}

int main(int count, char **arguments) {
    REQUIRE(count == 3);
    memserver = arguments[1], form = arguments[2];
    parent_and_child_use_different_nonces();
    a_holder_dies_while_its_child_keeps_its_socket();
    writers_are_killed_at_any_step();
    a_child_has_neither_the_lock_nor_the_changes_of_its_parent();
    a_daemon_keeps_the_segment_that_its_dead_parent_made();
    mistakes_get_a_status_and_keep_the_lock();
}
