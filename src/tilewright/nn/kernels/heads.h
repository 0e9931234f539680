// A number for each of GROUP neighbouring heads, which one load fetches.

typedef struct { real of[GROUP]; } __attribute__((aligned(GROUP * sizeof(real)))) heads_t;

INLINE real merged(real one, real other, int is_maximum) { return is_maximum ? (other > one ? other : one) : one + other; }
