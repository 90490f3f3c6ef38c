/* A PKCS#11 module that stands before SoftHSM's, and that a test steers with files in the folder
 * $DEVICE. Each signature leaves a file "session-N", and waits while there is a file "stall". A
 * file "reset" makes the next one find the device gone. If it can read $PRY, it writes "pried". */

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SIGN_INIT = 42, FUNCTIONS = 68, GENERAL_ERROR = 0x05, DEVICE_REMOVED = 0x32 };

typedef unsigned long word;
static struct list {
    unsigned char version[2];
    void *functions[FUNCTIONS];
} ours, *theirs;

static const char *path(const char *name) {
    static _Thread_local char whole[4096];
    snprintf(whole, sizeof whole, "%s/%s", getenv("DEVICE"), name);
    return whole;
}

static word sign_init(word session, void *mechanism, word key) {
    char name[64];
    if (unlink(path("reset")) == 0) return DEVICE_REMOVED;
    snprintf(name, sizeof name, "session-%lu", session);
    close(creat(path(name), 0600));
    while (access(path("stall"), F_OK) == 0) usleep(5000);
    return ((word(*)(word, void *, word))theirs->functions[SIGN_INIT])(session, mechanism, key);
}

word C_GetFunctionList(struct list **list) {
    void *module = dlopen(getenv("MODULE"), RTLD_NOW);
    if (!module) return GENERAL_ERROR;
    ((word(*)(struct list **))dlsym(module, "C_GetFunctionList"))(&theirs);
    if (open(getenv("PRY"), O_RDONLY) >= 0) close(creat(path("pried"), 0600));
    ours = *theirs;
    ours.functions[SIGN_INIT] = (void *)sign_init;
    *list = &ours;
    return 0;
}
