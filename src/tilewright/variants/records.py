"""What a check returns."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Coverage = Literal["exhaustive", "pairs", "random"]


@dataclass(frozen=True)
class Failure:
    file: str
    line: int | None
    message: str
    macros: dict[str, str]
    """The smallest set that triggers it, besides the fixed macros and the profile's."""
    count: int
    kind: str
    profile: str | None
    """None if the profile does not matter."""
    unset: list[str]
    """Macros that must be unset for it to occur."""
    compiler: str
    command: str
    source: str
    hint: str | None
    """A line for the configuration's `[define]` table."""
    also: list[str]


@dataclass(frozen=True)
class Branch:
    file: str
    line: int
    directive: str


@dataclass(frozen=True)
class FileReport:
    """One compiler on one file."""

    file: str
    compiler: str
    macros: dict[str, list[str | None]]
    profiles: list[str]
    rule_macros: dict[str, bool]
    """Whether each name in a rule is varied or fixed here."""
    combinations: int
    coverage: Coverage
    variants: int
    rejected: int
    abandoned: int
    compiled: int
    runs: int
    """Compilations in this check; with `plan_only`, those that an empty cache would need."""
    failures: list[Failure]
    unreached: list[Branch]
    reached: list[Branch]
    """Branches that some variant takes, in the file and its headers."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FileReport":
        kinds = {"failures": Failure, "unreached": Branch, "reached": Branch}
        nested: dict[str, Any] = {key: [kind(**each) for each in fields[key]] for key, kind in kinds.items()}
        return cls(**fields | nested)


@dataclass(frozen=True)
class Unchecked:
    file: str
    reason: str
    excused: bool = False
    """`#error` rejects every variant with one compiler, and the file was checked with another."""


@dataclass(frozen=True)
class LeftOut:
    """A file or folder in a folder that was given, which might hold kernels and was not checked."""

    path: str
    reason: str


@dataclass(frozen=True)
class Report:
    files: list[FileReport]
    unchecked: list[Unchecked]
    skipped: list[str]
    left_out: list[LeftOut]
    seconds: float

    @property
    def variants(self) -> int:
        return sum(file.variants for file in self.files)

    @property
    def compiled(self) -> int:
        return sum(file.compiled for file in self.files)

    @property
    def rejected(self) -> int:
        return sum(file.rejected for file in self.files)

    @property
    def runs(self) -> int:
        return sum(file.runs for file in self.files)

    @property
    def failures(self) -> list[Failure]:
        """A fault in a header is listed once, however many files include it."""
        return _merged(failure for file in self.files for failure in file.failures)

    @property
    def unreached(self) -> list[Branch]:
        """Branches that no variant takes, with any compiler and through any file."""
        reached = {branch for file in self.files for branch in file.reached}
        return list(
            dict.fromkeys(branch for file in self.files for branch in file.unreached if branch not in reached)
        )

    @property
    def unknown_in_rules(self) -> list[str]:
        """Names that no file has: misspelt, or meant for files outside this check."""
        known = {name for file in self.files for name, is_known in file.rule_macros.items() if is_known}
        return sorted({name for file in self.files for name in file.rule_macros} - known)

    @property
    def ok(self) -> bool:
        """Whether every variant that was planned was checked, and none failed."""
        return (
            not self.failures
            and all(file.excused for file in self.unchecked)
            and not any(file.abandoned for file in self.files)
        )

    def to_json(self) -> dict[str, Any]:
        summed_up = "reached", "unreached", "rule_macros"
        files = [asdict(file) | {"failures": len(file.failures)} for file in self.files]
        return {
            "variants": self.variants,
            "compiled": self.compiled,
            "failures": [asdict(failure) for failure in self.failures],
            "rejected": self.rejected,
            "runs": self.runs,
            "unreached": [asdict(branch) for branch in self.unreached],
            "unknown_in_rules": self.unknown_in_rules,
            "files": [{key: value for key, value in file.items() if key not in summed_up} for file in files],
            "unchecked": [asdict(file) for file in self.unchecked],
            "skipped": self.skipped,
            "left_out": [asdict(each) for each in self.left_out],
            "seconds": self.seconds,
        }


def _merged(failures: Iterable[Failure]) -> list[Failure]:
    groups: dict[tuple[object, ...], list[Failure]] = {}
    for failure in failures:
        groups.setdefault((failure.file, failure.line, failure.message), []).append(failure)
    return [
        replace(
            min(group, key=lambda failure: len(failure.macros)),
            count=sum(failure.count for failure in group),
            compiler=", ".join(dict.fromkeys(failure.compiler for failure in group)),
        )
        for group in groups.values()
    ]
