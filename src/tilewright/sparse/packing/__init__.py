"""From a matrix and a design to the arrays that a kernel reads. `kernels/format.h` describes them."""
