- id: tilewright-check
  name: Every macro variant compiles
  description: Runs `tilewright check` on the folders in `args`.
  entry: tilewright check
  language: python
  # The extras `cuda` and `opencl`. NVRTC needs no GPU, and NVIDIA has no wheels for macOS.
  additional_dependencies:
    - cuda-bindings>=13,<14; sys_platform != "darwin"
    - nvidia-cuda-nvrtc>=13,<14; sys_platform != "darwin"
    - nvidia-cuda-runtime>=13,<14; sys_platform != "darwin"
    - pyopencl>=2025.1
  args: [.]
  # A kernel may include a file of any name, and deleting one breaks it too. What is unchanged comes from the cache.
  always_run: true
  pass_filenames: false
  # A check that passes still names the files that it left out.
  verbose: true
