// Quantized weights and activations, in C, CUDA and OpenCL.
//
// With WEIGHT_BITS of 4 or 8, B is in blocks of 64 columns by 128 of k. Those of the first 64 columns come first, in
// the order of k. A block holds:
//
// - WEIGHT_BITS runs along k. A run has eight 16-bit words for each column in turn. From the low end, field i of word j is
//   the signed code for the run's element 8 i + j. So 32 bits of a run are what one thread gives a tensor core.
// - For each WEIGHT_GROUP of k, the columns' scales, and with WEIGHT_ZEROS then their zero points. Both have A's type.
//
// A weight is (code - zero point) * scale, rounded to A's type. Past n and k there are finite weights.

#define BLOCK_COLUMNS 64
#define BLOCK_K 128
#if WEIGHT_BITS
#define RUN_K (128 / WEIGHT_BITS)
#define CODE_BYTES (BLOCK_COLUMNS * BLOCK_K * WEIGHT_BITS / 8)
#define FACTORS_OF_GROUP (BLOCK_COLUMNS * (1 + WEIGHT_ZEROS))
#define BLOCK_BYTES(item) (CODE_BYTES + BLOCK_K / WEIGHT_GROUP * FACTORS_OF_GROUP * (item))
// Within a block: the bytes before a column's words of a run, and the elements after the codes before its scale.
#define WORDS_AT(column, l) ((l) / RUN_K * 16 * BLOCK_COLUMNS + 16 * (column))
#define SCALE_AT(column, l) ((l) / WEIGHT_GROUP * FACTORS_OF_GROUP + (column))
#endif

// A row of activations is divided by its scale, which takes its largest magnitude to the type's, and rounded to even.

typedef union { unsigned bits; float value; } word_t;

INLINE unsigned magnitude_bits(float value) {
    word_t word;
    word.value = value;
    return word.bits & 0x7fffffff;
}

// From the greatest magnitude_bits of a row, which are a NaN's if it has one. Its reciprocal must not overflow.
INLINE float row_scale(unsigned greatest, int type) {
    const word_t word = {greatest > 0x08000000 ? greatest : 0x08000000};
    return word.value / (type == FP8 ? 448 : 127);
}

INLINE unsigned char byte_of(float value, int type) {
    word_t word, whole;
    word.value = value;
    const unsigned size = word.bits & 0x7fffffff, sign = word.bits >> 24 & 0x80;
    // Here a float's last bit is worth 1, or the step of FP8's subnormal numbers.
    if (type != FP8) return whole.value = value + 0x1.8p23f, whole.bits;
    word.bits = size, whole.value = word.value + 0x1p14f;
    const unsigned normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
    return sign | (size < 121 << 23 ? whole.bits & 15 : normal < 126 ? normal : 126);
}

INLINE float float_of_fp8(unsigned code) {
    const unsigned size = code & 127;
    word_t word = {size == 127 ? 0x7fc00000 : (size + (120 << 3)) << 20};
    if (size < 8) word.value = size / 512.0f;
    word.bits |= (code & 128) << 24;
    return word.value;
}
