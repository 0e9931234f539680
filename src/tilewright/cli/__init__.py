"""The `tilewright` command. Each command imports the library only when it runs, so `--help` is instant."""

import sys
from typing import Annotated

import typer

from tilewright import __version__
from tilewright.cli import cache, check, demo, devices, gemm, replay, report, run_tvm, solve, spmv, tune
from tilewright.core.errors import DeviceMissingError, Error, InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(spmv.spmv)
app.command()(solve.solve)
app.command()(gemm.gemm)
app.command()(tune.tune)
app.command()(replay.replay)
app.command()(report.report)
app.command(cls=check.Command)(check.check)
app.command(context_settings=run_tvm.SETTINGS)(run_tvm.run_tvm)
app.command()(devices.devices)
app.command()(cache.cache)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest correct kernel for your problem on your hardware.

    To see what it does, run `tilewright demo`. For a command's options, run `tilewright COMMAND --help`.
    """


def main() -> None:
    try:
        try:
            app(prog_name="tilewright")
        finally:
            sys.stdout.flush()
    except (Error, MemoryError, OSError) as error:
        print(f"tilewright: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | DeviceMissingError) else 1)
