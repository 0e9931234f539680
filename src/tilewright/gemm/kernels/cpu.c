// Every kind of product on the CPU, summed in float32 or int32.
//
// Layout. An output tile is cut into strips of ROWS rows and panels of COLUMNS columns, and a strip and a
// panel meet in a micro-tile, whose sums fit in registers. Between steps over k they wait in a slot of
// scratch, so C is written once. A block is what a tile needs of A or B for L1's k. It is read in place,
// or packed by the thread that needs it, or repacked with all the others before any is multiplied.
//
// Who does what. A thread, or member, computes whole tiles, or one part of a tile's k where k is split.
// A last phase adds the parts in order. No sum depends on which thread made it. The kinds differ only in
// the scheduler, which hands out the tiles, and the epilogue, which stores them.
//
// Parameters. arguments.h has those of the scheduler and the epilogue, and quantized.h those of quantized
// weights, which are unpacked as B is packed or read. Each of A, B and C has a _TYPE, and a layout in _BY_ROW, _GROUP,
// _PIECE and _PIECES_FIRST. LANES is the 32-bit cells in a vector, DEPTH the elements in a cell, and
// ROWS x VECTORS the vectors of sums. DOT picks the micro-kernel, B_IN_PLACE says that B is not packed, and
// LOOKAHEAD how many rows ahead a packed B is brought into the first cache, or with DOT how many columns
// ahead it is brought into the second. With SWAP the caller's B is A
// here, and its A is B. WIDE_SUMS says that k is split so that no part overflows int32, and that the parts
// are added in int64. The rest, in plan_t, needs no new binary.

#include "team.h"
#define GLOBAL
#include "arguments.h"
#include "cpu_vector.h"
#include "quantized.h"
#include "cpu_cell.h"
#include "cpu_matrix.h"
#if WEIGHT_BITS
#include "cpu_weights.h"
#endif
#if ACTIVATIONS
#include "cpu_activations.h"
#endif
#include "cpu_ahead.h"
#include "swizzle.h"
#include "cpu_job.h"
#if DOT
#include "cpu_dot.h"
#else
#include "cpu_outer.h"
#include "cpu_pack.h"
#endif
#if FLIPPED
#include "cpu_offsets.h"
#endif
#include "cpu_epilogue.h"
#include "cpu_loop.h"
#include "cpu_scheduler.h"

static void work(void *job, int number) {
#if C_PIECE
    clear_padding(job, number);
#endif
    take_tasks(job, &(member_t){number, -1, -1});
}

void gemm(const plan_t *plan, run_t *runs, entry_t *entries, cell_t *a_blocks, cell_t *b_blocks, cell_t *sums,
          cell_t *offsets, unsigned char *quantized_a, float *row_scales, CALL) {
#if ACTIVATIONS
    activations_t rows = {a, quantized_a, row_scales, count, plan->k, least(plan->members, 1 + (count * plan->k >> 15))};
    if (rows.members > 1) run_team(rows.members, quantize_rows, &rows);
    else quantize_rows(&rows, 0);
    a = quantized_a;
#endif
    const product_t whole = product_of(a, b, c, count, SWAP ? plan->m : plan->n, plan->k);
    job_t job = {plan, runs, entries, a_blocks, b_blocks, sums, offsets, table, EXTRA_ARRAYS, codes, 0, 0, whole};
    schedule(&job, count);
#if !DOT && !GROUPED
    if (plan->a_source == REPACKED || plan->b_source == REPACKED) run_team(job.members, repack, &job);
#endif
    if (job.members > 1) run_team(job.members, work, &job);
    else work(&job, 0);
    if (!GROUPED && plan->split > 1) run_team(job.members, add_parts, &job);
}
