// Queues an OpenCL kernel whose arguments are set. cl.h is not needed, since the request carries the function.

#include <stddef.h>

typedef struct {
    int (*enqueue)(void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void *, void *);
    void *queue, *kernel;
    size_t items[3], group[3];
} request_t;

int enqueue(const request_t *request) {
    return request->enqueue(request->queue, request->kernel, 3, NULL, request->items, request->group, 0, NULL, NULL);
}
