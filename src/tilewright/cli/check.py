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
        list[str], typer.Argument(metavar="PATH...", help="Files, or folders of .cl, .cu and .c files.")
    ],
    define: Annotated[
        list[str] | None, typer.Option("--define", "-D", metavar="NAME[=TEXT]", help="Fix a macro.")
    ] = None,
    undefine: Annotated[
        list[str] | None, typer.Option("--undefine", "-U", metavar="NAME", help="Keep a macro unset.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option("--include", "-I", metavar="FOLDER", help="Look here for includes.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Default: tilewright.toml beside or above each file.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave out such files as '*subgroup*'.")
    ] = None,
    profile: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these of the configuration's profiles.")
    ] = None,
    compiler: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="cc, clang, nvrtc or opencl[:N]. Default: by the file."),
    ] = None,
    adb: Annotated[
        str | None, typer.Option(metavar="[SERIAL]", help="Use an Android phone's OpenCL driver.")
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="sm_NN", help="For NVRTC. Default: sm_80.")
    ] = None,
    cl_std: Annotated[str | None, typer.Option(metavar="VERSION", help="Of OpenCL C. Default: 1.2.")] = None,
    extensions: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="For clang, of fp16,fp64,images,subgroups,cl_*, or none. Default: all."
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="c, cuda or opencl. Default: by the file's name.")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="Pass this to the compiler.")
    ] = None,
    werror: Annotated[bool, typer.Option("--werror", help="Make warnings failures.")] = False,
    cap: Annotated[
        int | None,
        typer.Option(
            help="The most compilations for an exhaustive check of a file. "
            "Default: 2,000, or 10,000 for OpenCL with clang."
        ),
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for one compilation. Default: 30.")] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="Compilations at once. Default: one a core.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Compile only the variant that -D gives.")] = False,
    list_plan: Annotated[bool, typer.Option("--list", help="Show the plan, and compile no variant.")] = False,
    init: Annotated[bool, typer.Option("--init", help="Write a starting tilewright.toml.")] = False,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    cluster: options.Cluster = None,
    page: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Prove that every macro combination of some kernels compiles."""
    from tilewright import variants
    from tilewright.cli.batch.progress import showing_checks
    from tilewright.report import check as reports
    from tilewright.runtime.files import check_outputs, write_file
    from tilewright.variants.initial_config import initial_config

    if [list_plan, init, bool(junit or page)].count(True) > 1:
        raise InputError("give only one of --list, --init and --junit or --report")
    new_config = _new_config(paths, config) if init else None
    check_outputs([], [new_config], "the inputs and --init")
    macros = {
        head: text if equals else "1" for head, equals, text in (word.partition("=") for word in define or [])
    }
    with showing_checks() as progress:
        report = variants.check(
            paths,
            config=os.devnull if init else config,
            skip=skip or (),
            jobs=jobs,
            plan_only=list_plan,
            exact=exact,
            progress=progress,
            cluster=cluster,
            outputs=[path for path in (junit, page) if path],
            define={**macros, **dict.fromkeys(undefine or [])},
            include=include,
            profiles=profile,
            compiler=[*(compiler or []), *([] if adb is None else [f"adb:{adb}"])] or None,
            arch=arch,
            cl_std=cl_std,
            extensions=extensions,
            language=language,
            options=option,
            werror=werror or None,
            cap=0 if init else cap,
            timeout=timeout,
        )
    record = report.to_json()
    if new_config:
        write_file(new_config, initial_config(report, str(new_config.parent)))
        print(json.dumps({"config": str(new_config)}) if as_json else f"Wrote {new_config}")
        for line in reports.left_out_lines(record["left_out"]):
            print(line, file=sys.stderr)
        return
    if page:
        from tilewright.report.html import write_check_page

        write_check_page(page, record)
    if junit:
        failures = [list(map(asdict, file.failures)) for file in report.files]
        write_file(junit, reports.as_junit(record, failures))
    if as_json:
        print(json.dumps(record))
        for file in report.unchecked:
            print(f"Not checked: {file.file}: {file.reason}", file=sys.stderr)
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
