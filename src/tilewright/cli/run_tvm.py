"""`tilewright run-tvm`."""

import stat
import sys
from pathlib import Path
from typing import Annotated

import typer

# Whatever follows the script's name is the script's own, --help included.
SETTINGS = {"allow_interspersed_args": False}


def run_tvm(
    script: Annotated[Path, typer.Argument(help="A Python file that imports tvm.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
) -> None:
    """Run a TVM tensor-expression script, unchanged."""
    import traceback

    from tilewright.compat.running import run_script
    from tilewright.core.errors import Error, FileError

    try:
        if not stat.S_ISREG(script.stat().st_mode):
            raise FileError(f"cannot run {script}: it is a folder, a pipe or a device, and not a Python file")
        script.open("rb").close()
    except OSError as error:
        raise FileError(f"cannot run {script}: {error.strerror}") from error
    try:
        run_script(script, arguments or [])
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != str(script):
            trace = trace.tb_next
        if isinstance(error, Error):
            # The last line of the user's own that ran, which may be in a module that the script imports.
            places = [
                f"{frame.f_code.co_filename}, line {line}: "
                for frame, line in traceback.walk_tb(trace)
                if not frame.f_code.co_filename.startswith(
                    (str(Path(__file__).parents[1]), "<", sys.base_prefix)
                )
                or frame.f_code.co_filename == str(script)
            ]
            error.args = ("".join(places[-1:]) + str(error),)
            raise
        # The script's own fault, which its author needs to see as Python would show it.
        traceback.print_exception(type(error), error, trace)
        raise typer.Exit(1) from None
