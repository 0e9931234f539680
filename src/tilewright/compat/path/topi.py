"""Before TVM 0.7, topi was a package of its own."""

import sys
from importlib import import_module

sys.modules[__name__] = import_module("tvm.topi")
