/* Calls `model_run` of any library: library_driver LIBRARY THREADS BUFFERS SIZES.
 *
 * Standard input has each buffer's length and contents, and then the sizes. The buffers go to standard output
 * afterwards. Each ends at an unreadable page, so that reading past its end is a crash rather than luck.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FOUR(n) words[n], words[n + 1], words[n + 2], words[n + 3]
#define SIXTEEN(n) FOUR(n), FOUR(n + 4), FOUR(n + 8), FOUR(n + 12)

static void take(void *target, size_t length) {
    if (fread(target, 1, length, stdin) != length) abort();
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (count != 5 || !library) return fputs(dlerror(), stderr), 100;
    int buffers = atoi(arguments[3]), sizes = atoi(arguments[4]);
    int64_t words[48], lengths[48], page = getpagesize();
    if (buffers + sizes > 48) abort();
    for (int n = 0; n < buffers; n++) {
        take(&lengths[n], 8);
        int64_t room = (lengths[n] + page - 1) / page * page;
        char *memory = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(memory + room, page, PROT_NONE);
        words[n] = (int64_t)(memory + room - lengths[n]);
        take((void *)words[n], lengths[n]);
    }
    take(words + buffers, 8 * sizes);

    void *model = ((void *(*)(int))dlsym(library, "model_create"))(atoi(arguments[2]));
    /* Every argument is a word, and a function ignores those that it does not take. */
    int status = ((int (*)(void *, ...))dlsym(library, "model_run"))(model, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32));
    fputs(((const char *(*)(void *))dlsym(library, "model_error"))(model), stderr);
    ((void (*)(void *))dlsym(library, "model_destroy"))(model);
    for (int n = 0; n < buffers; n++) fwrite((void *)words[n], 1, lengths[n], stdout);
    return status;
}
