// Storing values: as they are, as floats, or as codes of a dictionary.

// `entry_bytes` is what the stream holds for an entry: 1 for a code, 0 for a single value.
// The dictionary is sorted from code 1 on, and has `codes` of them.
typedef struct {
    const real *dictionary;
    int codes, entry_bytes, as_floats;
} coding_t;

// Lists the distinct values in rising order, from dictionary[1]. Returns how many, or 256 if there are
// more than 255, or one is not finite: padding multiplies a value by 0.
int list_values(const part_t *part, int entries, real *dictionary) {
    int count = 0;
    real *list = dictionary + 1, last = NAN, before = NAN;
    for (int e = 0; e < entries; e++) {
        const real value = part->values[e] + (real)0;
        if ((value == last) | (value == before)) continue;
        int at = 0;
        for (int step = 128; step; step /= 2) at += at + step <= count && list[at + step - 1] < value ? step : 0;
        if (at == count || list[at] != value) {
            if (count == 255 || !isfinite(value)) return 256;
            memmove(list + at + 1, list + at, (count++ - at) * sizeof(real));
            list[at] = value;
        }
        before = last, last = value;
    }
    return count;
}

#define FLOAT_RUN 4096
typedef struct { long entries; } misses_floats_t;

// A subnormal float does not count, since some processes flush those.
STEP(misses_floats)(const part_t *part, const void *own, long run) {
    for (long e = run * FLOAT_RUN; e < MIN((run + 1) * FLOAT_RUN, ((const misses_floats_t *)own)->entries); e++) {
        const real size = __builtin_fabs(part->values[e]);
        if (size && !(size >= __FLT_MIN__ && size <= __FLT_MAX__ && (float)size == size)) return 1;
    }
    return 0;
}

// Whether no value would change as a float.
int fit_floats(const part_t *part, int entries) {
    return !IN_PARALLEL(misses_floats, ((long)entries + FLOAT_RUN - 1) / FLOAT_RUN, entries);
}

static inline void clear_values(coding_t coding, char *to, size_t bytes) {
    if (coding.entry_bytes <= 1) {
        memset(to, 0, bytes);
        return;
    }
    if (coding.as_floats) {
        for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)to)[i] = -0.0f;
        return;
    }
#pragma omp simd
    for (size_t i = 0; i < bytes / sizeof(real); i++) ((real *)to)[i] = -0.0;
}

// Stores an entry as the slot `slot` of the step `step`, in steps of `slots`.
static inline __attribute__((always_inline)) void put_value(const part_t *part, coding_t coding, int masked, char *to,
                                                            size_t step, int slots, int slot, size_t entry) {
    if (coding.as_floats) {
        const int numbers = part->numbers;
        for (int n = 0; n < numbers; n++) {
            const real value = part->values[entry * numbers + n];
            ((float *)to)[(step * numbers + n) * slots + slot] = numbers > 1 ? value : value + (real)0;
        }
    } else if (coding.entry_bytes == sizeof(real)) {
        ((real *)to)[step * slots + slot] = part->values[entry] + (real)0;
    } else if (coding.entry_bytes == 0) {
        if (masked) to[step * MASK_BYTES(slots) + slot / 8] |= 1 << slot % 8;
    } else if (coding.entry_bytes == 1) {
        int code = 0;
        for (int jump = 128; jump; jump /= 2)
            code += code + jump <= coding.codes && coding.dictionary[code + jump] <= part->values[entry] ? jump : 0;
        to[step * slots + slot] = code;
    } else {
        const int numbers = part->numbers, reals = part->reals;
        for (int n = 0; n < numbers; n++)
            for (int r = 0; r < reals; r++) {
                const real value = part->values[(entry * numbers + n) * reals + r];
                // Dense blocks come with their gaps already marked as padding.
                ((real *)to)[((step * numbers + n) * slots + slot) * reals + r] = numbers > 1 ? value : value + (real)0;
            }
    }
}
