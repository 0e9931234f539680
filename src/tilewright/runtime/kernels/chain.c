// Calls the functions of several programs in turn, each with its request, and stops at the first that fails.

#include <stddef.h>

typedef struct {
    size_t count, has_status;
    struct { void (*function)(const void *); const void *request; } steps[];
} chain_t;

int run_chain(const chain_t *chain) {
    for (size_t i = 0; i < chain->count; i++) {
        const void *function = chain->steps[i].function, *request = chain->steps[i].request;
        if (chain->has_status) {
            const int status = ((int (*)(const void *))function)(request);
            if (status) return status;
        } else {
            chain->steps[i].function(request);
        }
    }
    return 0;
}
