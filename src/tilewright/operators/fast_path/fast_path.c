// Repeats a call that Python has checked and planned, on other arrays of the same outline.
//
// An outline is all that the checks went by, but for the addresses: each argument's type, each array's dtype,
// device, shape, strides and alignment, and the stream. Anything with no plan is left to Python to handle or explain.
//
// Python.h is not needed: native.py fills in the table of Python's functions, which are all of its stable ABI.
// OBJECT_BYTES is the size of an object's header, which ends with its type.

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void object;
typedef int64_t word;

struct {
    object *(*tuple_item)(object *, ptrdiff_t);
    ptrdiff_t (*tuple_size)(object *);
    object *(*new_tuple)(ptrdiff_t);
    int (*set_tuple_item)(object *, ptrdiff_t, object *);
    object *(*dict_item)(object *, object *);
    object *(*new_bytes)(const void *, ptrdiff_t);
    char *(*bytes_of)(object *);
    long long (*integer_of)(object *);
    object *(*new_integer)(long long);
    double (*real_of)(object *);
    double (*imaginary_of)(object *);
    object *(*attribute)(object *, object *);
    object *(*call)(object *);
    object *(*call_with)(object *, ...);
    void (*hold)(object *);
    void (*drop)(object *);
    object *(*error)(void);
    void (*clear_error)(void);
    void *(*release_gil)(void);
    void (*take_gil)(void *);
    object *none, *not_implemented, *false_;
} python;

typedef struct { char opaque[OBJECT_BYTES - sizeof(void *)]; object *type; } header_t;
// How NumPy's arrays and dtypes begin, in every release.
typedef struct { header_t header; object *scalar_type; char kind, code, byte_order; } descr_t;
typedef struct {
    header_t header;
    char *data;
    int ndim;
    ptrdiff_t *shape, *strides;
    object *base;
    descr_t *descr;
    int flags;
} ndarray_t;
// DLPack's DLTensor.
typedef struct {
    char *data;
    int32_t device_type, device_index, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    word *shape, *strides;
    uint64_t offset;
} tensor_t;

enum { MAX_ARGUMENTS = 64, MAX_AXES = 8, MAX_WORDS = 5 + 2 * MAX_AXES, MAX_ALIGNMENT = 16, WRITEABLE = 0x400 };
// The items of a Reader and of a plan's tuple.
enum { PROBE, STREAM, TENSORS };
// Those of a TensorReader.
enum { EXCHANGE, OFFSET, STORAGE_OF, STORAGE_BYTES, GRADIENT_FLAG, GRADIENTS_ON, LAZY_TESTS, MODE_TESTS };
enum { PACKED, ALLOCATE, BEFORE, AFTER, FAIL };

// A packed plan is this, then its ranges, pairs, patches, changed positions and steps, and then the requests.
// `result` is the position of the array to return, or -1. If that argument is None, ALLOCATE makes it from `like`.
typedef struct { word ranges, pairs, patches, changed, steps, request_bytes, result, like; } plan_t;
// An integer argument must be in this range.
typedef struct { word position, least, greatest; } range_t;
// Two arrays must not meet, unless they may be one array and are.
typedef struct { word one, one_bytes, other, other_bytes, may_be_one; } pair_t;
// An argument goes into the requests, as an address, an integer of so many bytes, or a part of a number.
typedef struct { word offset, position, kind, bytes; } patch_t;
enum { ADDRESS, INTEGER, REAL_PART, IMAGINARY_PART };
typedef struct { word function, offset, has_status; } step_t;

static object *held(object *value) { return python.hold(value), value; }

// The argument may be NULL, for none. Returns -1 if the function raises.
static word integer_from(object *function, object *argument) {
    object *answer = python.call_with(function, argument, NULL);
    const word value = answer ? python.integer_of(answer) : -1;
    python.drop(answer);
    return value;
}

// Whether a tensor's storage holds all its elements: storage can be shrunk or freed under its views.
static int has_memory(object *array, object *tensors, const tensor_t *tensor, word address) {
    word last = 0;
    for (int i = 0; i < tensor->ndim; i++) {
        if (!tensor->shape[i]) return 1;
        last += (tensor->shape[i] - 1) * tensor->strides[i];
    }
    const word offset = integer_from(python.tuple_item(tensors, OFFSET), array), itemsize = tensor->bits / 8;
    // A view of storage that is not there has its offset for an address.
    if (offset < 0 || !address || address == offset * itemsize) return 0;
    object *storage = python.call_with(python.tuple_item(tensors, STORAGE_OF), array, NULL);
    const word bytes = storage ? integer_from(python.tuple_item(tensors, STORAGE_BYTES), storage) : -1;
    python.drop(storage);
    return (offset + last + 1) * itemsize <= bytes;
}

// Takes the reference to `answer`, which is NULL if its function raised.
static int is(object *answer, object *expected) { return python.drop(answer), answer == expected; }

// Whether a tensor's memory holds its values as they are, and autograd is not following it.
static int is_plain(object *array, object *tensors) {
    object *tests = python.tuple_item(tensors, LAZY_TESTS);
    for (ptrdiff_t i = python.tuple_size(tests); i--;)
        if (!is(python.call_with(python.tuple_item(tests, i), array, NULL), python.false_)) return 0;
    return is(python.attribute(array, python.tuple_item(tensors, GRADIENT_FLAG)), python.false_) ||
           (!python.error() && is(python.call(python.tuple_item(tensors, GRADIENTS_ON)), python.false_));
}

// Whether no tracer or other mode of the library would miss the call.
static int in_plain_mode(object *tensors) {
    object *tests = python.tuple_item(tensors, MODE_TESTS);
    for (ptrdiff_t i = python.tuple_size(tests); i--;) {
        object *test = python.tuple_item(tests, i);
        if (!is(python.call(python.tuple_item(test, 0)), python.tuple_item(test, 1))) return 0;
    }
    return 1;
}

// Writes an array's dtype, device, alignment, count of axes, shape and strides. Returns their end, or NULL.
static word *describe(object *array, int is_new, object *reader, word *words, word *address) {
    object *probe = python.tuple_item(reader, PROBE), *tensors = python.tuple_item(reader, TENSORS);
    word *axes = words + 4, ndim;
    if (tensors != python.none && !is_new && !is_plain(array, tensors)) return NULL;
    if (tensors != python.none && probe == python.none) {
        const word exchange = python.integer_of(python.tuple_item(tensors, EXCHANGE));
        tensor_t tensor;
        if (((int (*)(object *, tensor_t *))exchange)(array, &tensor)) return python.clear_error(), NULL;
        if ((ndim = tensor.ndim) > MAX_AXES || (ndim && !tensor.strides)) return NULL;
        *address = (word)(tensor.data + tensor.offset);
        if (!is_new && !has_memory(array, tensors, &tensor, *address)) return NULL;
        words[0] = tensor.code | tensor.bits << 8 | (word)tensor.lanes << 16;
        words[1] = (word)tensor.device_type << 32 | (uint32_t)tensor.device_index;
        for (int i = 0; i < ndim; i++) axes[i] = tensor.shape[i], axes[ndim + i] = tensor.strides[i] * tensor.bits / 8;
    } else if (probe != python.none) {
        object *facts = python.call_with(probe, array, NULL);
        object *shape = facts && facts != python.none ? python.tuple_item(facts, 3) : NULL;
        if ((ndim = shape ? python.tuple_size(shape) : MAX_AXES + 1) <= MAX_AXES) {
            object *strides = python.tuple_item(facts, 4);
            *address = python.integer_of(python.tuple_item(facts, 0));
            words[0] = (word)python.tuple_item(facts, 1), words[1] = python.integer_of(python.tuple_item(facts, 2));
            for (int i = 0; i < ndim; i++) {
                axes[i] = python.integer_of(python.tuple_item(shape, i));
                axes[ndim + i] = python.integer_of(python.tuple_item(strides, i));
            }
        }
        python.drop(facts);
        if (ndim > MAX_AXES) return NULL;
    } else {
        const ndarray_t *own = array;
        if ((ndim = own->ndim) > MAX_AXES) return NULL;
        *address = (word)own->data;
        // Structured types share one scalar type.
        words[0] = own->descr->kind == 'V' ? (word)own->descr : (word)own->descr->scalar_type;
        words[1] = (own->flags & WRITEABLE) | (unsigned char)own->descr->byte_order;
        for (int i = 0; i < ndim; i++) axes[i] = own->shape[i], axes[ndim + i] = own->strides[i];
    }
    const word bits = *address | MAX_ALIGNMENT;
    words[2] = bits & -bits, words[3] = ndim;
    return axes + 2 * ndim;
}

// Writes the outline, and each argument's address or 0. Returns the outline's end, or NULL.
static word *outline_of(object *readers, object *arguments, word *words, word *addresses) {
    const ptrdiff_t count = python.tuple_size(arguments);
    object *last = NULL;
    for (ptrdiff_t i = 0; i < count; i++) {
        header_t *argument = python.tuple_item(arguments, i);
        object *reader = python.dict_item(readers, argument->type);
        *words++ = (word)argument->type, addresses[i] = 0;
        if (!reader) continue;
        if (!(words = describe(argument, 0, reader, words, addresses + i))) return NULL;
        last = reader;
    }
    *words = 0;
    if (!last) return words + 1;

    // Only calls whose arrays are all of one library have plans.
    object *tensors = python.tuple_item(last, TENSORS), *current_stream = python.tuple_item(last, STREAM);
    if (tensors != python.none && !in_plain_mode(tensors)) return NULL;
    if (current_stream != python.none && (*words = integer_from(current_stream, NULL)) == -1) return NULL;
    return words + 1;
}

// Without the GIL. Returns the status of the step that failed, which is then in `failed`.
static int run_steps(const step_t *steps, word count, const char *requests, word *failed) {
    int status = 0;
    void *thread = python.release_gil();
    for (word i = 0; i < count && !status; *failed = i++) {
        if (steps[i].has_status) status = ((int (*)(const void *))steps[i].function)(requests + steps[i].offset);
        else ((void (*)(const void *))steps[i].function)(requests + steps[i].offset);
    }
    python.take_gil(thread);
    return status;
}

static int in_ranges(const range_t *ranges, word count, object *arguments) {
    for (const range_t *range = ranges; range < ranges + count; range++) {
        const word value = python.integer_of(python.tuple_item(arguments, range->position));
        if (value == -1 && python.error()) return python.clear_error(), 0;
        if (value < range->least || value > range->greatest) return 0;
    }
    return 1;
}

static int apart(const pair_t *pairs, word count, const word *addresses) {
    for (const pair_t *pair = pairs; pair < pairs + count; pair++) {
        const word distance = addresses[pair->other] - addresses[pair->one];
        if (distance < pair->one_bytes && -distance < pair->other_bytes && (distance || !pair->may_be_one)) return 0;
    }
    return 1;
}

static int put(const patch_t *patch, char *place, object *argument, word address) {
    if (patch->kind == ADDRESS || patch->kind == INTEGER) {
        // Its range has been checked, and the low bytes come first.
        const word value = patch->kind == ADDRESS ? address : python.integer_of(argument);
        memcpy(place, &value, patch->bytes);
        return 1;
    }
    const double value = patch->kind == REAL_PART ? python.real_of(argument) : python.imaginary_of(argument);
    if (value == -1 && python.error()) return python.clear_error(), 0;
    if (patch->bytes == sizeof(double)) return memcpy(place, &value, sizeof value), 1;
    memcpy(place, &(float){value}, sizeof(float));
    return !(fabs(value) > FLT_MAX && isfinite(value));
}

// Whether a function of the plan is None, or returns without raising.
static int called(object *function, object *argument) {
    object *answer = function == python.none ? held(function) : python.call_with(function, argument, NULL);
    python.drop(answer);
    return answer != NULL;
}

// Returns the call's result, NULL with an error, or NotImplemented with no new reference if nothing has run.
static object *follow_plan(object *tuple, object *readers, object *arguments, word *addresses) {
    const plan_t *plan = (plan_t *)python.bytes_of(python.tuple_item(tuple, PACKED));
    const range_t *ranges = (range_t *)(plan + 1);
    const pair_t *pairs = (pair_t *)(ranges + plan->ranges);
    const patch_t *patches = (patch_t *)(pairs + plan->pairs);
    const word *changed = (word *)(patches + plan->patches);
    const step_t *steps = (step_t *)(changed + plan->changed);
    if (!in_ranges(ranges, plan->ranges, arguments) || !apart(pairs, plan->pairs, addresses))
        return python.not_implemented;

    object *result = held(plan->result < 0 ? python.none : python.tuple_item(arguments, plan->result));
    int fine = 1;
    if (plan->result >= 0 && result == python.none) {
        python.drop(result);
        result = python.call_with(python.tuple_item(tuple, ALLOCATE), python.tuple_item(arguments, plan->like), NULL);
        if (!result) return NULL;
        word words[MAX_WORDS];
        object *reader = python.dict_item(readers, ((header_t *)result)->type);
        fine = reader && describe(result, 1, reader, words, addresses + plan->result) && words[2] == MAX_ALIGNMENT;
    }
    word requests[plan->request_bytes / sizeof(word) + 1], failed = 0;
    memcpy(requests, steps + plan->steps, plan->request_bytes);
    for (const patch_t *patch = patches; fine && patch < patches + plan->patches; patch++)
        fine = put(patch, (char *)requests + patch->offset, python.tuple_item(arguments, patch->position),
                   addresses[patch->position]);
    if (!fine) return python.drop(result), python.not_implemented;
    if (!called(python.tuple_item(tuple, BEFORE), NULL)) return python.drop(result), NULL;

    const int status = run_steps(steps, plan->steps, (char *)requests, &failed);
    if (status && !failed) return python.drop(result), python.not_implemented;
    object *ending = python.tuple_item(tuple, status ? FAIL : AFTER);
    if (ending == python.none) return result;
    object *argument = status ? python.new_integer(status) : python.new_tuple(plan->changed);
    for (word i = 0; argument && !status && i < plan->changed; i++)
        python.set_tuple_item(argument, i, held(python.tuple_item(arguments, changed[i])));
    fine = argument && called(ending, argument);
    python.drop(argument);
    return fine ? result : (python.drop(result), NULL);
}

// The three functions below are Python builtins of one argument. `self` is a tuple of two dictionaries: a Reader
// for each type of array, and a tuple of plans for each outline.

// Takes a call's arguments. Returns its result, or NotImplemented.
static object *call(object *self, object *arguments) {
    const ptrdiff_t count = python.tuple_size(arguments);
    if (count > MAX_ARGUMENTS) return held(python.not_implemented);
    object *readers = python.tuple_item(self, 0), *result = python.not_implemented;
    word words[count * MAX_WORDS + 1], addresses[count + 1];
    const word *end = outline_of(readers, arguments, words, addresses);
    object *key = end ? python.new_bytes(words, (end - words) * sizeof(word)) : NULL;
    object *plans = key ? held(python.dict_item(python.tuple_item(self, 1), key)) : NULL;
    for (ptrdiff_t i = 0; plans && i < python.tuple_size(plans) && result == python.not_implemented; i++) {
        result = follow_plan(python.tuple_item(plans, i), readers, arguments, addresses);
        if (result == python.not_implemented && python.error()) result = NULL;
    }
    // Ctrl-C can arrive in any Python function that was called.
    if (result == python.not_implemented) result = python.error() ? NULL : held(result);
    python.drop(plans), python.drop(key);
    return result;
}

// Takes any number of arguments. Returns words: their addresses, and then their outline. Or None if they have none.
static object *outline(object *self, object *arguments) {
    const ptrdiff_t count = python.tuple_size(arguments);
    word *words = malloc((count * (MAX_WORDS + 1) + 1) * sizeof(word));
    const word *end = words ? outline_of(python.tuple_item(self, 0), arguments, words + count, words) : NULL;
    object *result = end ? python.new_bytes(words, (end - words) * sizeof(word)) : python.error() ? NULL : held(python.none);
    free(words);
    return result;
}

// Takes a packed plan that has nothing but steps. Returns the status, and the step that gave it, in one integer.
static object *run(object *self, object *packed) {
    const plan_t *plan = (plan_t *)python.bytes_of(packed);
    const step_t *steps = (step_t *)(plan + 1);
    word failed = 0;
    const int status = run_steps(steps, plan->steps, (char *)(steps + plan->steps), &failed);
    return python.new_integer(status ? (uint32_t)status | failed << 32 : 0);
}

enum { METH_O = 0x8 };
struct { const char *name; void *entry; int flags; const char *doc; }
    call_method = {"call", call, METH_O}, outline_method = {"outline", outline, METH_O}, run_method = {"run", run, METH_O};
