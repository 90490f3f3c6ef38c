// A TLS 1.2 echo server that never has a private key or a session key. It serves one client on
// loopback, with X25519 and AES-128-GCM.
//
//     cc server.c $(pkg-config --cflags --libs phoenix) -o server
//     ./server site.stub site.der 8443
//     openssl s_client -connect 127.0.0.1:8443
//
// To stay short, it expects one handshake message a record, and a client that offers the extended
// master secret and secure renegotiation, as all current ones do.

#include <arpa/inet.h>
#include <phoenix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHANGE_CIPHER_SPEC = 20, ALERT = 21, HANDSHAKE = 22, APPLICATION_DATA = 23 };
enum {
    CLIENT_HELLO = 1,
    SERVER_HELLO = 2,
    CERTIFICATE = 11,
    SERVER_KEY_EXCHANGE = 12,
    SERVER_HELLO_DONE = 14,
    CLIENT_KEY_EXCHANGE = 16,
    FINISHED = 20,
};
enum { MESSAGE_HEADER = 4 };

typedef struct {
    size_t length;
    uint8_t bytes[PHOENIX_PLAINTEXT_MAX + PHOENIX_RECORD_OVERHEAD];
} buffer;

static int client;
static phoenix_session *session;
static bool encrypting, decrypting;

static void require(bool holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "server: %s\n", otherwise);
        exit(1);
    }
}

static void check(phoenix_status status) {
    require(status == PHOENIX_OK, phoenix_last_error());
}

static void put(buffer *to, const void *bytes, size_t length) {
    require(length <= PHOENIX_PLAINTEXT_MAX - to->length, "a message is too long");
    memcpy(to->bytes + to->length, bytes, length);
    to->length += length;
}

static void put_number(buffer *to, size_t number, int width) {
    while (width--) put(to, &(uint8_t){number >> 8 * width}, 1);
}

static void send_record(uint8_t type, buffer *record) {
    if (encrypting) {
        size_t length = sizeof record->bytes;
        check(phoenix_session_seal(
            session, type, record->bytes, record->length, record->bytes, &length));
        record->length = length;
    }
    uint8_t header[] = {type, 3, 3, record->length >> 8, record->length};
    require(send(client, header, sizeof header, MSG_MORE | MSG_NOSIGNAL) == sizeof header &&
                send(client, record->bytes, record->length, MSG_NOSIGNAL) == (ssize_t)record->length,
            "the client left");
}

static uint8_t receive_record(buffer *record) {
    uint8_t header[5];
    require(recv(client, header, sizeof header, MSG_WAITALL) == sizeof header, "the client left");
    size_t length = header[3] << 8 | header[4];
    require(0 < length && length <= sizeof record->bytes, "a record has a wrong length");
    require(recv(client, record->bytes, length, MSG_WAITALL) == (ssize_t)length, "the client left");
    record->length = length;
    if (decrypting) {
        check(phoenix_session_open(
            session, header[0], record->bytes, length, record->bytes, &record->length));
    }
    return header[0];
}

static void send_message(uint8_t type, const buffer *body) {
    buffer message = {0};
    put_number(&message, type, 1);
    put_number(&message, body->length, 3);
    put(&message, body->bytes, body->length);
    check(phoenix_session_transcribe(session, message.bytes, message.length));
    send_record(HANDSHAKE, &message);
}

// Returns the message's body, which has at least `shortest` bytes.
static const uint8_t *receive_message(uint8_t type, size_t shortest, buffer *message) {
    require(receive_record(message) == HANDSHAKE && message->length >= MESSAGE_HEADER + shortest &&
                message->bytes[0] == type,
            "the client sent an unexpected message");
    return message->bytes + MESSAGE_HEADER;
}

static void handshake(uint16_t scheme, const buffer *certificate) {
    buffer received, body = {0};
    uint8_t client_random[PHOENIX_RANDOM_SIZE], server_random[PHOENIX_RANDOM_SIZE];
    uint16_t suite = scheme == PHOENIX_RSA_PSS_SHA256 ? PHOENIX_ECDHE_RSA_AES128_GCM
                                                      : PHOENIX_ECDHE_ECDSA_AES128_GCM;

    const uint8_t *hello = receive_message(CLIENT_HELLO, 2 + sizeof client_random, &received);
    memcpy(client_random, hello + 2, sizeof client_random);
    check(phoenix_session_transcribe(session, received.bytes, received.length));

    // Secure renegotiation (RFC 5746), and the extended master secret (RFC 7627).
    const uint8_t extensions[] = {0xff, 1, 0, 1, 0, 0, 23, 0, 0};
    require(getentropy(server_random, sizeof server_random) == 0, "no random bytes");
    put_number(&body, 0x0303, 2);
    put(&body, server_random, sizeof server_random);
    put_number(&body, 0, 1);  // no session id
    put_number(&body, suite, 2);
    put_number(&body, 0, 1);  // no compression
    put_number(&body, sizeof extensions, 2);
    put(&body, extensions, sizeof extensions);
    send_message(SERVER_HELLO, &body);

    body.length = 0;
    put_number(&body, 3 + certificate->length, 3);
    put_number(&body, certificate->length, 3);
    put(&body, certificate->bytes, certificate->length);
    send_message(CERTIFICATE, &body);

    uint8_t share[PHOENIX_SHARE_MAX], signature[PHOENIX_SIGNATURE_MAX];
    size_t share_length = sizeof share, signature_length = sizeof signature;
    check(phoenix_session_share(session, share, &share_length));
    body.length = 0;
    put_number(&body, 3, 1);  // a named curve
    put_number(&body, PHOENIX_GROUP_X25519, 2);
    put_number(&body, share_length, 1);
    put(&body, share, share_length);
    buffer covered = {0};
    put(&covered, client_random, sizeof client_random);
    put(&covered, server_random, sizeof server_random);
    put(&covered, body.bytes, body.length);
    check(phoenix_session_sign(
        session, scheme, covered.bytes, covered.length, signature, &signature_length));
    put_number(&body, scheme, 2);
    put_number(&body, signature_length, 2);
    put(&body, signature, signature_length);
    send_message(SERVER_KEY_EXCHANGE, &body);

    body.length = 0;
    send_message(SERVER_HELLO_DONE, &body);

    const uint8_t *theirs = receive_message(CLIENT_KEY_EXCHANGE, 1 + share_length, &received);
    check(phoenix_session_transcribe(session, received.bytes, received.length));
    check(phoenix_session_derive(
        session, suite, client_random, server_random, theirs + 1, share_length, true));

    require(receive_record(&received) == CHANGE_CIPHER_SPEC, "the client did not change ciphers");
    decrypting = true;
    theirs = receive_message(FINISHED, 0, &received);
    check(phoenix_session_check_finished(session, theirs, received.length - MESSAGE_HEADER));
    check(phoenix_session_transcribe(session, received.bytes, received.length));

    send_record(CHANGE_CIPHER_SPEC, &(buffer){1, {1}});
    encrypting = true;
    check(phoenix_session_finish(session, body.bytes));
    body.length = PHOENIX_FINISHED_SIZE;
    send_message(FINISHED, &body);
}

static int accept_one(uint16_t port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    require(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 1) == 0 &&
                getsockname(listener, (struct sockaddr *)&address, &size) == 0,
            "cannot listen on that port");
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return accept(listener, NULL, NULL);
}

int main(int count, char **arguments) {
    require(count == 4, "usage: server STUB CERTIFICATE.der PORT");
    phoenix_keyserver *keyserver;
    phoenix_public_key key;
    check(phoenix_keyserver_open(arguments[1], 0, &keyserver));
    check(phoenix_key_from_stub(arguments[1], &key));

    buffer certificate, record;
    FILE *file = fopen(arguments[2], "rb");
    require(file, "cannot open the certificate");
    certificate.length = fread(certificate.bytes, 1, sizeof certificate.bytes, file);
    fclose(file);

    client = accept_one(atoi(arguments[3]));
    check(phoenix_session_start(keyserver, &key, true, PHOENIX_GROUP_X25519, &session));
    handshake(phoenix_key_scheme(&key), &certificate);
    while (receive_record(&record) == APPLICATION_DATA) send_record(APPLICATION_DATA, &record);

    phoenix_session_close(session);
    phoenix_keyserver_close(keyserver);
    return close(client);
}
