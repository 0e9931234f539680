"""What the tests of the variant checker share."""

import os
import shlex
import shutil
import subprocess
import sys

import tilewright as tw
from helpers.support import absent, need_device, need_module
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.settings import Settings

SUFFIXES = {"cc": ".c", "clang": ".cl", "nvrtc": ".cu", "opencl": ".cl"}
_HEADS = {
    ".c": "void k(float *x)",
    ".cl": "kernel void k(global float *x)",
    ".cu": "__global__ void k(float *x)",
}


def need_compiler(name):
    if name == "opencl":
        need_device("opencl")
    elif name == "nvrtc":
        need_module("cuda.bindings.nvrtc", "nvrtc")
    elif not shutil.which(name):
        absent(name, f"{name} is not installed")
    return name


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def script(path, text):
    write(path, text).chmod(0o755)
    return path


def kernel(body, suffix=".c"):
    """The body starts on line 2."""
    return f"{_HEADS[suffix]} {{\n{body}\n}}\n"


def check_body(folder, body, compiler="cc", **settings):
    suffix = SUFFIXES[need_compiler(compiler)]
    return tw.variants.check(
        write(folder / f"k{suffix}", kernel(body, suffix)), compiler=compiler, **settings
    )


def plan_of(path, **table):
    """For a compiler whose only macro is `linux`."""
    settings = Settings().updated(table)
    environment = IncludeEnvironment("c", settings.folders, [], lambda header, asked: {"linux": "1"})
    return VariantPlan(str(path), environment, settings.grid, settings.rules, vary=True)


def macros_of(plan, rows):
    return [dict(plan.grid.definitions(row)) for row in rows]


def reproduce(failure):
    """Runs its command as a user would."""
    command = failure.command.replace(
        "tilewright check", f"{shlex.quote(sys.executable)} -m tilewright check", 1
    )
    done = subprocess.run(command, shell=True, capture_output=True, errors="replace", env=os.environ)
    return done.returncode, done.stdout + done.stderr
