// Runs a list of CPU kernels over and over, until one of them sets a flag or the time is up.

#include <time.h>

typedef struct {
    void (*function)(const void *);
    const void *request;
} step_t;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void repeat(const step_t *steps, int count, const volatile int *flag, double seconds) {
    const double end = now() + seconds;
    do
        for (int i = 0; i < count; i++) steps[i].function(steps[i].request);
    while (!*flag && now() < end);
}
