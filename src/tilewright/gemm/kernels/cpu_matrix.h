// Where a matrix's elements lie, and how to read a vector of them without leaving its memory.
//
// A matrix is `lines` of `length` elements, in blocks of `group` lines by `piece` elements, as `Storage` in
// operand.py says. A piece of 0 stands for no blocks.

// What is known of an operand when the kernel is compiled.
typedef struct {
    int type, by_row, group, piece, pieces_first, flips;
} operand_t;

#define OPERAND(X, flips) ((operand_t){X##_TYPE, X##_BY_ROW, X##_GROUP, X##_PIECE, X##_PIECES_FIRST, flips})
#define OF_A OPERAND(A, 0)
#define OF_B OPERAND(B, FLIPPED)
#define OF_C OPERAND(C, 0)

typedef struct {
    const void *at;
    long lines, length;
    // The elements from one line, one line of blocks or one column of blocks to the next; and in all.
    long stride, size;
} matrix_t;

INLINE matrix_t matrix(const operand_t of, const void *at, long rows, long columns) {
    const long lines = of.by_row ? rows : columns, length = of.by_row ? columns : rows;
    if (!of.piece) return (matrix_t){at, lines, length, length, lines * length};
    const long all_lines = rounded_up(lines, of.group), whole_length = rounded_up(length, of.piece);
    const long stride = of.pieces_first ? all_lines * of.piece : whole_length * of.group;
    return (matrix_t){at, lines, length, stride, all_lines * whole_length};
}

INLINE long place(const operand_t of, matrix_t x, unsigned long line, unsigned long along) {
    if (!of.piece) return line * x.stride + along;
    if (of.pieces_first) return along / of.piece * x.stride + line * of.piece + along % of.piece;
    const long in_block = line % of.group * of.piece + along % of.piece;
    return line / of.group * x.stride + along / of.piece * of.group * of.piece + in_block;
}

INLINE const in_t *input_at(const operand_t of, matrix_t x, long line, long along) {
    return (const in_t *)x.at + place(of, x, line, along);
}

INLINE const in_t *input_end(matrix_t x) { return (const in_t *)x.at + x.size; }

// The elements from `along` to the end of its piece.
INLINE long rest_of_piece(const operand_t of, unsigned long along) {
    return of.piece ? of.piece - along % of.piece : __LONG_MAX__ / 2;
}

// Copies `count` elements, of which the first `left` and then each `piece` are followed by a gap.
OUTLINE void gather(in_t to[RUN], const in_t *from, long count, long left, long piece, long gap) {
    __builtin_memset(to, 0, RUN * sizeof *to);
    for (long i = 0; i < count; i++, left--) {
        if (!left) from += gap, left = piece;
        to[i] = from[i];
    }
}

// A vector from a line, with `per` elements to a cell. After the first `wanted`, or the line's end, they
// are anything.
INLINE cells read_line(const operand_t of, matrix_t x, long line, long along, long wanted, const int per) {
#define LOAD(from) (per == 1 ? load_spread(from, of.type) : load_along(from, of.type))
    const in_t *from = input_at(of, x, line, along);
    const long left = rest_of_piece(of, along), room = input_end(x) - from - LANES * per;
    if (__builtin_expect(wanted <= left && room >= 0, 1)) return LOAD(from);
    const long gap = (of.pieces_first ? x.stride : of.group * of.piece) - of.piece;
    if (left < wanted && wanted <= left + of.piece && room >= gap)
        return (cells)choose(first_bytes(left * 4 / per), (words)LOAD(from), (words)LOAD(from + gap));
    in_t copy[RUN];
    gather(copy, from, least(wanted, x.length - along), left, of.piece, gap);
    return LOAD(copy);
#undef LOAD
}

// From a line that runs along k.
INLINE cells read_along(const operand_t of, matrix_t x, long line, long l) {
    return flipped_if(of.flips, read_line(of, x, line, l, RUN, DEPTH));
}

// From lines that run across k. Any past the last are zeros.
INLINE cells read_across(const operand_t of, matrix_t x, long l, long along, long wanted) {
    cells all = read_line(of, x, l, along, wanted, 1);
    UNROLLED for (int d = 1; d < DEPTH; d++)
        if (l + d < x.lines) all = with_place(all, read_line(of, x, l + d, along, wanted, 1), d);
    return flipped_if(of.flips, all);
}
