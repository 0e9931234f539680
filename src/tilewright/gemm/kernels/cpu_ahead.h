// Fetching a patch of a matrix into the second cache while the one before it is multiplied.
//
// It goes in the order of memory, whatever order the micro-kernel reads in, and a few cache lines at each
// turn of that kernel's loop, since a burst would stall it.

// Cells in a cache line.
enum { LINE = 16, LINE_BYTES = 64 };

typedef struct {
    // Where it has got to in the current row, and that row's end.
    const char *at, *stop;
    long rows_left, row_bytes, pitch_bytes, lines_a_turn;
} ahead_t;

INLINE ahead_t patch(const void *at, long rows, long row_bytes, long pitch_bytes, long turns) {
    const long lines = rows * parts(row_bytes, LINE_BYTES);
    return (ahead_t){at, (const char *)at + row_bytes, rows, row_bytes, pitch_bytes, lines / (turns + 1) + 1};
}

INLINE void fetch_ahead(ahead_t *ahead) {
    if (!ahead->rows_left) return;
    long count = ahead->lines_a_turn;
    do {
        __builtin_prefetch(ahead->at, 0, 2);
        if (__builtin_expect((ahead->at += LINE_BYTES) < ahead->stop, 1)) continue;
        ahead->stop += ahead->pitch_bytes;
        ahead->at = (const char *)((long)(ahead->stop - ahead->row_bytes) & -LINE_BYTES);
        if (!--ahead->rows_left) return;
    } while (--count);
}
