// What `simt.h` gives a GPU's kernels, for the CPU's; and threads that share a range evenly.

#include <math.h>
#include <stddef.h>

#include "team.h"

#define INLINE static inline __attribute__((always_inline))
#define GLOBAL
#define UNROLLED _Pragma("GCC unroll 16")

typedef REAL real;

INLINE size_t share_start(size_t count, int member, int members) { return count * member / members; }
