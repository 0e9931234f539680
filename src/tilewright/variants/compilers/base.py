"""What every compiler is asked, and how it answers."""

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
"""Empty for a success."""


class Compilation(NamedTuple):
    verdict: Verdict
    read: frozenset[str] | None = None
    """The real paths of the headers that the compiler says it read, or None if it did not say."""


@dataclass(frozen=True)
class Job:
    path: str
    macros: tuple[tuple[str, str], ...] = ()
    folders: tuple[str, ...] = ()
    warnings: bool = False
    """Whether they count."""
    source: bytes | None = None
    """In place of the file's."""
    labelled: tuple[str, ...] = ()
    """The paths that `source` calls tw0, tw1 and so on."""

    @property
    def flags(self) -> list[str]:
        return [
            *(f"-D{head}={text}" for head, text in self.macros),
            *(f"-I{as_operand(folder)}" for folder in self.folders),
        ]

    def place(self, path: str, line: int | None) -> tuple[str | None, int | None]:
        """In the user's files, or in one that their `#line` names, from what a compiler calls it."""
        if self.labelled and (label := re.fullmatch(r"(?:.*/)?tw(\d+)", path)):
            path = self.labelled[int(label[1])]
        elif self.labelled and os.fsencode(f'"{path}"') not in (self.source or b""):
            path = ""
        # Such as <command line> and the assembler's {standard input}.
        is_file = path and (path[0] not in "<{" or os.path.isfile(path))
        return (tidy(path), line) if line and is_file else (None, None)

    def file(self) -> str:
        """Its source is written to the worker's own temporary folder."""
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
        """Whether it can take these from their folders. Otherwise a job's source must hold its includes."""
        return True

    @property
    def judges_by_function(self) -> bool:
        """Whether its verdict on a function stands whatever the bodies of the others."""
        return False

    @abstractmethod
    def describe(self) -> Description:
        """Raises `DeviceMissingError` if it cannot be used."""

    @abstractmethod
    def compile(self, job: Job) -> Compilation:
        """Its verdict has all that makes the job fail, in the order that it was said."""

    @abstractmethod
    def command(self, job: Job) -> list[str]:
        """For the user, to do the same."""

    def through_tilewright(self, job: Job, *choice: str) -> list[str]:
        """The command, for a compiler that is only a library."""
        options = [f"--option={option}" for option in self.options] + ["--werror"] * job.warnings
        return [
            "tilewright",
            "check",
            job.path,
            "--exact",
            f"--language={self.language}",
            *choice,
            *options,
            *job.flags,
        ]


def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """With its messages in English and ASCII."""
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
