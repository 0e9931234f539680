// Launches a CUDA kernel from one packed request: the three driver calls that a launch takes cost a
// microsecond more when Python makes them. cuda.h is not needed, since cuda.py fills in `driver`.

#include <stddef.h>
#include <stdlib.h>

// CUlaunchAttribute and CUlaunchConfig.
typedef struct { int id, gap, value[16]; } __attribute__((aligned(8))) attribute_t;
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    attribute_t *attributes;
    unsigned attribute_count;
} config_t;

// A tensor map but for its address, which is at `offset` in the arguments. So is its count of lines at
// `lines_offset`, unless that is negative.
typedef struct {
    size_t offset;
    ptrdiff_t lines_offset;
    size_t sizes[5], strides[4];
    unsigned box[5], axes, type, swizzle;
} map_recipe_t;

// For a kernel that takes tensor maps: the offsets of its arguments follow the recipes.
typedef struct {
    size_t map_count, argument_count;
    map_recipe_t recipes[];
} mapping_t;

struct {
    int (*get_context)(void **);
    int (*get_device)(int *);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    int (*is_capturing)(void *, int *);
    int (*launch)(const config_t *, void *, void **, void **);
    int (*encode_map)(void *, int, unsigned, void *, const size_t *, const size_t *, const unsigned *, const unsigned *,
                      int, int, int, int);
    int (*launch_graph)(void *, void *);
    int (*create_user_object)(void **, void *, void (*)(void *), unsigned, unsigned);
    int (*retain_user_object)(void *, void *, unsigned, unsigned);
} driver;

// A request for a graph ends after `unless_capturing`, and its function is the graph. `attribute` is the id of a
// launch attribute to switch on, or 0.
typedef struct {
    void *context, *function, *stream;
    size_t device, unless_capturing;
    const mapping_t *mapping;
    size_t grid[3], block[3], shared_bytes, attribute, argument_bytes;
    char arguments[];
} request_t;

// The reasons not to try, which unlike the driver's statuses are negative.
enum { CAPTURING = -1, OTHER_CONTEXT = -2 };
enum { L2_PROMOTION_256_BYTES = 3, LAST_DEFAULT_STREAM = 2 };
enum { PARAM_END, PARAM_BUFFER_POINTER, PARAM_BUFFER_SIZE };

// The compiler aligns a map to a place that only the driver knows, so the parameters go one by one.
static int launch_with_maps(request_t *request, const config_t *config) {
    const mapping_t *mapping = request->mapping;
    const size_t count = mapping->map_count, *offsets = (const size_t *)(mapping->recipes + count);
    struct { _Alignas(128) char opaque[128]; } maps[count];
    void *parameters[count + mapping->argument_count];
    for (size_t i = 0; i < count; i++) {
        map_recipe_t recipe = mapping->recipes[i];
        void *address = *(void **)(request->arguments + recipe.offset);
        if (recipe.lines_offset >= 0) recipe.sizes[1] = *(int *)(request->arguments + recipe.lines_offset);
        const int status =
            driver.encode_map(maps + i, recipe.type, recipe.axes, address, recipe.sizes, recipe.strides, recipe.box,
                              (unsigned[]){1, 1, 1, 1, 1}, 0, recipe.swizzle, L2_PROMOTION_256_BYTES, 0);
        if (status) return status;
        parameters[i] = maps + i;
    }
    for (size_t i = 0; i < mapping->argument_count; i++) parameters[count + i] = request->arguments + offsets[i];
    return driver.launch(config, request->function, parameters, NULL);
}

static int launch_in_context(request_t *request) {
    void *extra[] = {(void *)PARAM_BUFFER_POINTER, request->arguments, (void *)PARAM_BUFFER_SIZE,
                     &request->argument_bytes, (void *)PARAM_END};
    const size_t *grid = request->grid, *block = request->block;
    attribute_t attribute = {request->attribute, .value = {1}};
    const config_t config = {{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, request->shared_bytes,
                             request->stream, &attribute, request->attribute != 0};
    if (request->mapping) return launch_with_maps(request, &config);
    return driver.launch(&config, request->function, NULL, extra);
}

static int replay_in_context(request_t *request) { return driver.launch_graph(request->function, request->stream); }

static int unless_capturing(request_t *request, int action(request_t *)) {
    int capturing = 0;
    if (request->unless_capturing && (driver.is_capturing(request->stream, &capturing) || capturing)) return CAPTURING;
    return action(request);
}

static int in_context(request_t *request, int action(request_t *)) {
    void *context = NULL;
    driver.get_context(&context);
    if (context == request->context) return unless_capturing(request, action);
    // The default streams' handles mean those of the current context, which may be a green one on this device.
    int device;
    if (context && (size_t)request->stream <= LAST_DEFAULT_STREAM && !driver.get_device(&device) &&
        (size_t)device == request->device)
        return OTHER_CONTEXT;
    int status = driver.push_context(request->context);
    if (status) return status;
    status = unless_capturing(request, action);
    driver.pop_context(&context);
    return status;
}

// Each returns the driver's status, or the reason that it did not try.
int launch(request_t *request) { return in_context(request, launch_in_context); }
int replay(request_t *request) { return in_context(request, replay_in_context); }

static void note_release(void *flag) { __atomic_store_n((int *)flag, 1, __ATOMIC_RELEASE); }

// Gives a flag that is set once the graph, and every copy of it, has been destroyed. The caller then frees it.
int watch_graph(void *graph, int **flag) {
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1, OUT_OF_MEMORY = 2 };
    void *object;
    if (!(*flag = calloc(1, sizeof **flag))) return OUT_OF_MEMORY;
    const int status = driver.create_user_object(&object, *flag, note_release, 1, NO_DESTRUCTOR_SYNC);
    return status ? status : driver.retain_user_object(graph, object, 1, MOVE);
}
