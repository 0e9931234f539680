// What the two tensor-core kernels share. Both leave a thread with pairs of sums from adjacent columns.
//
// Z lies by rows if Z_BY_ROW. Z_VECTOR elements along its lines are aligned, and lie within one group.

#define WHOLE_WARPS 1
#include "gpu.h"
#include "epilogue.h"
#include "schedule.h"

// The k of one instruction.
constexpr int DEPTH = 32 / ITEM;

#if !INTEGER
#define SUM_REGISTER "+f"
#define PTX_SUM ".f32"
#else
#define SUM_REGISTER "+r"
#define PTX_SUM ".s32"
#endif
#define PTX_1 ".f16"
#define PTX_2 ".bf16"
#define PTX_4 ".s8"
#define PTX_5 ".u8"
#define PTX_9 ".e4m3"
#define PTX_OF(code) PTX_##code
#define PTX(type) PTX_OF(type)

#if WEIGHT_BITS
#include "weight_fragments.h"
#endif

#if INTEGER
#define SHAPE ".m16n8k32"
#else
#define SHAPE ".m16n8k16"
#endif

// Adds a 16 x 8 x DEPTH product to four sums a thread.
INLINE void multiply_in_warp(sum_t *sums, const uint *x, uint y_low, uint y_high) {
    asm volatile("mma.sync.aligned" SHAPE ".row.col" PTX_SUM PTX(X_TYPE) PTX(Y_TYPE) PTX_SUM
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : SUM_REGISTER(sums[0]), SUM_REGISTER(sums[1]), SUM_REGISTER(sums[2]), SUM_REGISTER(sums[3])
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y_low), "r"(y_high));
}

INLINE uint narrow_pair(float low, float high) {
    uint pair;
    if (OUTPUT == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

struct __align__(8) pair_t { result_t low, high; };

INLINE void store_one(const job_t &job, int row, int column, result_t result) {
    if (row < job.row_end && column < job.column_end)
        job.z[Z_BY_ROW ? (ulong)row * job.y.size + column : (ulong)column * job.x.size + row] = narrow(result);
}

INLINE void store_pair(const job_t &job, int row, int column, pair_t pair) {
    if (row >= job.row_end || column >= job.column_end) return;
    output_t *to = job.z + (Z_BY_ROW ? (ulong)row * job.y.size + column : (ulong)column * job.x.size + row);
    if (Z_BY_ROW && Z_VECTOR > 1) {
        if (sizeof(output_t) == 4) *(pair_t *)to = pair;
        else *(uint *)to = narrow_pair(pair.low, pair.high);
    } else {
        to[0] = narrow(pair.low);
        if (column + 1 < job.column_end) to[Z_BY_ROW ? 1 : job.x.size] = narrow(pair.high);
    }
}

INLINE uint shared_address(const void *pointer) { return (uint)__cvta_generic_to_shared(pointer); }
