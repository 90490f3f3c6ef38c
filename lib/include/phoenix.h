// libphoenix. Generated from lib/src/api: do not edit.
//
// Unless a function says otherwise:
// - it returns PHOENIX_OK or a cause, and phoenix_last_error() then has the details;
// - a pointer is valid for the length given with it, and is NULL only if that length is 0;
// - text is UTF-8 and ends with a NUL;
// - an output's length holds its buffer's size on entry, and the bytes written on return.

#ifndef PHOENIX_H
#define PHOENIX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// -------------------------------------------------------------------------------------------------
// Errors

// A later version may add causes, and keeps these numbers.
typedef enum phoenix_status {
    PHOENIX_OK = 0,
    // An argument is NULL, out of range or malformed, or the call is out of order.
    PHOENIX_INVALID = 1,
    // The output does not fit. Its length now holds the size to bring.
    PHOENIX_TOO_SMALL = 2,
    // The server cannot be reached, or the link to it was lost.
    PHOENIX_UNREACHABLE = 3,
    // The server did not answer in time.
    PHOENIX_TIMED_OUT = 4,
    // This caller may not do that.
    PHOENIX_DENIED = 5,
    PHOENIX_NOT_FOUND = 6,
    // Data was changed on its way.
    PHOENIX_NOT_AUTHENTIC = 7,
    // The server or the system refused for another reason.
    PHOENIX_FAILED = 8,
    // A fault in the library.
    PHOENIX_INTERNAL = 9,
} phoenix_status;

// Why this thread's last failed call failed. Never NULL, and valid until its next one fails.
const char *phoenix_last_error(void);

// The library's version, such as "0.1.0".
const char *phoenix_version(void);

// -------------------------------------------------------------------------------------------------
// Key pairs in a keyserver. A pair is named by its public key, and no call returns the other half.

// Enough for a signature by any key.
#define PHOENIX_SIGNATURE_MAX 512

// TLS's numbers for signature schemes. Either curve takes any of the three hashes. A PSS salt is as
// long as the hash.
#define PHOENIX_ECDSA_SHA256 0x0403
#define PHOENIX_ECDSA_SHA384 0x0503
#define PHOENIX_ECDSA_SHA512 0x0603
#define PHOENIX_ED25519 0x0807
#define PHOENIX_RSA_PKCS1_SHA256 0x0401
#define PHOENIX_RSA_PKCS1_SHA384 0x0501
#define PHOENIX_RSA_PKCS1_SHA512 0x0601
#define PHOENIX_RSA_PSS_SHA256 0x0804
#define PHOENIX_RSA_PSS_SHA384 0x0805
#define PHOENIX_RSA_PSS_SHA512 0x0806

// Threads and forked children may share one. It connects when it needs to, and again after the
// keyserver restarts.
typedef struct phoenix_keyserver phoenix_keyserver;

// A SubjectPublicKeyInfo, as in a certificate.
typedef struct phoenix_public_key {
    size_t length;
    uint8_t der[1024];
} phoenix_public_key;

// `path` is the keyserver's state folder, its socket, or the stub of any of its keys. A stub also
// works for a user who cannot enter the folder. A `timeout_ms` of 0 means 10 seconds a call.
phoenix_status phoenix_keyserver_open(
    const char *path,
    uint32_t timeout_ms,
    phoenix_keyserver **out);

// How later calls and sessions reach the keyserver: "auto", which is the default, "socket" or
// "ring". No other thread may use the handle meanwhile.
phoenix_status phoenix_keyserver_set_calls(phoenix_keyserver *keyserver, const char *calls);

// Takes NULL too. Its sessions stay open.
void phoenix_keyserver_close(phoenix_keyserver *keyserver);

// Makes a pair that only this user may use, and returns once it is on the disk. `kind` is "p256",
// "p384", "ed25519", "rsa2048", "rsa3072" or "rsa4096". `purpose` is "tls-server", "tls-client",
// "sessions" or "any".
phoenix_status phoenix_key_generate(
    const phoenix_keyserver *keyserver,
    const char *kind,
    const char *purpose,
    phoenix_public_key *out);

// The keys that this user may use, or for an administrator all of them. `count` is in keys; start
// with 0 to learn how many there are.
phoenix_status phoenix_key_list(
    const phoenix_keyserver *keyserver,
    phoenix_public_key *keys,
    size_t *count);

// Returns once the pair is gone from the disk.
phoenix_status phoenix_key_delete(
    const phoenix_keyserver *keyserver,
    const phoenix_public_key *key);

// Hashes and signs `message`, if the key's purpose allows it. An ECDSA signature is in DER.
phoenix_status phoenix_key_sign(
    const phoenix_keyserver *keyserver,
    const phoenix_public_key *key,
    uint16_t scheme,
    const uint8_t *message,
    size_t message_length,
    uint8_t *signature,
    size_t *signature_length);

// The scheme that suits a key best, or 0 if it is no key. It asks no keyserver.
uint16_t phoenix_key_scheme(const phoenix_public_key *key);

// The public key in a stub file, such as `phoenix key generate` prints. It asks no keyserver.
phoenix_status phoenix_key_from_stub(const char *path, phoenix_public_key *out);

// A key's stub as PEM, with no NUL, for a server that uses the OpenSSL provider.
phoenix_status phoenix_key_to_stub(
    const phoenix_keyserver *keyserver,
    const phoenix_public_key *key,
    uint8_t *pem,
    size_t *pem_length);

// -------------------------------------------------------------------------------------------------
// Named locks and shared memory, from a memserver. A handle is for one thread at a time. A forked
// child may go on using it, but does not inherit its lock.

// As a timeout: for as long as the lock's holder lives.
#define PHOENIX_FOREVER 0xffffffff

typedef struct phoenix_segment phoenix_segment;

// The first handle to `name` makes the segment, full of zeros, and it lasts until the last one is
// closed. `memserver` is its state folder or its socket. With a `size` of 0 it is only a lock.
// `form` is "vericrypt", "vericrypt-basic" or "crypt". All handles must agree on size and form.
phoenix_status phoenix_segment_open(
    const char *memserver,
    const char *name,
    size_t size,
    const char *form,
    phoenix_segment **out);

// Takes NULL too. If it holds the lock, its changes are discarded. Its mapping ends.
void phoenix_segment_close(phoenix_segment *segment);

// How the handle calls the memserver: "auto", which is the default, "socket" or "ring".
phoenix_status phoenix_segment_set_calls(phoenix_segment *segment, const char *calls);

// Gives the address of this handle's copy, which is aligned to a page and never moves. Use it only
// while you hold the lock. From now on each unlock compares the whole copy to find the changes, so
// a large segment is quicker by offset.
phoenix_status phoenix_segment_map(phoenix_segment *segment, void **out);

// Waiters are served in order. A `timeout_ms` of 0 takes the lock only if it is free.
phoenix_status phoenix_segment_lock(phoenix_segment *segment, uint32_t timeout_ms);

// Publishes all changes or none, and gives up the lock either way.
phoenix_status phoenix_segment_unlock(phoenix_segment *segment);

// Gives up the lock and discards the changes, as the death of the process would.
phoenix_status phoenix_segment_abandon(phoenix_segment *segment);

// Copies exactly `length` bytes. It needs the lock, and keeps it even if it fails.
phoenix_status phoenix_segment_read(
    phoenix_segment *segment,
    size_t offset,
    void *into,
    size_t length);

// It needs the lock, and keeps it even if it fails.
phoenix_status phoenix_segment_write(
    phoenix_segment *segment,
    size_t offset,
    const void *bytes,
    size_t length);

// -------------------------------------------------------------------------------------------------
// One side of a TLS 1.2 connection with ECDHE and AES-GCM. The key exchange, the PRF and the records
// happen in the keyserver, so the caller never has a session key. examples/tls12/server.c shows the
// order of the calls.

// TLS's numbers for groups.
#define PHOENIX_GROUP_P256 23
#define PHOENIX_GROUP_P384 24
#define PHOENIX_GROUP_X25519 29

// TLS's numbers for cipher suites.
#define PHOENIX_ECDHE_ECDSA_AES128_GCM 0xc02b
#define PHOENIX_ECDHE_ECDSA_AES256_GCM 0xc02c
#define PHOENIX_ECDHE_RSA_AES128_GCM 0xc02f
#define PHOENIX_ECDHE_RSA_AES256_GCM 0xc030

// Sizes in bytes. A record's fragment is its plaintext and the overhead.
#define PHOENIX_FINISHED_SIZE 12
#define PHOENIX_PLAINTEXT_MAX 16384
#define PHOENIX_RANDOM_SIZE 32
#define PHOENIX_RECORD_OVERHEAD 24
#define PHOENIX_SHARE_MAX 97

// For one thread at a time, in the process that started it. It has a connection of its own, and
// does not outlive the keyserver.
typedef struct phoenix_session phoenix_session;

// Makes an ephemeral key pair in `group`. `key` is a key that this user may use: a server's own.
phoenix_status phoenix_session_start(
    const phoenix_keyserver *keyserver,
    const phoenix_public_key *key,
    bool is_server,
    uint16_t group,
    phoenix_session **out);

// Makes the keyserver forget the session. Takes NULL too.
void phoenix_session_close(phoenix_session *session);

// The ephemeral public key, as it goes in this side's key exchange message.
phoenix_status phoenix_session_share(
    const phoenix_session *session,
    uint8_t *share,
    size_t *share_length);

// Signs with the session's key. A server passes both randoms and then its ServerECDHParams, which
// is all that a key with the purpose "sessions" signs.
phoenix_status phoenix_session_sign(
    phoenix_session *session,
    uint16_t scheme,
    const uint8_t *message,
    size_t message_length,
    uint8_t *signature,
    size_t *signature_length);

// Adds a handshake message, sent or received and with its header, to the transcript: 1 MiB in all.
phoenix_status phoenix_session_transcribe(
    phoenix_session *session,
    const uint8_t *message,
    size_t message_length);

// Agrees on the master secret and derives the keys. It works once. With `extended` it is the
// extended master secret of RFC 7627, and the transcript must end with ClientKeyExchange.
phoenix_status phoenix_session_derive(
    phoenix_session *session,
    uint16_t suite,
    const uint8_t *client_random,
    const uint8_t *server_random,
    const uint8_t *peer_share,
    size_t peer_share_length,
    bool extended);

// Writes the PHOENIX_FINISHED_SIZE bytes that this side sends after the transcript so far.
phoenix_status phoenix_session_finish(phoenix_session *session, uint8_t *verify_data);

// Checks the body of the peer's Finished message, before that is added to the transcript. On
// PHOENIX_NOT_AUTHENTIC the handshake was tampered with: close the session.
phoenix_status phoenix_session_check_finished(
    phoenix_session *session,
    const uint8_t *verify_data,
    size_t verify_data_length);

// Encrypts this side's next record, and gives what follows the record's header. The keyserver
// counts records and makes the nonce from the count. The two buffers may overlap.
phoenix_status phoenix_session_seal(
    phoenix_session *session,
    uint8_t content_type,
    const uint8_t *plaintext,
    size_t plaintext_length,
    uint8_t *fragment,
    size_t *fragment_length);

// Decrypts the peer's next record. One that is changed, repeated or out of order gives
// PHOENIX_NOT_AUTHENTIC and ends the session. The two buffers may overlap.
phoenix_status phoenix_session_open(
    phoenix_session *session,
    uint8_t content_type,
    const uint8_t *fragment,
    size_t fragment_length,
    uint8_t *plaintext,
    size_t *plaintext_length);

#ifdef __cplusplus
}
#endif

#endif
