// A server that forks for each connection, and whose children share one table of counters.
//
//     phoenix memserver --state state &
//     cc examples/table.c $(pkg-config --cflags --libs phoenix) -o table
//     ./table state vericrypt 7000 &
//     printf 'add apple\nadd apple\nlist\n' | nc -N 127.0.0.1 7000
//
// `add WORD` answers with the word's new count, and reaches its row by offset. `list` answers with
// every row and then an empty line, and goes through the mapping.

#include <arpa/inet.h>
#include <inttypes.h>
#include <phoenix.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROWS = 16384, WORD = 56, PATIENCE_MS = 60000 };

struct row {
    char word[WORD];
    uint64_t count;
};

// A child that ends here while it holds the lock loses it, together with its changes.
static void check(phoenix_status status) {
    if (status != PHOENIX_OK) {
        fprintf(stderr, "table: %s\n", phoenix_last_error());
        exit(1);
    }
}

// Returns 0 if the table is full.
static uint64_t add(phoenix_segment *table, const char *word) {
    size_t hash = 0;
    for (const char *letter = word; *letter; letter++)
        hash = hash * 131 + (unsigned char)*letter;

    check(phoenix_segment_lock(table, PATIENCE_MS));
    for (size_t probe = 0; probe < ROWS; probe++) {
        struct row row;
        size_t offset = (hash + probe) % ROWS * sizeof row;
        check(phoenix_segment_read(table, offset, &row, sizeof row));
        if (row.count == 0 || strcmp(row.word, word) == 0) {
            strcpy(row.word, word);
            row.count++;
            check(phoenix_segment_write(table, offset, &row, sizeof row));
            check(phoenix_segment_unlock(table));
            return row.count;
        }
    }
    check(phoenix_segment_unlock(table));
    return 0;
}

// It prints from a copy, so that a client who reads slowly does not keep the lock.
static void list(phoenix_segment *table, FILE *client) {
    static struct row rows[ROWS];
    void *mapped;
    check(phoenix_segment_map(table, &mapped));
    check(phoenix_segment_lock(table, PATIENCE_MS));
    memcpy(rows, mapped, sizeof rows);
    check(phoenix_segment_unlock(table));

    for (const struct row *row = rows; row < rows + ROWS; row++)
        if (row->count)
            fprintf(client, "%s %" PRIu64 "\n", row->word, row->count);
    fputc('\n', client);
}

static void serve(phoenix_segment *table, int connection) {
    FILE *in = fdopen(connection, "r"), *out = fdopen(dup(connection), "w");
    char line[4 + WORD + 2];
    while (in && out && fgets(line, sizeof line, in)) {
        line[strcspn(line, "\r\n")] = 0;
        if (strcmp(line, "list") == 0) {
            list(table, out);
        } else if (strncmp(line, "add ", 4) == 0 && strlen(line + 4) < WORD) {
            fprintf(out, "%" PRIu64 "\n", add(table, line + 4));
        } else {
            fprintf(out, "say `list`, or `add WORD` with at most %d bytes\n", WORD - 1);
            return;
        }
        fflush(out);
    }
}

int main(int count, char **arguments) {
    if (count != 4) {
        fputs("usage: table MEMSERVER vericrypt|vericrypt-basic|crypt PORT\n", stderr);
        return 2;
    }
    // This handle keeps the table alive between connections, and each child inherits it.
    phoenix_segment *table;
    char name[64];
    snprintf(name, sizeof name, "table in %s", arguments[2]);
    check(phoenix_segment_open(arguments[1], name, ROWS * sizeof(struct row), arguments[2], &table));

    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
        .sin_port = htons(atoi(arguments[3])),
    };
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, 128) ||
        getsockname(listener, (struct sockaddr *)&address, &length)) {
        perror("table: cannot listen");
        return 1;
    }
    printf("table: ready on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);

    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        int connection = accept(listener, NULL, NULL);
        if (connection >= 0 && fork() == 0) {
            close(listener);
            serve(table, connection);
            exit(0);
        }
        close(connection);
    }
}
