// Times the C API's records and key generation, and OpenSSL's in the same process. bench/provider
// builds and runs it. Each line is a name, our microseconds a call, and OpenSSL's.
//
// Usage: library STATE CALLS RECORDS KEYS

#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <phoenix.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(holds) \
    if (!(holds)) exit((fprintf(stderr, "%s: %s\n", #holds, phoenix_last_error()), 1))
#define OK(call) REQUIRE((call) == PHOENIX_OK)

// Adds the time that the statements take to `total`.
#define TIMED(total, ...)   \
    do {                    \
        total -= now();     \
        __VA_ARGS__;        \
        total += now();     \
    } while (0)

static phoenix_keyserver *keyserver;
static phoenix_public_key key;
static uint8_t zeros[PHOENIX_PLAINTEXT_MAX];
// One side seals this many records, and then the other opens them.
enum { RUN = 250 };
static uint8_t sealed[RUN][PHOENIX_PLAINTEXT_MAX + PHOENIX_RECORD_OVERHEAD], opened[sizeof *sealed];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void derive(phoenix_session *session, phoenix_session *peer) {
    uint8_t share[PHOENIX_SHARE_MAX];
    size_t length = sizeof share;
    OK(phoenix_session_share(peer, share, &length));
    uint16_t suite = PHOENIX_ECDHE_ECDSA_AES128_GCM;
    OK(phoenix_session_derive(session, suite, zeros, zeros, share, length, true));
}

// As libssl does it: the key schedule is kept, and each record has a nonce and 13 bytes of header.
// All of these records are alike, so one tag does for them.
static void local_record(EVP_CIPHER_CTX *cipher, const uint8_t *from, uint8_t *to, int size) {
    static uint8_t tag[16];
    int length, seals = EVP_CIPHER_CTX_is_encrypting(cipher);
    REQUIRE(EVP_CipherInit_ex(cipher, NULL, NULL, NULL, zeros, -1));
    REQUIRE(EVP_CipherUpdate(cipher, NULL, &length, zeros, 13));
    REQUIRE(EVP_CipherUpdate(cipher, to, &length, from, size));
    REQUIRE(seals || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag));
    REQUIRE(EVP_CipherFinal_ex(cipher, to, &length));
    REQUIRE(!seals || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, sizeof tag, tag));
}

static void records(int size, int count) {
    phoenix_session *client, *server;
    OK(phoenix_session_start(keyserver, &key, false, PHOENIX_GROUP_P256, &client));
    OK(phoenix_session_start(keyserver, &key, true, PHOENIX_GROUP_P256, &server));
    derive(client, server);
    derive(server, client);
    EVP_CIPHER_CTX *sealer = EVP_CIPHER_CTX_new(), *opener = EVP_CIPHER_CTX_new();
    REQUIRE(EVP_EncryptInit_ex(sealer, EVP_aes_128_gcm(), NULL, zeros, NULL));
    REQUIRE(EVP_DecryptInit_ex(opener, EVP_aes_128_gcm(), NULL, zeros, NULL));

    double seal = 0, open = 0, local_seal = 0, local_open = 0;
    size_t length = size + PHOENIX_RECORD_OVERHEAD, room = sizeof opened;
    int done = 0;
    for (; done < count; done += RUN) {
#define EACH(...) for (int i = 0; i < RUN; i++) __VA_ARGS__
        TIMED(seal, EACH(OK(phoenix_session_seal(client, 23, zeros, size, sealed[i], &length))));
        TIMED(open, EACH(OK(phoenix_session_open(server, 23, sealed[i], length, opened, &room))));
        TIMED(local_seal, EACH(local_record(sealer, zeros, sealed[i], size)));
        TIMED(local_open, EACH(local_record(opener, sealed[i], opened, size)));
    }
    printf("seal %d bytes\t%f\t%f\n", size, seal / done, local_seal / done);
    printf("open %d bytes\t%f\t%f\n", size, open / done, local_open / done);
    phoenix_session_close(client);
    phoenix_session_close(server);
}

static void store_local_key(int number) {
    char name[32];
    snprintf(name, sizeof name, "key-%d-%d.pem", getpid(), number);
    EVP_PKEY *made = EVP_EC_gen("P-256");
    FILE *file = fopen(name, "w");
    REQUIRE(file && PEM_write_PrivateKey(file, made, NULL, NULL, 0, NULL, NULL));
    REQUIRE(!fflush(file) && !fsync(fileno(file)) && !fclose(file));
    int folder = open(".", O_RDONLY);
    REQUIRE(!fsync(folder) && !close(folder));
    EVP_PKEY_free(made);
}

static void keys(int count) {
    double stored = 0, ephemeral = 0, local_stored = 0, local_ephemeral = 0;
    for (int i = 0; i < count; i++) {
        phoenix_public_key made;
        TIMED(stored, OK(phoenix_key_generate(keyserver, "p256", "any", &made)));
        OK(phoenix_key_delete(keyserver, &made));
        TIMED(local_stored, store_local_key(i));
    }
    for (int i = 0; i < count; i++) {
        phoenix_session *session;
        TIMED(ephemeral, OK(phoenix_session_start(keyserver, &key, true, 23, &session));
              phoenix_session_close(session));
    }
    for (int i = 0; i < count; i++) TIMED(local_ephemeral, EVP_PKEY_free(EVP_EC_gen("P-256")));
    printf("P-256 pair, on the disk\t%f\t%f\n", stored / count, local_stored / count);
    printf("P-256 pair, for a session\t%f\t%f\n", ephemeral / count, local_ephemeral / count);
}

int main(int count, char **arguments) {
    REQUIRE(count == 5);
    OK(phoenix_keyserver_open(arguments[1], 0, &keyserver));
    OK(phoenix_keyserver_set_calls(keyserver, arguments[2]));
    OK(phoenix_key_generate(keyserver, "p256", "sessions", &key));
    for (int size = 64; size <= PHOENIX_PLAINTEXT_MAX; size *= 16) records(size, atoi(arguments[3]));
    keys(atoi(arguments[4]));
    return 0;
}
