// Signs with the P-256 key in `site.stub`, through OpenSSL alone. The argument names the case.

#include <fcntl.h>
#include <openssl/async.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPLAIN() ERR_print_errors_fp(stderr)
#include "../library/check.h"

enum { THREADS = 4, CHILDREN = 8, JOBS = 16, ROUNDS = 25 };

static EVP_PKEY *key, *public_key;

// No two calls sign the same message, so a reply that reaches the wrong caller does not verify.
static int sign(void *number) {
    long message[] = {getpid(), (long)pthread_self(), *(int *)number};
    unsigned char signature[80], *bytes = (unsigned char *)message;
    size_t length = sizeof signature;
    EVP_MD_CTX *signer = EVP_MD_CTX_new(), *verifier = EVP_MD_CTX_new();
    CHECK(EVP_DigestSignInit(signer, NULL, EVP_sha256(), NULL, key));
    int is_signed = EVP_DigestSign(signer, signature, &length, bytes, sizeof message);
    CHECK(EVP_DigestVerifyInit(verifier, NULL, EVP_sha256(), NULL, public_key));
    CHECK(!is_signed || EVP_DigestVerify(verifier, signature, length, bytes, sizeof message) == 1);
    EVP_MD_CTX_free(signer);
    EVP_MD_CTX_free(verifier);
    return is_signed;
}

static void *sign_many(void *unused) {
    for (int round = 0; round < ROUNDS; round++) CHECK(sign(&round));
    return unused;
}

static void sign_on_threads(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, sign_many, NULL));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
}

// The children inherit connections that the parent goes on using. OpenSSL's own locks rule out a
// fork while threads are inside it.
static void crowd(void) {
    sign_on_threads();
    for (int i = 0; i < CHILDREN; i++) {
        if (fork() == 0) {
            sign_on_threads();
            _exit(0);
        }
    }
    sign_on_threads();
    for (int i = 0, status; i < CHILDREN; i++) CHECK(wait(&status) > 0 && status == 0);
}

static void daemonize(void) {
    sign_many(NULL);
    for (int fd = 3; fd < 20; fd++) close(fd);
    for (int fd = 3; fd < 20; fd++) CHECK(open("own-file", O_RDWR | O_CREAT, 0600) == fd);
    sign_many(NULL);
    struct stat file;
    for (int fd = 3; fd < 20; fd++) CHECK(!fstat(fd, &file) && S_ISREG(file.st_mode));
    CHECK(file.st_size == 0);
}

// Needs root, and a key with no heirs.
static void change_user(void) {
    sign_many(NULL);
    CHECK(setuid(65534) == 0 && !sign(&(int){0}));
    ERR_print_errors_fp(stdout);
}

// Starts once the file `go` exists, by when the keyserver is frozen.
static void jobs(void) {
    ASYNC_JOB *job[JOBS] = {0};
    ASYNC_WAIT_CTX *waits[JOBS];
    int outcome, made = 0;
    puts("loaded");
    while (access("go", F_OK) != 0) usleep(1000);
    for (int i = 0; i < JOBS; i++) {
        waits[i] = ASYNC_WAIT_CTX_new();
        CHECK(ASYNC_start_job(&job[i], waits[i], &outcome, sign, &i, sizeof i) == ASYNC_PAUSE);
    }
    puts("all paused");
    for (int i = 0; i < JOBS; i++) {
        struct pollfd signal = {.events = POLLIN};
        size_t count;
        CHECK(ASYNC_WAIT_CTX_get_all_fds(waits[i], NULL, &count) && count == 1);
        CHECK(ASYNC_WAIT_CTX_get_all_fds(waits[i], &signal.fd, &count));
        do CHECK(poll(&signal, 1, -1) == 1);
        while (ASYNC_start_job(&job[i], waits[i], &outcome, sign, &i, sizeof i) == ASYNC_PAUSE);
        made += outcome;
        CHECK(poll(&signal, 1, 0) == 0);
        ASYNC_WAIT_CTX_free(waits[i]);
        CHECK(fcntl(signal.fd, F_GETFD) == -1);
    }
    ERR_print_errors_fp(stdout);
    printf("signed %d\n", made);
}

int main(int count, char **arguments) {
    setlinebuf(stdout);
    BIO *stub = BIO_new_file("site.stub", "r"), *certificate = BIO_new_file("site.crt", "r");
    CHECK(count == 2 && (key = PEM_read_bio_PrivateKey(stub, NULL, NULL, NULL)));
    CHECK((public_key = X509_get_pubkey(PEM_read_bio_X509(certificate, NULL, NULL, NULL))));
    if (strcmp(arguments[1], "crowd") == 0) crowd();
    else if (strcmp(arguments[1], "daemonize") == 0) daemonize();
    else if (strcmp(arguments[1], "change-user") == 0) change_user();
    else jobs();
    return 0;
}
