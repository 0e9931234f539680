"""`tvm.error`."""

from tilewright.compat.lacking import missing_names
from tilewright.core.errors import Error

__getattr__ = missing_names("tvm.error")

TVMError = Error
