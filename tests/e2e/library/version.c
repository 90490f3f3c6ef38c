#include <phoenix.h>
#include <stdio.h>

int main(void) {
    printf("%s%s", phoenix_version(), phoenix_last_error());
    return PHOENIX_OK;
}
