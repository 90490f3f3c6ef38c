// Calls the C API on the keyserver in the folder `state`. The argument names the case.

#include <openssl/x509.h>
#include <phoenix.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPLAIN() fprintf(stderr, "%s\n", phoenix_last_error())
#include "check.h"
#define OK(call) CHECK((call) == PHOENIX_OK)
#define FAILS(status, words, call) CHECK((call) == (status) && strstr(phoenix_last_error(), words))

static phoenix_keyserver *keyserver;
static phoenix_public_key key;
static const uint8_t hello[] = "hello", randoms[2 * PHOENIX_RANDOM_SIZE] = {1};
static uint8_t signature[PHOENIX_SIGNATURE_MAX];
static size_t length;

static phoenix_status sign(uint16_t scheme, const uint8_t *message, size_t message_length) {
    length = sizeof signature;
    return phoenix_key_sign(keyserver, &key, scheme, message, message_length, signature, &length);
}

static void sign_and_verify(uint16_t scheme, const EVP_MD *digest, size_t message_length) {
    uint8_t *message = calloc(1, message_length + 1);
    OK(sign(scheme, message, message_length));
    const uint8_t *der = key.der;
    EVP_MD_CTX *verifier = EVP_MD_CTX_new();
    CHECK(EVP_DigestVerifyInit(verifier, NULL, digest, NULL, d2i_PUBKEY(NULL, &der, key.length)));
    CHECK(EVP_DigestVerify(verifier, signature, length, message, message_length) == 1);
}

static void keys(void) {
    OK(phoenix_key_generate(keyserver, "ed25519", "any", &key));
    sign_and_verify(phoenix_key_scheme(&key), NULL, 0);
    OK(phoenix_key_generate(keyserver, "rsa2048", "any", &key));
    sign_and_verify(PHOENIX_RSA_PKCS1_SHA512, EVP_sha512(), 5);
    OK(phoenix_key_generate(keyserver, "p256", "any", &key));
    sign_and_verify(PHOENIX_ECDSA_SHA256, EVP_sha256(), 1000000);
    sign_and_verify(PHOENIX_ECDSA_SHA384, EVP_sha384(), 1000001);

    phoenix_public_key listed[3];
    size_t count = 0;
    CHECK(phoenix_key_list(keyserver, NULL, &count) == PHOENIX_TOO_SMALL && count == 3);
    OK(phoenix_key_delete(keyserver, &key));
    FAILS(PHOENIX_NOT_FOUND, "no such key", sign(PHOENIX_ECDSA_SHA256, hello, 5));
    OK(phoenix_key_list(keyserver, listed, &count));
    CHECK(count == 2);

    uint8_t pem[4096];
    length = sizeof pem;
    OK(phoenix_key_to_stub(keyserver, &listed[1], pem, &length));
    FILE *file = fopen("made.stub", "w");
    CHECK(fwrite(pem, 1, length, file) == length && fclose(file) == 0);
    OK(phoenix_key_from_stub("made.stub", &key));
    CHECK(memcmp(&key, &listed[1], sizeof key) == 0);
}

static void mistakes(void) {
    FAILS(PHOENIX_INVALID, "rsa2048", phoenix_key_generate(keyserver, "p257", "any", &key));
    FAILS(PHOENIX_INVALID, "UTF-8", phoenix_key_generate(keyserver, "p256", "\xff", &key));
    FAILS(PHOENIX_INVALID, "`keyserver` is NULL", phoenix_key_generate(NULL, "p256", "any", &key));
    FAILS(PHOENIX_INVALID, "`out` is NULL", phoenix_key_generate(keyserver, "p256", "any", NULL));
    FAILS(PHOENIX_FAILED, "nowhere", phoenix_key_from_stub("nowhere", &key));
    FAILS(PHOENIX_INVALID, "no PHOENIX KEY", phoenix_key_from_stub("state/openssl.cnf", &key));
    key.length = SIZE_MAX;
    FAILS(PHOENIX_INVALID, "not a public key", phoenix_key_delete(keyserver, &key));
    CHECK(phoenix_key_scheme(&key) == 0 && phoenix_key_scheme(NULL) == 0);

    OK(phoenix_key_generate(keyserver, "p256", "tls-server", &key));
    FAILS(PHOENIX_DENIED, "such a message", sign(PHOENIX_ECDSA_SHA256, hello, 5));
    FAILS(PHOENIX_INVALID, "`message` is NULL", sign(PHOENIX_ECDSA_SHA256, NULL, 5));
    FAILS(PHOENIX_INVALID, "negative", sign(PHOENIX_ECDSA_SHA256, hello, SIZE_MAX));

    phoenix_keyserver_close(keyserver);
    OK(phoenix_keyserver_open("nowhere", 0, &keyserver));
    FAILS(PHOENIX_UNREACHABLE, "nowhere", sign(PHOENIX_ECDSA_SHA256, hello, 5));
    phoenix_keyserver_close(NULL);
    phoenix_session_close(NULL);
}

static phoenix_status derive(phoenix_session *session, phoenix_session *peer, uint16_t suite) {
    uint8_t share[PHOENIX_SHARE_MAX];
    size_t size = sizeof share;
    OK(phoenix_session_share(peer, share, &size));
    return phoenix_session_derive(session, suite, randoms, randoms + 32, share, size, true);
}

static void converse(uint16_t group, uint16_t suite) {
    phoenix_session *client, *server;
    OK(phoenix_session_start(keyserver, &key, false, group, &client));
    OK(phoenix_session_start(keyserver, &key, true, group, &server));
    uint8_t finished[PHOENIX_FINISHED_SIZE];
    FAILS(PHOENIX_INVALID, "not derived", phoenix_session_finish(client, finished));
    OK(derive(client, server, suite));
    OK(derive(server, client, suite));

    OK(phoenix_session_finish(client, finished));
    CHECK(phoenix_session_check_finished(server, finished, 0) == PHOENIX_NOT_AUTHENTIC);
    CHECK(phoenix_session_check_finished(client, finished, 12) == PHOENIX_NOT_AUTHENTIC);
    OK(phoenix_session_check_finished(server, finished, 12));
    OK(phoenix_session_transcribe(server, hello, 5));
    CHECK(phoenix_session_check_finished(server, finished, 12) == PHOENIX_NOT_AUTHENTIC);

    // A forked child's call and a buffer that is too small cost neither side a record.
    uint8_t fragment[5 + PHOENIX_RECORD_OVERHEAD], plaintext[5];
    if (fork() == 0) {
        size_t room = sizeof fragment;
        _exit(phoenix_session_seal(client, 23, hello, 5, fragment, &room));
    }
    int status;
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == PHOENIX_UNREACHABLE);
    size_t sealed = 0, opened = 0;
    CHECK(phoenix_session_seal(client, 23, hello, 5, NULL, &sealed) == PHOENIX_TOO_SMALL);
    CHECK(sealed == sizeof fragment);
    OK(phoenix_session_seal(client, 23, hello, 5, fragment, &sealed));
    CHECK(phoenix_session_open(server, 23, fragment, sealed, NULL, &opened) == PHOENIX_TOO_SMALL);
    OK(phoenix_session_open(server, 23, fragment, sealed, plaintext, &opened));
    CHECK(opened == 5 && memcmp(plaintext, hello, 5) == 0);

    FAILS(PHOENIX_NOT_AUTHENTIC, "out of order",
          phoenix_session_open(server, 23, fragment, sealed, plaintext, &opened));
    CHECK(phoenix_session_seal(server, 23, hello, 5, fragment, &sealed) == PHOENIX_NOT_FOUND);
    CHECK(derive(client, server, suite) == PHOENIX_INVALID);
    phoenix_session_close(client);
    phoenix_session_close(server);
}

static void sessions(void) {
    OK(phoenix_key_generate(keyserver, "p256", "sessions", &key));
    converse(PHOENIX_GROUP_X25519, PHOENIX_ECDHE_ECDSA_AES128_GCM);
    FAILS(PHOENIX_INVALID, "socket or ring", phoenix_keyserver_set_calls(keyserver, "pigeon"));
    OK(phoenix_keyserver_set_calls(keyserver, "ring"));
    converse(PHOENIX_GROUP_P256, PHOENIX_ECDHE_RSA_AES128_GCM);
    converse(PHOENIX_GROUP_P384, PHOENIX_ECDHE_ECDSA_AES256_GCM);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    OK(phoenix_keyserver_open("state", 60000, &keyserver));
    if (strcmp(arguments[1], "keys") == 0) keys();
    else if (strcmp(arguments[1], "mistakes") == 0) mistakes();
    else sessions();
    return 0;
}
