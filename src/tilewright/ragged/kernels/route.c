// New indices on the CPU.

#define GLOBAL
#define INLINE static inline
#include "route.h"

void route(PARAMETERS) {
    for (int i = 0; i < term_count; i++) ROUTE(i);
}
