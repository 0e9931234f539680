// From sums to a result on a GPU. EPILOGUE is 0 in a kernel that leaves its sums to another.

typedef struct {
    GLOBAL const void *arrays[EXTRAS + 1];
    int codes, m, n, groups;
} epilogue_t;

#define EPILOGUE_ARGUMENTS {EXTRA_ARRAYS, codes, count, width, groups}

INLINE int is_past_groups(epilogue_t epilogue, int group) { return SCHEDULER == SLICED && group >= epilogue.groups; }

// An extra's element for row i and column j of A B, or past an edge the nearest. It takes two steps, so that a kernel can
// do other work while the load is under way. Branches would keep one load from starting before the last has ended.
INLINE uint fetch_extra(epilogue_t epilogue, int extra, int group, int i, int j) {
    const int axes = AXES_OF(extra), type = TYPE_OF(extra, epilogue.codes);
    if (axes != OF_MN && !type) return 0;
    i = min(i, epilogue.m - 1), j = min(j, epilogue.n - 1), group = min(group, epilogue.groups - 1);
    const ulong row = i + (SCHEDULER == BATCHED ? (ulong)group * epilogue.m : 0);
    const ulong at = axes == OF_M    ? row
                     : axes == OF_MN ? row * (epilogue.n / PAIR) + (uint)j / PAIR
                                     : j + (axes == OF_GN ? (ulong)group * epilogue.n : 0);
    // A float's two halves, or a 16-bit one twice.
    GLOBAL const ushort *halves = (GLOBAL const ushort *)epilogue.arrays[extra] + (at << (type == FP32));
    return halves[0] | (uint)halves[type == FP32] << 16;
}

INLINE float extra_of(epilogue_t epilogue, int extra, uint fetched) {
    const int type = TYPE_OF(extra, epilogue.codes);
    const float narrow = float_of(fetched, FP16), wide = float_of(type == BF16 ? fetched << 16 : fetched, FP32);
    return !type ? ABSENT_VALUE(extra) : type == FP16 ? narrow : wide;
}

INLINE float extra_at(epilogue_t epilogue, int extra, int group, int i, int j) {
    return extra_of(epilogue, extra, fetch_extra(epilogue, extra, group, i, j));
}

// A total is the sum over all of k. With WIDE_SUMS it is made of int32 parts that together may not fit one.
#if WIDE_SUMS
#ifdef __OPENCL_VERSION__
typedef long total_t;
#else
typedef long long total_t;
#endif
#define AS_FLOAT(total) (float)(total)
#define AS_TOTAL(part) (int)(part)
#else
typedef sum_t total_t;
#define AS_FLOAT(total) (INTEGER ? (float)(int)(total) : (float)(total))
#define AS_TOTAL(part) (part)
#endif

// For that row and column of Z. With GATED the second total is its neighbour along n.
INLINE result_t finish(epilogue_t epilogue, int group, int row, int column, total_t first, total_t second) {
#if EPILOGUE
    if (is_past_groups(epilogue, group)) return 0;
#define TOTAL(which) AS_FLOAT(which ? second : first)
#define ELEMENT(extra, which) extra_at(epilogue, extra, group, SWAP ? column : row, (SWAP ? row : column) + which)
    return APPLY_EPILOGUE(TOTAL, ELEMENT);
#else
    return first;
#endif
}
