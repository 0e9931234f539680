"""A C compiler, run as a program."""

import os
from dataclasses import dataclass

from tilewright.runtime import cc
from tilewright.variants.compilers import dependencies
from tilewright.variants.compilers.base import Compilation, Compiler, Description, Job
from tilewright.variants.compilers.clang import find_clang
from tilewright.variants.compilers.installation import describe_program


@dataclass(frozen=True)
class CCompiler(Compiler):
    is_clang: bool = False
    language = "c"

    @property
    def _program(self) -> list[str]:
        program = [find_clang()] if self.is_clang else cc.program()
        # A call to an undeclared function would fail only at the link.
        return [*program, "-Werror=implicit-function-declaration", *self.options]

    def describe(self) -> Description:
        program = describe_program([*self._program, "-x", "c"], "install GCC or Clang, or name one in CC")
        return program._replace(identity=f"{self._program} {program.identity}")

    def _line(self, job: Job, source: str) -> list[str]:
        language = [] if job.source is None and job.path.endswith(".c") else ["-x", "c"]
        return [*self._program, *job.flags, *language, "-c", source, "-o", os.devnull]

    def compile(self, job: Job) -> Compilation:
        source = job.file()
        return dependencies.run_listing(
            [*self._line(job, source), "-pipe", "-fdiagnostics-color=never"], source, job
        )

    @property
    def choice(self) -> list[str]:
        return [f"--compiler={'clang' if self.is_clang else 'cc'}"]

    def command(self, job: Job) -> list[str]:
        return self._line(job, job.path) + (["-Werror"] if job.warnings else [])
