"""Every error Tilewright raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all Tilewright errors."""


class InputError(Error, ValueError):
    """An argument, array or matrix cannot be used as given."""


class FileError(InputError):
    """A file is missing, damaged, past a limit, or cannot be written."""


class DeviceError(Error):
    """A device or its driver failed."""


class DeviceMissingError(DeviceError):
    """The device asked for is not there, or the software it needs is not installed."""


class CompileError(Error):
    """A compiler refused a kernel."""


class StoreError(Error):
    """The cache directory or the trial store cannot be used."""


class TuningError(Error):
    """No correct kernel was found."""


class ScheduleError(InputError):
    """A schedule makes no sense, or would change its program's result."""


class UnsupportedError(InputError, ImportError):
    """A part of TVM that Tilewright lacks. It is an ImportError too, since many such parts are modules."""


@contextmanager
def prefixed_errors(prefix: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """Says where any bad input was found, as in "line 3: ", and raises that as a `kind`."""
    try:
        yield
    except InputError as error:
        raise kind(f"{prefix}{error}") from error
