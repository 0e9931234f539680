// Vectors of quantized weights along k. quantized.h has their layout.

enum { WEIGHT_BYTES = BLOCK_BYTES(sizeof(in_t)) };

// The block that has column j and element l of k.
INLINE const char *weight_block(matrix_t b, unsigned long j, unsigned long l) {
    return (const char *)b.at + (j / BLOCK_COLUMNS * parts(b.length, BLOCK_K) + l / BLOCK_K) * WEIGHT_BYTES;
}

INLINE floats factor_at(const char *block, unsigned long index) {
    typedef in_t unaligned_t __attribute__((aligned(1), may_alias));
    const in_t factor = ((const unaligned_t *)(block + CODE_BYTES))[index];
#if A_TYPE == FP32
    return factor - (floats){0};
#else
    const halves same = factor + (halves){0};
    return load_floats(&same, A_TYPE);
#endif
}

#define WORD_OF(x, lane) ((lane) % 8)
#define FIELD_OF(x, lane) ((lane) / 8 * WEIGHT_BITS)

// LANES weights of a block's column, from element l, which is a multiple of LANES.
INLINE floats weights_at(const char *block, unsigned long column, unsigned long l) {
    const char *from = block + WORDS_AT(column, l);
#if LANES == 16
    typedef unsigned short eight_t __attribute__((vector_size(16), aligned(1), may_alias));
    const halves own = __builtin_shufflevector(*(const eight_t *)from, *(const eight_t *)from, EACH_LANE(WORD_OF, 0));
#else
    const halves own = *(const halves *)(from + 2 * (l % 8));
#endif
    const words above = (unsigned)(32 - WEIGHT_BITS * (1 + l % RUN_K / 8)) - (words){EACH_LANE(FIELD_OF, 0)};
    floats values = __builtin_convertvector((ints)(extended(own) << above) >> (32 - WEIGHT_BITS), floats);
    if (WEIGHT_ZEROS) values -= factor_at(block, SCALE_AT(column, l) + BLOCK_COLUMNS);
    values *= factor_at(block, SCALE_AT(column, l));
    if (A_TYPE == FP16) return from_fp16(to_fp16(values));
    const words bits = (words)values;
    return A_TYPE == BF16 ? (floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : values;
}
