// Holds each element of a product to its bound. pooled_output.py says how the expected values are pooled.
//
// The product's elements are of TYPE; `values` lists what the codes of a 16-bit one stand for.
// worst[i] becomes the largest share of its bound in line i, which is infinite for a NaN.

#include <math.h>

#include "types.h"
#include "team.h"

typedef struct {
    long members, lines;
    double largest;
    const float *values;
    const long *starts, *lengths, *pooled;
    const int *places;
    const double *expected, *bound;
    const void *product;
    double *worst;
} job_t;

static void judge_lines(void *argument, int member) {
    const job_t job = *(job_t *)argument;
    for (long i = job.lines * member / job.members; i < job.lines * (member + 1) / job.members; i++) {
        const double *expected = job.expected + job.pooled[i], *bound = job.bound + job.pooled[i];
        double worst = 0;
        for (long j = 0, at = job.starts[i], length = job.lengths[i]; j < length; j++, at++) {
            double got = TYPE == INT32  ? (double)((const int *)job.product)[at]
                         : TYPE == FP32 ? ((const float *)job.product)[at]
                                        : job.values[((const unsigned short *)job.product)[at]];
            // A sum too large for the type is rightly infinite.
            if (isinf(got)) got = copysign(job.largest, got);
            const double error = fabs(got - expected[job.places[j]]), allowed = bound[job.places[j]];
            if (!(error <= worst * allowed) && !isinf(allowed)) worst = isnan(error) ? INFINITY : error / allowed;
            if (isinf(worst)) break;
        }
        job.worst[i] = worst;
    }
}

void judge(int members, long lines, double largest, const float *values, const long *starts, const long *lengths,
           const long *pooled, const int *places, const double *expected, const double *bound, const void *product,
           double *worst) {
    job_t job = {members, lines, largest, values, starts, lengths, pooled, places, expected, bound, product, worst};
    run_team(members, judge_lines, &job);
}
