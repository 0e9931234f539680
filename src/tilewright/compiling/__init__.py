"""`tilewright.compile`, which joins automatic scheduling and the kernels of matrix products."""
