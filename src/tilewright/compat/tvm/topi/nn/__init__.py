"""`topi.nn`."""

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi import products
from tilewright.compat.tvm.topi.nn import utils
from tilewright.compat.tvm.topi.nn.activations import *  # noqa: F403
from tilewright.compat.tvm.topi.nn.convolution import *  # noqa: F403
from tilewright.compat.tvm.topi.nn.pooling import *  # noqa: F403
from tilewright.compat.tvm.topi.nn.shaping import *  # noqa: F403

__getattr__ = missing_names("tvm.topi.nn")

batch_matmul, dense, matmul = products.batch_matmul, products.dense, products.biased_matmul
get_pad_tuple, util = utils.get_pad_tuple, utils
