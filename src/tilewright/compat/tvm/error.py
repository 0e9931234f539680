"""`tvm.error`."""

from tilewright.errors import Error

TVMError = Error
