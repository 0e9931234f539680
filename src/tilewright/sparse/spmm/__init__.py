"""Products with blocks of vectors, and sampled products, as one plan of work over a matrix's pattern."""
