"""From the loop IR to C, CUDA and OpenCL source, and the plan of launches that goes with it."""
