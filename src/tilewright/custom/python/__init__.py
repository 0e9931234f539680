"""Any Python callable as a kernel: Triton, Numba, CuPy, PyTorch or NumPy."""
