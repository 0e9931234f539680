// Queues an OpenCL kernel whose arguments are set. cl.h is not needed, since the request carries the function.

#include <pthread.h>
#include <stddef.h>

typedef struct {
    int (*enqueue)(void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void *, void *);
    void *queue, *kernel;
    size_t items[3], group[3];
} request_t;

// A forked child has none of the driver's threads, so what it queued would never run.
enum { CL_DEVICE_NOT_AVAILABLE = -2 };
static int forked;
static void note_fork(void) { forked = 1; }
static __attribute__((constructor)) void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

int enqueue(const request_t *request) {
    if (forked) return CL_DEVICE_NOT_AVAILABLE;
    return request->enqueue(request->queue, request->kernel, 3, NULL, request->items, request->group, 0, NULL, NULL);
}
