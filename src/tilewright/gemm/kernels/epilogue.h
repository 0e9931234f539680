// From a sum to a result on a GPU. EPILOGUE is the form, or PLAIN in a kernel that leaves its sums to another.
//
// A factor is the bias or the scale of one of Z's rows or columns.

#define ROW_FACTORS (EPILOGUE == SCALED || (EPILOGUE == GELU && SWAP))
#define COLUMN_FACTORS (EPILOGUE == SCALED || (EPILOGUE == GELU && !SWAP))

typedef struct {
    GLOBAL const void *at;
    int type;
} factors_t;

typedef struct { factors_t of_rows, of_columns; } epilogue_t;

INLINE epilogue_t epilogue_of(GLOBAL const void *first, GLOBAL const void *second, int codes) {
    const factors_t of_n = {first, codes & 15}, of_m = {second, EPILOGUE == SCALED ? codes >> 4 : 0};
    epilogue_t epilogue;
    epilogue.of_rows = SWAP ? of_n : of_m, epilogue.of_columns = SWAP ? of_m : of_n;
    return epilogue;
}

// In two steps, so that a kernel can do other work while the load is under way.
INLINE uint fetch_factor(factors_t factors, int index, int size) {
    if ((EPILOGUE != GELU && EPILOGUE != SCALED) || !factors.type || index >= size) return 0;
    return factors.type == FP32 ? ((GLOBAL const uint *)factors.at)[index] : ((GLOBAL const ushort *)factors.at)[index];
}

INLINE float factor_of(factors_t factors, uint fetched) {
    return factors.type ? float_of(fetched, factors.type) : EPILOGUE == SCALED;
}

INLINE float factor_at(factors_t factors, int index, int size) {
    return factor_of(factors, fetch_factor(factors, index, size));
}

// Not by the GPU's tanh, which is good to only 11 bits.
INLINE float gelu(float x) {
    const float exponent = x * (GELU_LINEAR + GELU_CUBIC * (x * x));
#if CAPABILITY
    float power, share;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + power));
    return x * share;
#else
    return x / (1 + exp2(exponent));
#endif
}

// A total is the sum over all of k. With WIDE_SUMS it is made of int32 parts that together may not fit one.
#if WIDE_SUMS
#ifdef __OPENCL_VERSION__
typedef long total_t;
#else
typedef long long total_t;
#endif
#define SIGNED_TOTAL(total) (total)
#define AS_TOTAL(part) (int)(part)
#else
typedef sum_t total_t;
#define SIGNED_TOTAL(total) (int)(total)
#define AS_TOTAL(part) (part)
#endif

INLINE result_t finish(total_t sum, float of_row, float of_column) {
#if EPILOGUE == GELU
    return gelu(sum + (SWAP ? of_row : of_column));
#elif EPILOGUE == SCALED
    return (float)SIGNED_TOTAL(sum) * (SWAP ? of_row : of_column) * (SWAP ? of_column : of_row);
#else
    return sum;
#endif
}
