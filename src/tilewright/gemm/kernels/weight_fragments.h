// From a block of quantized weights in shared memory to a tensor core's operand, two weights an instruction.
//
// A code that is put in the last bits of a float near 128, or 1024 in FP16, adds itself to that. Subtracting the same float
// with the zero point in it is exact, so the product with the scale is the only rounding.

constexpr int WEIGHT_BYTES = BLOCK_BYTES(2);
constexpr uint TOP_BIT = 0x10001 << (WEIGHT_BITS - 1), CODE_BITS = 2 * TOP_BIT - 0x10001;
constexpr uint CARRIER = X_TYPE == BF16 ? 0x43004300 : 0x64006400;
// BF16 has room for only seven bits.
constexpr bool SIGN_APART = X_TYPE == BF16 && WEIGHT_BITS == 8;

INLINE uint multiply_add_pairs(uint x, uint y, uint z) {
    asm("fma.rn" PTX(X_TYPE) "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

INLINE uint subtract_pairs(uint x, uint y) { return multiply_add_pairs(y, X_TYPE == BF16 ? 0xbf80bf80 : 0xbc00bc00, x); }

// (word & mask) ^ flips, as one instruction.
INLINE uint masked(uint word, uint mask, uint flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
    return word;
}

// A thread's share of 16 columns from `column` on, by 16 of k from `l` on. Its second and fourth pairs are 8 columns along,
// and its third and fourth 8 further in k.
INLINE void weight_fragments(uint (&four)[4], const char *block, int column, int l) {
    UNROLLED for (int i = 0; i < 4; i++) {
        const int own = column + THREAD_ID % 32 / 4 + i % 2 * 8;
        const uint word = ((const uint *)(block + WORDS_AT(own, l)))[THREAD_ID % 4];
        const uint codes = word >> (l % RUN_K / 8 + i / 2) * WEIGHT_BITS;
        const ushort *factors = (const ushort *)(block + CODE_BYTES) + SCALE_AT(own, l);
        const uint scale = __byte_perm(factors[0], 0, 0x1010), zero = WEIGHT_ZEROS ? __byte_perm(factors[BLOCK_COLUMNS], 0, 0x1010) : 0;
        uint steps;
        if (SIGN_APART) {
            steps = subtract_pairs(masked(codes, CODE_BITS - TOP_BIT, CARRIER), masked(codes, TOP_BIT, CARRIER));
            if (WEIGHT_ZEROS) steps = subtract_pairs(steps, zero);
        } else {
            const uint origin = WEIGHT_ZEROS ? subtract_pairs(CARRIER | TOP_BIT, zero ^ 0x80008000) : CARRIER | TOP_BIT;
            steps = subtract_pairs(masked(codes, CODE_BITS, CARRIER | TOP_BIT), origin);
        }
        // If the compiler moved this past a fence, each wgmma would have to wait for the one before.
        asm volatile("fma.rn" PTX(X_TYPE) "x2 %0, %1, %2, %3;" : "=r"(four[i]) : "r"(steps), "r"(scale), "r"(0x80008000));
    }
}

// A shorter way for BF16 weights with no zero points, where the caller can scale its sums after each group along k.
//
// A BF16 number with only its last eight bits set is that integer times 2^-133. So with a code there, one fused
// multiply-add removes its bias and scales it, with the same rounding as above. A whole scale times 2^133 would
// overflow, so only its significand is used: a weight is its fragment times 64 times its scale's power of two.
constexpr float FRAGMENT_FACTOR = 64;

INLINE void significand_fragments(uint (&four)[4], float (&powers)[2], const char *block, int column, int l) {
    UNROLLED for (int i = 0; i < 4; i++) {
        const int own = column + THREAD_ID % 32 / 4 + i % 2 * 8, at = (l % RUN_K / 8 + i / 2) * WEIGHT_BITS, up = at % 8;
        const uint word = ((const uint *)(block + WORDS_AT(own, l)))[THREAD_ID % 4];
        const uint scale = __byte_perm(((const ushort *)(block + CODE_BYTES))[SCALE_AT(own, l)], 0, 0x1010);
        const auto times_two_to = [&](int power, uint sign) { return masked(scale, 0x7f007f, (sign | (127 + power) << 7) * 0x10001); };
        const uint biased = masked(word >> (at - up), CODE_BITS << up, TOP_BIT << up);
        four[i] = multiply_add_pairs(biased, times_two_to(127 - up, 0), times_two_to(WEIGHT_BITS - 7, 0x8000));
        powers[i % 2] = __uint_as_float(scale & 0xff800000);
    }
}
