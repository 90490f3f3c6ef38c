/* Runs exchanges through the real libmodsecurity, for the agreement tests.
 *
 * The arguments are rule files. Standard input has exchanges, each a series of fields, and each
 * field a decimal length, a colon and the bytes. For each exchange the output has ModSecurity's
 * log lines and then a line with a full stop. */

#include <modsecurity/modsecurity.h>
#include <modsecurity/rules_set.h>
#include <modsecurity/transaction.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    char *text;
    size_t length;
} Field;

#define BYTES(field) (const unsigned char *)(field).text, (field).length

static Field next_field(void) {
    Field field;
    if (scanf("%zu", &field.length) != 1 || getchar() != ':') exit(feof(stdin) ? 0 : 1);
    field.text = calloc(field.length + 1, 1);
    if (!field.text || fread(field.text, 1, field.length, stdin) != field.length) exit(1);
    return field;
}

static int next_number(void) {
    Field field = next_field();
    int number = atoi(field.text);
    free(field.text);
    return number;
}

static void print_log_line(void *unused, const void *line) {
    (void)unused;
    puts(line);
}

static void run_exchange(ModSecurity *engine, RulesSet *rules) {
    Field method = next_field(), target = next_field(), version = next_field();
    Transaction *transaction = msc_new_transaction(engine, rules, NULL);
    msc_process_connection(transaction, "192.0.2.7", 50000, "192.0.2.1", 443);
    msc_process_uri(transaction, target.text, method.text, version.text);
    for (int left = next_number(); left > 0; left--) {
        Field name = next_field(), value = next_field();
        msc_add_n_request_header(transaction, BYTES(name), BYTES(value));
        free(name.text);
        free(value.text);
    }
    msc_process_request_headers(transaction);

    Field body = next_field();
    msc_append_request_body(transaction, BYTES(body));
    msc_process_request_body(transaction);

    msc_add_response_header(transaction, (const unsigned char *)"Content-Type",
                            (const unsigned char *)"text/html");
    msc_process_response_headers(transaction, next_number(), "HTTP/1.1");
    Field response = next_field();
    msc_append_response_body(transaction, BYTES(response));
    msc_process_response_body(transaction);
    msc_process_logging(transaction);
    msc_transaction_cleanup(transaction);
    puts(".");

    Field used[] = {method, target, version, body, response};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i].text);
}

int main(int count, char **arguments) {
    ModSecurity *engine = msc_init();
    RulesSet *rules = msc_create_rules_set();
    msc_set_log_cb(engine, print_log_line);
    for (int i = 1; i < count; i++) {
        const char *error = NULL;
        if (msc_rules_add_file(rules, arguments[i], &error) < 0) {
            fprintf(stderr, "%s\n", error);
            return 1;
        }
    }
    for (;;) run_exchange(engine, rules);
}
