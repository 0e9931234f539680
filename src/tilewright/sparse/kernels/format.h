// The packed form of a part of a matrix, shared by the packers and by every kernel.
//
// A part is a list of row segments: rows, or runs within rows. Their entries lie in one stream, as tiles.
// A tile, and each section of it, starts on a unit of 32 bytes.
//
// Padding has the value -0, which no entry has: the packers store an entry of -0 as +0, and no sum
// can tell. So an infinity or NaN in x reaches only the rows that use it.
//
// A SLICE is segments side by side, in `depth` steps of width x stack slots. Slot n is stored at
// n % width * stack + n / width, so that lane n % width finds its `stack` slots together. The slice's
// i-th segment has the slots from i << log_lanes up to the next segment's. Its sections are:
//
//   marks    Only if segmented, where each lane holds a stretch of consecutive entries, whatever their
//            segments. A word a lane: bits 0-15 say which entries end a segment, bits 16-25 count the segments
//            that end in earlier lanes, and bits 26-31 the lanes just before that feed the same segment.
//   values   For each step, for each element of a dense block, the slots' numbers or dictionary codes.
//            With a single value: nothing, or if masked a bit a slot, set for an entry.
//   columns  By the slice's `base`. From 0 up: 16-bit offsets from it. WIDE: 32 bits. For padding these
//            are all ones on a GPU, and 0 on the CPU. If the part lists hot columns, the offsets from
//            ESCAPE up name those instead. DELTAS: a 32-bit start for each slot, then bytes that each
//            add to it, 0 for padding. DIAGONALS: a number a step, to which slot n adds n.
//
// A BAND is segments whose sums fit in shared memory, with its entries sorted by column, in groups of
// width x stack. Segment i adds into slot i and, if it is long, into further slots. Its sections are each
// group's first column; the keys, (column less that) << 16 | slot, all ones for padding; the values;
// and two rounds of folds, which bring the further slots home.
//
// Upper diagonals lie `pitch` values apart: the main one, and those above it. Each has a value or padding for every row.
//
// On a GPU the forms that save bytes keep all the values too, so that a program can take any new ones, also inside a
// captured graph. A FLAG says whether it must read those. For one triangle, the stream's second half is the same
// triangle of the transpose. For FLOAT32 the stream is plain, and the place of the dictionary holds a unit with the
// flag and then each double of the stream as a float.

#define UNIT 32
#define WHOLE_UNITS(bytes) (((size_t)(bytes) + UNIT - 1) / UNIT * UNIT)

#define WIDE (-1)
#define DELTAS (-2)
#define DIAGONALS (-3)
#define SHORT 0
// Offsets stay below this, which marks padding.
#define SHORT_SPAN 65535
#define ESCAPE 65280
#define COLUMN_BYTES(form) ((form) == WIDE ? 4 : (form) == DELTAS ? 1 : (form) == DIAGONALS ? 0 : 2)

#define MASK_BYTES(slots) ((slots) < 32 ? 4 : (slots) / 8)
#define STEP_BYTES(slots, entry_bytes, masked) \
    ((entry_bytes) ? (slots) * (entry_bytes) : (masked) ? MASK_BYTES(slots) : 0)

// How values are stored. Code 0 of a dictionary is padding, and a single value is code 1.
// FLOAT32 is for doubles that lose nothing as floats.
#define PLAIN 0
#define DICTIONARY 1
#define SINGLE 2
#define FLOAT32 3
#define IS_FULL(flag) (*(GLOBAL const int *)(flag))

// What a part does with y. A target past y's rows is a partial sum in scratch, which is always set.
#define SET 0
#define ADD 1
#define ATOMIC 2

// What a block copies to shared memory before it starts.
#define STAGE_RANGE 1
#define STAGE_LIST 2

typedef struct __attribute__((aligned(32))) {
    unsigned offset;
    int groups, slots, folds[2];
} band_t;

// Slot `to` takes the `count` slots from, from + stride, ...
typedef struct __attribute__((aligned(8))) {
    unsigned short to, from, count, stride;
} fold_t;
