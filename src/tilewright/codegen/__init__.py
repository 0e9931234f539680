"""From the loop IR to C, CUDA and OpenCL source, with the launches that run it."""
