// Holds each element of a product to its bound. reference.py says how the expected values are pooled.
//
// The product is `lines` lines of `length` elements: floats, or with NARROW 16-bit codes that `values` lists.
// worst[i] becomes the largest share of its bound in line i, which is infinite for a NaN.

#include <math.h>

#include "team.h"

typedef struct {
    int members, lines, length, pool;
    double largest;
    const float *values;
    const int *line_of, *place_of;
    const double *expected, *bound;
    const void *product;
    double *worst;
} job_t;

static void judge_lines(void *argument, int member) {
    const job_t job = *(job_t *)argument;
    for (long i = (long)job.lines * member / job.members; i < (long)job.lines * (member + 1) / job.members; i++) {
        const double *expected = job.expected + job.line_of[i] * job.pool;
        const double *bound = job.bound + job.line_of[i] * job.pool;
        double worst = 0;
        for (long j = 0, at = i * job.length; j < job.length; j++, at++) {
            double got = NARROW ? job.values[((const unsigned short *)job.product)[at]]
                                : ((const float *)job.product)[at];
            // A sum too large for the type is rightly infinite.
            if (isinf(got)) got = copysign(job.largest, got);
            const double error = fabs(got - expected[job.place_of[j]]), allowed = bound[job.place_of[j]];
            if (!(error <= worst * allowed)) worst = isnan(error) ? INFINITY : error / allowed;
            if (isinf(worst)) break;
        }
        job.worst[i] = worst;
    }
}

void judge(int members, int lines, int length, int pool, double largest, const float *values, const int *line_of,
           const int *place_of, const double *expected, const double *bound, const void *product, double *worst) {
    job_t job = {members, lines, length, pool, largest, values, line_of, place_of, expected, bound, product, worst};
    run_team(members, judge_lines, &job);
}
