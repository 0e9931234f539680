"""`tvm.topi`: TVM's everyday operators as plain tensor expressions, without its schedules."""

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi import nn, tag, testing, utils  # noqa: F401
from tilewright.compat.tvm.topi.broadcast import *  # noqa: F403
from tilewright.compat.tvm.topi.math import *  # noqa: F403
from tilewright.compat.tvm.topi.products import matmul as matmul
from tilewright.compat.tvm.topi.products import tensordot as tensordot
from tilewright.compat.tvm.topi.reduction import *  # noqa: F403
from tilewright.compat.tvm.topi.tensor import *  # noqa: F403
from tilewright.compat.tvm.topi.transform import *  # noqa: F403

__getattr__ = missing_names("tvm.topi")

# Its name before TVM 0.8.
util = utils
