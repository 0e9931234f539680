"""Before TVM 0.7, topi was a package of its own."""

from tilewright.compat.lacking import unsupported

raise unsupported("tvm.topi")
