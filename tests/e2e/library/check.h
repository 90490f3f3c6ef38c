#include <stdio.h>
#include <stdlib.h>

// `EXPLAIN()` prints what the library under test has to say.
#define CHECK(holds)                                             \
    do {                                                         \
        if (!(holds)) {                                          \
            fprintf(stderr, "line %d: %s\n", __LINE__, #holds); \
            EXPLAIN();                                           \
            exit(1);                                             \
        }                                                        \
    } while (0)
