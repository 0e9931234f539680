// Launches a CUDA kernel from one packed request: the three driver calls that a launch takes cost a
// microsecond more when Python makes them. cuda.h is not needed, since the request carries the functions.

#include <stddef.h>

// CUlaunchAttribute and CUlaunchConfig.
typedef struct { int id, gap, value[16]; } __attribute__((aligned(8))) attribute_t;
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    attribute_t *attributes;
    unsigned attribute_count;
} config_t;

typedef struct {
    int (*get_context)(void **);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    int (*is_capturing)(void *, int *);
    int (*launch)(const config_t *, void *, void **, void **);
    void *context, *function, *stream;
    size_t grid[3], block[3], shared_bytes, overlap, unless_capturing, argument_bytes;
    char arguments[];
} request_t;

enum { CAPTURING = -1, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
enum { PARAM_END, PARAM_BUFFER_POINTER, PARAM_BUFFER_SIZE };

static int launch_in_context(request_t *request) {
    int capturing = 0;
    if (request->unless_capturing && (request->is_capturing(request->stream, &capturing) || capturing))
        return CAPTURING;
    void *extra[] = {(void *)PARAM_BUFFER_POINTER, request->arguments, (void *)PARAM_BUFFER_SIZE,
                     &request->argument_bytes, (void *)PARAM_END};
    const size_t *grid = request->grid, *block = request->block;
    attribute_t overlap = {PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
    const config_t config = {{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, request->shared_bytes,
                             request->stream, &overlap, request->overlap};
    return request->launch(&config, request->function, NULL, extra);
}

// Returns the driver's status, or the reason that it did not try.
int launch(request_t *request) {
    void *context = NULL;
    request->get_context(&context);
    if (context == request->context) return launch_in_context(request);
    int status = request->push_context(request->context);
    if (status) return status;
    status = launch_in_context(request);
    request->pop_context(&context);
    return status;
}
