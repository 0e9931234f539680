// A plan's sums over small integers, one element at a time, and so exactly.
//
// Output i has the terms up to ends[i]. For each row of each output in turn, `results` gets the sum of its
// products and the sum of their magnitudes.

#include "records.h"

void reference(place_t count, const place_t *heights, const place_t *ends, const term_t *terms, const signed char *a,
               const signed char *x, place_t *results) {
    for (place_t i = 0, t = 0; i < count; results += 2 * heights[i++]) {
        for (; t < ends[i]; t++) {
            const term_t term = terms[t];
            for (place_t r = 0; r < heights[i]; r++) {
                place_t sum = 0, magnitude = 0;
                for (place_t c = 0; c < term.width; c++) {
                    const int product = a[term.a + r * term.row_step + c * term.column_step] * x[term.x + c * term.x_step];
                    sum += product, magnitude += __builtin_abs(product);
                }
                results[2 * r] += sum, results[2 * r + 1] += magnitude;
            }
        }
    }
}
