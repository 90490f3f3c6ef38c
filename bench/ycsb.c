/* YCSB's core workloads A to D against Redis or Memcached, over TLS on loopback.
 *
 *   ycsb redis|memcached PORT load|a|b|c|d CONNECTIONS SECONDS
 *
 * Each connection has one request in flight. Every reply is checked. It prints the requests, the
 * seconds, and the median and 99th percentile of their latency in microseconds. */
#include <arpa/inet.h>
#include <math.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RECORDS = 10000, VALUE = 1000, MESSAGE = 1200, MOST_CONNECTIONS = 256, MOST_SAMPLES = 1 << 24 };

struct connection {
    SSL *tls;
    char expected[MESSAGE];
    int length, received;
    double sent;
    long inserting;
};

static struct connection connections[MOST_CONNECTIONS];
static struct pollfd sockets[MOST_CONNECTIONS];
static float samples[MOST_SAMPLES];
static double ranks[RECORDS];
static int is_redis;
/* The next key to insert, and one whose insertion is known to be done. */
static long next_key = RECORDS, newest = RECORDS - 1;

static void fail(const char *cause) {
    fprintf(stderr, "%s\n", cause);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Zipf's law with YCSB's constant. Rank 0 is the most popular. */
static long rank(void) {
    double wanted = drand48() * ranks[RECORDS - 1];
    long low = 0, high = RECORDS - 1;
    while (low < high) {
        long middle = (low + high) / 2;
        if (ranks[middle] < wanted) low = middle + 1; else high = middle;
    }
    return low;
}

static void ask(struct connection *c, long key, int writes) {
    char request[MESSAGE], value[VALUE + 1] = {0};
    memset(value, 'a' + key % 26, VALUE);
    int length;
    if (writes) {
        length = sprintf(request, is_redis ? "*3\r\n$3\r\nSET\r\n$12\r\nuser%08ld\r\n$%d\r\n%s\r\n"
                                           : "set user%08ld 0 0 %d\r\n%s\r\n", key, VALUE, value);
        c->length = sprintf(c->expected, is_redis ? "+OK\r\n" : "STORED\r\n");
    } else {
        length = sprintf(request, is_redis ? "*2\r\n$3\r\nGET\r\n$12\r\nuser%08ld\r\n" : "get user%08ld\r\n", key);
        c->length = is_redis ? sprintf(c->expected, "$%d\r\n%s\r\n", VALUE, value)
                             : sprintf(c->expected, "VALUE user%08ld 0 %d\r\n%s\r\nEND\r\n", key, VALUE, value);
    }
    c->received = 0;
    c->sent = now();
    if (SSL_write(c->tls, request, length) != length) fail("a write failed");
}

static void ask_next(struct connection *c, char mix, int count) {
    double writes = mix == 'a' ? 0.5 : mix == 'c' ? 0 : 0.05;
    int is_write = drand48() < writes;
    c->inserting = mix == 'l' || (mix == 'd' && is_write) ? next_key++ : -1;
    if (c->inserting >= 0) return ask(c, c->inserting, 1);
    if (mix != 'd') return ask(c, rank() * 7919 % RECORDS, is_write);
    newest = next_key - 1;
    for (int other = 0; other < count; other++) {
        long pending = connections[other].inserting;
        if (pending >= 0 && pending <= newest) newest = pending - 1;
    }
    ask(c, newest - rank(), 0);
}

static int compare(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

int main(int words, char **word) {
    if (words != 6) fail("usage: ycsb redis|memcached PORT load|a|b|c|d CONNECTIONS SECONDS");
    char mix = word[3][0];
    int count = atoi(word[4]), one = 1;
    if (count < 1 || count > MOST_CONNECTIONS) fail("from 1 to 256 connections");
    is_redis = !strcmp(word[1], "redis");
    if (mix == 'l') next_key = 0;
    for (int i = 0; i < RECORDS; i++) ranks[i] = (i ? ranks[i - 1] : 0) + pow(i + 1, -0.99);

    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL_CTX_clear_mode(context, SSL_MODE_AUTO_RETRY);
    struct sockaddr_in server = {AF_INET, htons(atoi(word[2])), {htonl(INADDR_LOOPBACK)}, {0}};
    for (int i = 0; i < count; i++) {
        sockets[i] = (struct pollfd){socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0};
        setsockopt(sockets[i].fd, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
        connections[i] = (struct connection){.tls = SSL_new(context), .inserting = -1};
        SSL_set_fd(connections[i].tls, sockets[i].fd);
        if (connect(sockets[i].fd, (void *)&server, sizeof server) || SSL_connect(connections[i].tls) != 1)
            fail("cannot connect");
    }

    double start = now(), end = start + atof(word[5]);
    long done = 0;
    for (int i = 0; i < count; i++) ask_next(&connections[i], mix, count);
    for (int open = count; open;) {
        if (poll(sockets, count, 10000) <= 0) fail("no reply for 10 s");
        for (int i = 0; i < count; i++) {
            struct connection *c = &connections[i];
            char reply[16384];
            if (!sockets[i].revents) continue;
            int length = SSL_read(c->tls, reply, sizeof reply);
            if (length <= 0 && SSL_get_error(c->tls, length) == SSL_ERROR_WANT_READ) continue;
            if (length <= 0 || c->received + length > c->length || memcmp(reply, c->expected + c->received, length))
                fail("a wrong reply");
            if ((c->received += length) < c->length) continue;
            samples[done++] = (now() - c->sent) * 1e6;
            c->inserting = -1;
            int goes_on = mix == 'l' ? next_key < RECORDS : now() < end && done < MOST_SAMPLES - count;
            if (goes_on) ask_next(c, mix, count); else sockets[i].fd = -1, open--;
        }
    }
    double seconds = now() - start;
    qsort(samples, done, sizeof *samples, compare);
    printf("%ld %f %.0f %.0f\n", done, seconds, samples[done / 2], samples[done * 99 / 100]);
}
