// The first phase of a program that quantizes its A, as quantized.h says. The members share the rows.

#define QUANTIZED (SWAP ? B_TYPE : A_TYPE)

typedef struct {
    const char *given;
    unsigned char *codes;
    float *scales;
    long m, k, members;
} activations_t;

// Zeros follow a row's end.
INLINE floats activations_at(const char *row, long l, long k) {
    enum { BYTES = ACTIVATIONS == FP32 ? 4 : 2 };
    if (l + LANES <= k) return load_floats(row + l * BYTES, ACTIVATIONS);
    float last[LANES] = {0};
    return load_floats(__builtin_memcpy(last, row + l * BYTES, (k - l) * BYTES), ACTIVATIONS);
}

static void quantize_rows(void *argument, int member) {
    const activations_t own = *(activations_t *)argument;
    for (long i = own.m * member / own.members; i < own.m * (member + 1) / own.members; i++) {
        const char *row = own.given + i * own.k * (ACTIVATIONS == FP32 ? 4 : 2);
        ints most = {0};
        for (long l = 0; l < own.k; l += LANES) {
            const ints sizes = (ints)activations_at(row, l, own.k) & 0x7fffffff;
            most = (ints)choose(sizes > most, (words)sizes, (words)most);
        }
        int greatest = 0;
        for (int lane = 0; lane < LANES; lane++) greatest = most[lane] > greatest ? most[lane] : greatest;
        const float inverse = 1 / (own.scales[i] = row_scale(greatest, QUANTIZED));
        for (long l = 0; l < own.k; l += LANES) {
            float values[LANES];
            unsigned codes[LANES];
            *(floats *)values = activations_at(row, l, own.k) * inverse;
            EACH_LANE_AT_ONCE for (int lane = 0; lane < LANES; lane++) codes[lane] = byte_of(values[lane], QUANTIZED);
            const bytes_t bytes = __builtin_convertvector(*(words *)codes, bytes_t);
            if (l + LANES <= own.k) __builtin_memcpy(own.codes + i * own.k + l, &bytes, LANES);
            else __builtin_memcpy(own.codes + i * own.k + l, &bytes, own.k - l);
        }
    }
}
