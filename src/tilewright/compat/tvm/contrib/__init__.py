"""`tvm.contrib`."""

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.contrib import cc, utils

__all__ = ["cc", "util", "utils"]
__getattr__ = missing_names("tvm.contrib")

util = utils
