"""`tilewright run-tvm`."""

import stat
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.core.errors import Error, FileError

# Whatever follows the script's name is the script's own, --help included.
SETTINGS = {"allow_interspersed_args": False}


def run_tvm(
    script: Annotated[
        str,
        typer.Argument(metavar="SCRIPT", help="A Python file that imports tvm, or with -m a module's name."),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGUMENTS", help="Passed on to the script.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a TVM tensor-expression script, unchanged.

    The script's `import tvm` gets Tilewright's implementation, so TVM need not be installed.
    """
    import traceback

    from tilewright.compat import running

    path = Path(script)
    try:
        if module:
            running.run_module(script, arguments or [])
        else:
            _check_readable(path)
            running.run_script(path, arguments or [])
    except Exception as error:
        trace, launchers = error.__traceback__, (__name__, running.__name__, "runpy")
        while trace and trace.tb_frame.f_globals.get("__name__") in launchers:
            trace = trace.tb_next
        if isinstance(error, Error):
            # The last line of the user's own that ran, which may be in a module that the script imports.
            libraries = str(Path(__file__).parents[1]), "<", sys.base_prefix
            places = [
                f"{frame.f_code.co_filename}, line {line}: "
                for frame, line in traceback.walk_tb(trace)
                if not frame.f_code.co_filename.startswith(libraries) or frame.f_code.co_filename == str(path)
            ]
            error.args = ("".join(places[-1:]) + str(error),)
            raise
        # The script's own fault, which its author needs to see as Python would show it.
        traceback.print_exception(type(error), error, trace)
        raise typer.Exit(1) from None


def _check_readable(script: Path) -> None:
    try:
        if not stat.S_ISREG(script.stat().st_mode):
            raise FileError(f"cannot run {script}: it is a folder, a pipe or a device, and not a Python file")
        script.open("rb").close()
    except OSError as error:
        raise FileError(f"cannot run {script}: {error.strerror}") from error
