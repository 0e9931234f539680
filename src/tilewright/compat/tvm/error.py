"""`tvm.error`."""

from tilewright.core.errors import Error

TVMError = Error
