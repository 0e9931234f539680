"""The interface of a compiler, with its jobs and their results."""

import os
import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from tilewright.core.errors import DeviceMissingError
from tilewright.variants.compilers import safe_options
from tilewright.variants.paths import as_operand, tidy

Kind = Literal["error", "warning", "crash", "timeout"]


class Diagnostic(NamedTuple):
    path: str | None
    line: int | None
    message: str
    kind: Kind = "error"


Verdict = tuple[Diagnostic, ...]
"""The diagnostics that make a compilation fail. Empty for a success."""


class Compilation(NamedTuple):
    verdict: Verdict
    read: frozenset[str] | None = None
    """The real paths of the headers that the compiler says it read, or None if it did not say."""


def as_directives(macros: Iterable[tuple[str, str | None]]) -> str:
    """A job's macros as lines of source."""
    return "".join(
        f"#undef {head}\n" if text is None else f"#define {head} {text}\n" for head, text in macros
    )


@dataclass(frozen=True)
class Job:
    path: str
    macros: tuple[tuple[str, str | None], ...] = ()
    """Each macro's name, with any parameters, and its text. None undefines it."""
    folders: tuple[str, ...] = ()
    warnings: bool = False
    """Whether a warning is a failure."""
    source: bytes | None = None
    """Text to compile instead of the file."""
    labelled: tuple[str, ...] = ()
    """The paths that `source` calls tw0, tw1 and so on."""

    @property
    def flags(self) -> list[str]:
        return [
            *(f"-U{head}" if text is None else f"-D{head}={text}" for head, text in self.macros),
            *(f"-I{as_operand(folder)}" for folder in self.folders),
        ]

    def location(self, path: str, line: int | None) -> tuple[str | None, int | None]:
        """Maps a path and line in the compiler's log to the user's file, or to (None, None)."""
        if self.labelled and (label := re.fullmatch(r"(?:.*/)?tw(\d+)", path)):
            path = self.labelled[int(label[1])]
        elif self.labelled and os.fsencode(f'"{path}"') not in (self.source or b""):
            path = ""
        # Such as <command line> and the assembler's {standard input}.
        is_file = path and (path[0] not in "<{" or os.path.isfile(path))
        return (tidy(path), line) if line and is_file else (None, None)

    def file(self) -> str:
        """The path to compile. A job with its own `source` writes it to the worker's temporary folder."""
        if self.source is None:
            return self.path
        with open(path := os.path.join(tempfile.gettempdir(), "source"), "wb") as file:
            file.write(self.source)
        return path


class Description(NamedTuple):
    label: str
    identity: str
    """Its version and settings, which are the same on every machine that has this compiler."""
    installation: str
    """The rest of what could change a verdict: its files on this machine, and the environment."""
    system_folders: tuple[str, ...] = ()
    quote_folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Compiler(ABC):
    """A copy of it lives in each worker, where `describe` and `compile` run."""

    options: tuple[str, ...]
    language: ClassVar[str]
    lists_files: ClassVar[bool] = True
    """Whether it can say which files it read."""
    has_memory_limit: ClassVar[bool] = True

    def first_unsafe(self, options: Sequence[str]) -> str | None:
        """The first of these flags that is not known to be unable to run a program or write a file."""
        return safe_options.first_unsafe(options, safe_options.GCC_AND_CLANG)

    def reads(self, files: Iterable[bytes]) -> bool:
        """Whether it can read these files from disk. If not, a job must have its includes inlined."""
        return True

    def imitates(self, name: str, is_defined: bool) -> bool:
        """Whether it can stand in both for devices that define a reserved macro and for those that do not."""
        return False

    def cannot_check(self, diagnostic: Diagnostic, imitated: Sequence[str]) -> bool:
        """Whether an error shows only that this is not the real device's compiler.

        `imitated` are the reserved macros that guard its line, and that this compiler does not define itself.
        """
        return False

    @property
    def checks_by_function(self) -> bool:
        """Whether its verdict on one function is independent of the bodies of the others."""
        return False

    @abstractmethod
    def describe(self) -> Description:
        """Raises `DeviceMissingError` if it cannot be used."""

    @abstractmethod
    def compile(self, job: Job) -> Compilation:
        """The verdict has every diagnostic that makes the job fail, in the compiler's order."""

    @property
    @abstractmethod
    def choice(self) -> list[str]:
        """The options with which `tilewright check` takes this compiler."""

    def command(self, job: Job) -> list[str]:
        """A command line with which the user can repeat the job."""
        return self.through_tilewright(job)

    def through_tilewright(self, job: Job) -> list[str]:
        """The `command` for a compiler that is a library, or for a file that no compiler takes as it is."""
        options = [f"--option={option}" for option in self.options]
        if job.warnings:
            options.append("--werror")
        start = "tilewright", "check", job.path, "--exact", f"--language={self.language}"
        return [*start, *self.choice, *options, *job.flags]


def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs a program in the C locale, so that its messages are in English and ASCII."""
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=environment,
    )


def must_run(command: Sequence[str], advice: str) -> subprocess.CompletedProcess[str]:
    try:
        done = run(command)
    except OSError as error:
        raise DeviceMissingError(f"cannot run {command[0]}: {error.strerror}; {advice}") from error
    if done.returncode:
        lines = (done.stderr + done.stdout).strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if re.search(r"(?i)\berror\b|out of memory", line)), lines[0])
        raise DeviceMissingError(f"{command[0]} does not work ({cause}); {advice}")
    return done
