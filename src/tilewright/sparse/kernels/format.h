// The packed form of a matrix, shared by the packer and by every kernel.
//
// The entries lie in one stream, as tiles. A tile starts on a unit of 32 bytes and holds its
// values, then from the next unit its columns. With base >= 0 the columns are 16-bit offsets from
// base; with base = WIDE they are 32-bit. A table describes each tile as a run or as a slice.

#define UNIT 32
#define WIDE (-1)
// The offset 65535 is left free, to mark padding.
#define SHORT_SPAN 65535
#define TILE_START(stream, tile) ((stream) + (size_t)(tile).offset * UNIT)
#define VALUE_BYTES(entries) (((size_t)(entries) * sizeof(real) + UNIT - 1) / UNIT * UNIT)

// A stretch of the CSR arrays: whole rows, or one of the `pieces` of a long row.
typedef struct __attribute__((aligned(16))) {
    unsigned offset;
    int base, entries, first_entry;
    int first_row, rows, first_piece, pieces;
} run_t;

// Rows side by side, in `depth` steps of width x stack slots.
//
// The slice holds the places first .. first + rows - 1, and the row at place p is p + moves[p].
// Each row has lanes = 1 << log_lanes slots in every step, and its entry j is in step j / lanes.
// With n = i * lanes + j % lanes for the slice's i-th row, the slot is (n % width) * stack + n / width:
// lane n % width finds its `stack` entries together. Padding has the value 0.
typedef struct __attribute__((aligned(16))) {
    unsigned offset;
    int base, first;
    unsigned short depth;
    unsigned char rows, log_lanes;
} slice_t;
