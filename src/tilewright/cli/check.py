"""`tilewright check`."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tilewright.cli import options
from tilewright.core.errors import FileError, InputError


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The serial number after --adb is optional, so an option or a path there is not one."""

        def lacks_serial(after: list[str]) -> bool:
            return not after or after[0].startswith("-") or os.path.exists(after[0])

        marked = [
            "--adb=" if word == "--adb" and lacks_serial(args[place + 1 :]) else word
            for place, word in enumerate(args)
        ]
        return super().parse_args(ctx, marked)


def check(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, or folders of .cl, .opencl, .cu and .c files."),
    ],
    define: Annotated[
        list[str] | None,
        typer.Option(
            "--define", "-D", metavar="NAME[=TEXT]", help="Give a macro this text in every variant."
        ),
    ] = None,
    undefine: Annotated[
        list[str] | None,
        typer.Option("--undefine", "-U", metavar="NAME", help="Leave a macro unset in every variant."),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option("--include", "-I", metavar="FOLDER", help="Look here for included files."),
    ] = None,
    prelude: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Put this file in front of each kernel, as your program does."),
    ] = None,
    builds: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Take the sets of -D options from a build log or compile_commands.json."
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(help="The configuration. Default: tilewright.toml beside or above each file."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out the files that match, such as '*subgroup*'."),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Check only these of the configuration's profiles."),
    ] = None,
    compiler: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="cc, clang, nvrtc or opencl[:N]. Default: by the file's language."),
    ] = None,
    adb: Annotated[
        str | None, typer.Option(metavar="[SERIAL]", help="Compile with an Android phone's OpenCL driver.")
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="sm_NN", help="The GPU that NVRTC compiles for. Default: sm_80."),
    ] = None,
    cl_std: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The version of OpenCL C. Default: 1.2.")
    ] = None,
    extensions: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="The OpenCL extensions that clang has: some of fp16, fp64, images, subgroups and cl_*, or "
            "none. Default: all, and a file is checked with and without each that it tests.",
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="c, cuda or opencl. Default: by the file's name.")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="Pass this flag to the compiler.")
    ] = None,
    werror: Annotated[bool, typer.Option("--werror", help="Count a warning as a failure.")] = False,
    cap: Annotated[
        int | None,
        typer.Option(
            help="A file that needs more compilations than this gets a sample of its variants. "
            "Default: 2,000, or 10,000 for OpenCL with clang."
        ),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that one compilation may take. Default: 30.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="Compilations at once. Default: one for each core.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Compile only the variant that -D gives.")] = False,
    list_plan: Annotated[
        bool, typer.Option("--list", help="Show each file's macros and values, and compile no variant.")
    ] = False,
    init: Annotated[
        bool,
        typer.Option("--init", help="Write a first tilewright.toml, with guesses for the missing macros."),
    ] = False,
    junit: Annotated[Path | None, typer.Option(help="Write the results here as JUnit XML, for CI.")] = None,
    sarif: Annotated[
        Path | None, typer.Option(help="Write the results here as SARIF, for code review.")
    ] = None,
    cluster: options.Cluster = None,
    page: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Check that every combination of a kernel's macros compiles."""
    from tilewright import __version__, variants
    from tilewright.cli.batch.progress import showing_checks
    from tilewright.report import check as reports
    from tilewright.report.sarif import as_sarif
    from tilewright.runtime.files import check_outputs, write_file
    from tilewright.variants.initial_config import initial_config

    if [list_plan, init, bool(junit or sarif or page)].count(True) > 1:
        raise InputError("give only one of --list, --init and --junit, --sarif or --report")
    new_config = _new_config(paths, config) if init else None
    check_outputs([], [new_config], "the inputs and --init")
    macros = {
        head: text if equals else "1" for head, equals, text in (word.partition("=") for word in define or [])
    }
    given: dict[str, Any] = {
        "define": {**macros, **dict.fromkeys(undefine or [])},
        "include": include,
        "prelude": prelude,
        "builds": builds,
        "skip": skip,
        "profiles": profile,
        "compiler": compiler,
        "arch": arch,
        "cl_std": cl_std,
        "extensions": extensions,
        "language": language,
        "options": option,
        "werror": werror or None,
        "cap": cap,
        "timeout": timeout,
    }
    given = {key: value for key, value in given.items() if value is not None}
    settings: dict[str, Any] = given | (
        {} if adb is None else {"compiler": [*(compiler or []), f"adb:{adb}"]}
    )
    if init:
        # A sample of each file's variants is enough for that.
        settings["cap"] = 0
    with showing_checks() as progress:
        report = variants.check(
            paths,
            config=os.devnull if init else config,
            jobs=jobs,
            plan_only=list_plan,
            exact=exact,
            progress=progress,
            cluster=cluster,
            outputs=[path for path in (junit, sarif, page) if path],
            **settings,
        )
    record = report.to_json()
    unchecked = [f"Not checked: {file.file}: {file.reason}" for file in report.unchecked]
    if new_config:
        write_file(new_config, initial_config(report, str(new_config.parent), given))
        print(json.dumps({"config": str(new_config)}) if as_json else f"Wrote {new_config}")
        for line in *unchecked, *reports.left_out_lines(record["left_out"]):
            print(line, file=sys.stderr)
        return
    if page:
        from tilewright.report.html import write_check_page

        write_check_page(page, record)
    if junit:
        failures = [list(map(asdict, file.failures)) for file in report.files]
        write_file(junit, reports.as_junit(record, failures))
    if sarif:
        write_file(sarif, as_sarif(record, __version__))
    if as_json:
        print(json.dumps(record))
        for line in unchecked:
            print(line, file=sys.stderr)
    else:
        print(reports.as_plan(record) if list_plan else reports.as_text(record))
    raise typer.Exit(int(not report.ok))


def _new_config(paths: list[str], config: Path | None) -> Path:
    folders = [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)) for path in paths]
    common = os.path.commonpath(folders)
    path = config or Path(common if os.path.isabs(paths[0]) else os.path.relpath(common), "tilewright.toml")
    if os.path.lexists(path):
        raise FileError(f"{path} is there already; remove it, or name another with --config")
    return path
