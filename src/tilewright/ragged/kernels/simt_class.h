// One class of outputs on CUDA or OpenCL.
//
// Who does what. A team of SIZE x BESIDE threads takes a unit. Its BESIDE groups have ROWS rows each, and the SIZE
// members of a group share those rows' dot products: with the other units of a split they make TERM_WAYS ways
// through the terms, by COLUMN_WAYS through each term's columns. They add their sums as a tree: by shuffles within
// a warp, and then in shared memory. Each member stores some of the results.
//
// Neighbouring threads read neighbouring memory: they are members of one group, and a thread's rows are BESIDE
// apart; or with BY_COLUMN they are of different groups, and its rows are adjacent.
//
// Parameters. job.h has the rest. WIDE compiles the loop of wide loads, which a term takes if its layout and
// alignment allow, and PAIRS or SHIFTED one for 16-bit rows which start anywhere.
// A thread has UNROLL loads in flight for each row. Outputs of a bundle whose terms have the same
// matrix read it once, and are found anew in each launch, since the indices may have changed.

#define EACH_ROW UNROLLED for (int r = 0; r < ROWS; r++)
#define EACH_LOAD(count) UNROLLED for (int u = 0; u < (count); u++)
#define EACH_SHARER UNROLLED for (int v = 0; v < VECTORS; v++) if (sharers >> v & 1)
// A row past the last repeats the last, so that no load needs a test; or if SHIFTED the thread's first, which has the
// alignment that its loads assume.
#define ROW_READ(r) (SHIFTED ? (row + (r) * ROW_GAP < height ? row + (r) * ROW_GAP : row) : min(row + (r) * ROW_GAP, height - 1))
#define START_OF_ROW(r) (job.a + matrix.a + (place_t)ROW_READ(r) * matrix.row_step)
#define PRODUCT_PARAMETERS                                                                                       \
    const job_t job, real sums[VECTORS][ROWS], const term_t matrix, const term_t *terms, int sharers, int row,   \
        int height, int width, int way

// Any layout, from column `first`.
INLINE void OWN(by_elements)(PRODUCT_PARAMETERS, int first) {
    enum { LOADS = WIDE || PAIRS || SHIFTED ? 1 : UNROLL };
    ROLLED for (int start = first + way; start < width; start += COLUMN_WAYS * LOADS) {
        a_t a[LOADS][ROWS];
        EACH_LOAD(LOADS) {
            const int column = start + u * COLUMN_WAYS;
            EACH_ROW a[u][r] = column < width ? START_OF_ROW(r)[(place_t)column * matrix.column_step] : 0;
        }
        EACH_SHARER {
            x_t x[LOADS];
            EACH_LOAD(LOADS) {
                const int column = start + u * COLUMN_WAYS;
                x[u] = column < width ? job.x[terms[v].x + (place_t)column * terms[v].x_step] : 0;
            }
            if (LOADS > 1) AFTER_LOADS(matrix.width);
            EACH_LOAD(LOADS) EACH_ROW sums[v][r] += WIDEN(a[u][r], A_TYPE) * WIDEN(x[u], X_TYPE);
        }
    }
}

#if PAIRS
// 16-bit rows that start anywhere, a word at a time. The words of a row that starts in the middle of one begin at
// column 1. Returns the columns that it has done.
INLINE int OWN(by_pairs)(PRODUCT_PARAMETERS) {
    int fits = matrix.column_step == 1;
    EACH_SHARER fits &= terms[v].x_step == 1;
    if (!fits) return 0;
    const int pairs = (width - 1) / 2;
#define FIRST_PAIRED(r) ((uint)(size_t)START_OF_ROW(r) >> 1 & 1)
    ROLLED for (int start = way; start < pairs; start += COLUMN_WAYS * UNROLL) {
        uint a[UNROLL][ROWS];
        EACH_LOAD(UNROLL) {
            const int pair = start + u * COLUMN_WAYS;
            EACH_ROW a[u][r] = pair < pairs ? ((GLOBAL const uint *)(START_OF_ROW(r) + FIRST_PAIRED(r)) + start)[u * COLUMN_WAYS] : 0;
        }
        EACH_SHARER {
            x_t x[UNROLL][3];
            EACH_LOAD(UNROLL) {
                const int pair = start + u * COLUMN_WAYS;
                UNROLLED for (int i = 0; i < 3; i++)
                    x[u][i] = pair < pairs ? (job.x + terms[v].x + 2 * start)[2 * u * COLUMN_WAYS + i] : 0;
            }
            AFTER_LOADS(matrix.width);
            EACH_LOAD(UNROLL) EACH_ROW UNROLLED for (int i = 0; i < 2; i++)
                sums[v][r] += element_of(&a[u][r], i, A_TYPE) * WIDEN(FIRST_PAIRED(r) ? x[u][i + 1] : x[u][i], X_TYPE);
        }
    }
    // One or two columns are in no pair.
    ROLLED for (int end = way; end < width - 2 * pairs; end += COLUMN_WAYS) EACH_ROW {
        const int column = !end && FIRST_PAIRED(r) ? 0 : 2 * pairs + end;
        const real a = WIDEN(START_OF_ROW(r)[column], A_TYPE);
        EACH_SHARER sums[v][r] += a * WIDEN(job.x[terms[v].x + column], X_TYPE);
    }
    return width;
}
#endif

#if SHIFTED
// Rows that start anywhere. A thread's rows are a multiple of PIECE apart, so in all of them wide loads can begin at
// the same column, `head`. X is read by elements. Returns the columns that it has done.
INLINE int OWN(by_shifted_loads)(PRODUCT_PARAMETERS) {
    int fits = matrix.column_step == 1;
    EACH_SHARER fits &= terms[v].x_step == 1;
    if (!fits) return 0;
    const int head = min(width, (int)(-(uint)(size_t)START_OF_ROW(0) % 16 / sizeof(a_t))), pieces = (width - head) / PIECE;
    // The columns before and after the pieces are asked for first, to save them a trip to memory of their own.
    enum { EDGES = (2 * PIECE - 3) / COLUMN_WAYS + 1 };
    a_t edge_a[EDGES][ROWS];
    x_t edge_x[EDGES][VECTORS];
    EACH_LOAD(EDGES) {
        const int edge = way + u * COLUMN_WAYS, column = edge < head ? edge : edge + pieces * PIECE;
        EACH_ROW edge_a[u][r] = column < width ? START_OF_ROW(r)[column] : 0;
        EACH_SHARER edge_x[u][v] = column < width ? job.x[terms[v].x + column] : 0;
    }
    ROLLED for (int start = way; start < pieces; start += COLUMN_WAYS * UNROLL) {
        uint a[UNROLL][ROWS][4];
        EACH_LOAD(UNROLL) {
            const int piece = start + u * COLUMN_WAYS;
            EACH_ROW load_or_clear(a[u][r], START_OF_ROW(r) + head + piece * PIECE, 16, piece < pieces, 1);
        }
        EACH_SHARER {
            x_t x[UNROLL][PIECE];
            EACH_LOAD(UNROLL) {
                const int piece = start + u * COLUMN_WAYS;
                UNROLLED for (int i = 0; i < PIECE; i++)
                    x[u][i] = !u || piece < pieces ? (job.x + terms[v].x + head + piece * PIECE)[i] : 0;
            }
            AFTER_LOADS(matrix.width);
            EACH_LOAD(UNROLL) EACH_ROW UNROLLED for (int i = 0; i < PIECE; i++)
                sums[v][r] += element_of(a[u][r], i, A_TYPE) * WIDEN(x[u][i], X_TYPE);
        }
    }
    EACH_LOAD(EDGES) EACH_SHARER EACH_ROW sums[v][r] += WIDEN(edge_a[u][r], A_TYPE) * WIDEN(edge_x[u][v], X_TYPE);
    return width;
}
#endif

// Returns the columns that it has done.
INLINE int OWN(by_wide_loads)(PRODUCT_PARAMETERS) {
#if BY_COLUMN
    enum { BYTES = ROWS * sizeof(a_t) };
    if (matrix.row_step != 1 || !ALIGNED(job.a + matrix.a, matrix.column_step, BYTES)) return 0;
    // A load may pass the last row if another column follows. What it finds lands in sums that are never used.
    if (row + ROWS > height) width = matrix.column_step > 0 ? width - 1 : 0;
    ROLLED for (int start = way; start < width; start += COLUMN_WAYS * UNROLL) {
        uint a[UNROLL][(BYTES + 3) / 4];
        EACH_LOAD(UNROLL) {
            const int column = start + u * COLUMN_WAYS;
            GLOBAL const a_t *from = job.a + matrix.a + row + (place_t)column * matrix.column_step;
            load_or_clear(a[u], from, BYTES, column < width, BYTES * BESIDE < 32 || BYTES > 16);
        }
        EACH_SHARER {
            x_t x[UNROLL];
            EACH_LOAD(UNROLL) {
                const int column = start + u * COLUMN_WAYS;
                x[u] = column < width ? job.x[terms[v].x + (place_t)column * terms[v].x_step] : 0;
            }
            AFTER_LOADS(matrix.width);
            EACH_LOAD(UNROLL) EACH_ROW sums[v][r] += element_of(a[u], r, A_TYPE) * WIDEN(x[u], X_TYPE);
        }
    }
    return width;
#else
    int fits = matrix.column_step == 1 && ALIGNED(job.a + matrix.a, matrix.row_step, 16);
    EACH_SHARER fits &= terms[v].x_step == 1 && ALIGNED(job.x + terms[v].x, 0, 4 * X_WORDS);
    if (!fits) return 0;
    const int pieces = width / PIECE;
    // A column after the last piece is asked for first, to save it a trip to memory of its own.
    enum { EVEN = WIDTH && WIDTH % PIECE == 0 };
    const int odd = pieces * PIECE + way;
    a_t odd_a[ROWS];
    x_t odd_x[VECTORS];
    EACH_ROW odd_a[r] = !EVEN && odd < width ? START_OF_ROW(r)[odd] : 0;
    EACH_SHARER odd_x[v] = !EVEN && odd < width ? job.x[terms[v].x + odd] : 0;
    ROLLED for (int start = way; start < pieces; start += COLUMN_WAYS * UNROLL) {
        uint a[UNROLL][ROWS][4];
        EACH_LOAD(UNROLL) {
            const int piece = start + u * COLUMN_WAYS;
            EACH_ROW load_or_clear(a[u][r], START_OF_ROW(r) + piece * PIECE, 16, piece < pieces, COLUMN_WAYS == 1);
        }
        EACH_SHARER {
            uint x[UNROLL][X_WORDS];
            EACH_LOAD(UNROLL) {
                const int piece = start + u * COLUMN_WAYS;
                load_or_clear(x[u], job.x + terms[v].x + piece * PIECE, 4 * X_WORDS, piece < pieces, 1);
            }
            AFTER_LOADS(matrix.width);
            EACH_LOAD(UNROLL) EACH_ROW {
                UNROLLED for (int i = 0; i < PIECE; i++)
                    sums[v][r] += element_of(a[u][r], i, A_TYPE) * element_of(x[u], i, X_TYPE);
            }
        }
    }
    if (EVEN) return width;
    EACH_SHARER EACH_ROW sums[v][r] += WIDEN(odd_a[r], A_TYPE) * WIDEN(odd_x[v], X_TYPE);
    return pieces * PIECE + COLUMN_WAYS;
#endif
}

INLINE void OWN(multiply)(const job_t job, real sums[VECTORS][ROWS], const unit_t unit, int row, int height, int way) {
    const int count = TERMS ? TERMS : unit.terms;
    ROLLED for (int t = way / COLUMN_WAYS; t < count; t += TERM_WAYS) {
        term_t terms[VECTORS];
        int pending = 0;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            terms[v] = job.terms[unit.first_term + v * count + t];
            pending |= (terms[v].width > 0 & row < height) << v;
            EACH_ROW if (terms[v].width < 0) sums[v][r] = NOT_A_NUMBER;
        }
        while (pending) {
            term_t matrix = terms[VECTORS - 1];
            UNROLLED for (int v = VECTORS - 2; v >= 0; v--) if (pending >> v & 1) matrix = terms[v];
            int sharers = VECTORS == 1;
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sharers |= (terms[v].a == matrix.a && terms[v].width == matrix.width &&
                            terms[v].row_step == matrix.row_step && terms[v].column_step == matrix.column_step) << v;
            const int width = WIDTH ? WIDTH : matrix.width, column_way = way % COLUMN_WAYS;
#if PAIRS
            const int done = OWN(by_pairs)(job, sums, matrix, terms, sharers, row, height, width, column_way);
#elif SHIFTED
            const int done = OWN(by_shifted_loads)(job, sums, matrix, terms, sharers, row, height, width, column_way);
#else
            const int done = WIDE ? OWN(by_wide_loads)(job, sums, matrix, terms, sharers, row, height, width, column_way) : 0;
#endif
            OWN(by_elements)(job, sums, matrix, terms, sharers, row, height, width, column_way, done);
            pending = VECTORS == 1 ? 0 : pending & ~sharers;
        }
    }
}

INLINE void OWN(run)(const job_t job, int phase, LOCAL real *shared, int block, int first_unit, place_t first_word) {
    if (PARTS == 1 && !IS_PHASE(MULTIPLY)) return;
    const uint thread = (uint)THREAD_ID % TEAM, index = block * (THREADS / TEAM) + (uint)THREAD_ID / TEAM;
    const int member = thread / STRIDE % SIZE, group = BY_COLUMN ? thread % BESIDE : thread / SIZE;
    const int part = index % SPLITS, first_row = BY_COLUMN ? group * ROWS : group;
    const unit_t unit = job.units[first_unit + index];
    const int row = unit.row + first_row, height = HEIGHT ? HEIGHT : job.outputs[unit.output].height;

    // The sums that this thread will store, whose Y_in it asks for now. In a split, only the last to end may.
    output_t outputs[MINE];
    y_t old[MINE];
#define EACH_OF_MINE UNROLLED for (int k = 0, e = member; k < MINE; k++, e += SIZE)
#define ROW_OF(e) (row + (e) % ROWS * ROW_GAP)
#define IS_STORED(k, e) ((e) < SUMS && ROW_OF(e) < outputs[k].height)
#define OLD(k, e) \
    (BETA_OF(job, unit.output + (e) / ROWS) != 0 ? job.y_in[outputs[k].y_in + (place_t)ROW_OF(e) * outputs[k].y_in_step] : 0)
    EACH_OF_MINE outputs[k] = job.outputs[unit.output + (VECTORS > 1 ? min(e / ROWS, VECTORS - 1) : 0)];
    AWAIT_PREVIOUS();
    EACH_OF_MINE old[k] = SPLITS == 1 && IS_PHASE(PARTS > 1 ? FINISH : MULTIPLY) && IS_STORED(k, e) ? OLD(k, e) : 0;

    real sums[VECTORS][ROWS] = {0};
#define SUM(s) sums[(s) / ROWS][(s) % ROWS]
#define PART(s, p) shared[(s) * THREADS + THREAD_ID + ((p) * FOLDED - member) * STRIDE]
    if (IS_PHASE(MULTIPLY)) {
        OWN(multiply)(job, sums, unit, row, height, part * SIZE + member);
#if CAPABILITY
        // At each step two members trade half of their sums, so that sum k ends as the group's k * FOLDED + member.
        UNROLLED for (int gap = 1; gap < FOLDED; gap *= 2) {
            const int upper = member & gap, partner = THREAD_ID ^ gap * STRIDE;
            if (gap >= SUMS) SUM(0) += shuffle(SUM(0), partner);
            UNROLLED for (int k = 0; k < SUMS / 2; k++) {
                if (k >= SUMS / 2 / gap) continue;
                const real first = SUM(2 * k), second = SUM(2 * k + 1);
                SUM(k) = (upper ? second : first) + shuffle(upper ? first : second, partner);
            }
        }
#endif
        UNROLLED for (int k = 0; k < MOST(SUMS / FOLDED, 1); k++)
            if (PARTS > 1 && member % FOLDED < SUMS) PART(k * FOLDED + member % FOLDED, member / FOLDED) = SUM(k);
    }
    if (PARTS > 1) END_PHASE();
    if (PARTS > FINAL_PARTS && IS_PHASE(NARROW) && member < FINAL_PARTS) {
        for (int s = 0; s < SUMS; s++) {
            real sum = 0;
            for (int p = member; p < PARTS; p += FINAL_PARTS) sum += PART(s, p);
            PART(s, member) = sum;
        }
    }
    if (PARTS > FINAL_PARTS) END_PHASE();
    if (PARTS > 1 && !IS_PHASE(FINISH)) return;

    EACH_OF_MINE {
        if (!IS_STORED(k, e)) continue;
        real sum = 0;
        if (PARTS > 1) {
            UNROLLED for (int p = 0; p < FINAL_PARTS; p++) sum += PART(e, p);
        } else {
            sum = SUM(k);
        }
        const place_t element = ((place_t)(index / SPLITS) * BESIDE + group) * SUMS + e;
        if (SPLITS > 1 && !completes(job.partials + first_word, element, part, SPLITS, &sum)) continue;
        if (SPLITS > 1) old[k] = OLD(k, e);
        const int output = unit.output + e / ROWS;
        const real rest = GAMMA_OF(job, output) + BETA_OF(job, output) * WIDEN(old[k], Y_TYPE);
        job.y[outputs[k].y + (place_t)ROW_OF(e) * outputs[k].y_step] = narrow(rest + ALPHA_OF(job, output) * sum);
    }
}
