"""`tvm.contrib`."""

from tilewright.compat.lacking import importable, missing_names
from tilewright.compat.tvm.contrib import cc, utils

__all__ = ["cc", "util", "utils"]
__getattr__ = missing_names("tvm.contrib")

util = utils
clang, ndk, nvcc, spirv = (importable(f"tvm.contrib.{name}") for name in ("clang", "ndk", "nvcc", "spirv"))
