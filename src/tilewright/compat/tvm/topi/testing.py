"""`topi.testing`: references in NumPy."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import check_equal, integer, per_axis
from tilewright.compat.tvm.topi.nn.utils import get_pad_tuple_generic
from tilewright.core.errors import InputError

__getattr__ = missing_names("tvm.topi.testing")


def conv2d_nchw_python(a_np: Any, w_np: Any, stride: Any, padding: Any, groups: int = 1) -> Any:
    """The result has the data's dtype. Floats are summed as float64."""
    data, weight, groups = np.asarray(a_np), np.asarray(w_np), integer(groups, "groups", 1)
    if data.ndim != 4 or weight.ndim != 4 or len(weight) % groups:
        raise InputError(
            "conv2d_nchw_python needs arrays of 4 dimensions, with filters that the groups divide; "
            f"it was given {data.shape} and {weight.shape}"
        )
    check_equal(data.shape[1], weight.shape[1] * groups, "the channels of the data and of the filters")
    rows, columns = per_axis(stride, 2, "the stride")
    sides = zip(*get_pad_tuple_generic(padding, weight.shape[2:]), strict=True)
    padded = np.pad(data.astype(np.result_type(data, weight, np.int64)), [(0, 0), (0, 0), *sides])
    if any(np.less(padded.shape[2:], weight.shape[2:])):
        raise InputError(f"a filter of {weight.shape[2:]} does not fit in an image of {padded.shape[2:]}")
    windows = sliding_window_view(padded, weight.shape[2:], (2, 3))[:, :, ::rows, ::columns]
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    results = [np.einsum("ncyxij,fcij->nfyx", *part, optimize=True) for part in parts]
    return np.ascontiguousarray(np.concatenate(results, 1), data.dtype)
