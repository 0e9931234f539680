// Reads a large buffer once, to measure the CPU's memory bandwidth.
//
// Each thread reads an equal share as four streams, which keeps more cache misses in flight than one.

typedef unsigned line __attribute__((vector_size(64)));

void read_all(const line *lines, unsigned *sink, int count, int threads) {
    const int quarter = count / 4;
    unsigned any = 0;
#pragma omp parallel num_threads(threads) reduction(| : any)
    {
        unsigned folded = 0;
#pragma omp for schedule(static)
        for (int i = 0; i < quarter; i++)
            folded |= lines[i][0] | lines[i + quarter][0] | lines[i + 2 * quarter][0] | lines[i + 3 * quarter][0];
        any |= folded;
    }
    *sink = any;
}
