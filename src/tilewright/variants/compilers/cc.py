"""A C compiler, run as a program."""

import os
import re
import shutil
from dataclasses import dataclass

from tilewright.runtime import cc
from tilewright.variants.compilers import logs
from tilewright.variants.compilers.base import Compiler, Description, Diagnostic, Job, must_run
from tilewright.variants.compilers.clang import find_clang


@dataclass(frozen=True)
class CCompiler(Compiler):
    is_clang: bool = False
    language = "c"

    @property
    def _program(self) -> list[str]:
        # A call to an undeclared function would fail only at the link.
        return [
            *([find_clang()] if self.is_clang else cc.program()),
            "-Werror=implicit-function-declaration",
            *self.options,
        ]

    def describe(self) -> Description:
        done = must_run(
            [*self._program, "-E", "-v", "-dM", "-x", "c", os.devnull],
            "install GCC or Clang, or name one in CC",
        )
        listed = re.search(r"<\.\.\.> search starts here:\n(.*?)End of search", done.stderr, re.DOTALL)
        folders = tuple(line.strip() for line in listed[1].splitlines()) if listed else ()
        version = re.search(r"(\w+) version ([\d.]+)", done.stderr)
        changed = [os.stat(path).st_mtime_ns for word in self._program if (path := shutil.which(word))]
        identity = f"{self._program} {changed} {sorted(done.stdout.splitlines())}"
        return Description(" ".join(version.groups()) if version else self._program[0], identity, folders)

    def _line(self, job: Job) -> list[str]:
        language = [] if job.source is None and job.path.endswith(".c") else ["-x", "c"]
        return [*self._program, *job.flags, *language, "-c", job.file(), "-o", os.devnull]

    def compile(self, job: Job) -> list[Diagnostic]:
        return logs.of_program([*self._line(job), "-pipe", "-fdiagnostics-color=never"], job)

    def command(self, job: Job) -> list[str]:
        return self._line(job) + ["-Werror"] * job.warnings
