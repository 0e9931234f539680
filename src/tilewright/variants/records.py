"""What a check returns."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from tilewright.variants import toml_text
from tilewright.variants.compilers import messages

Coverage = Literal["exhaustive", "pairs", "random", "partial"]
Category = Literal["needs_value", "fault", "guess", "invented"]
Reason = Literal["unsolved", "compiler", "configuration", "dead"]
MAX_NAMES_IN_MESSAGE = 8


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
    """Lines for the configuration's `[define]` table."""
    also: list[str]
    category: Category = "fault"
    guesses: dict[str, str] = field(default_factory=dict)
    """The guessed macros that it may rest on."""
    rule: str | None = None
    """A line of configuration that rules out the invented value which it needs."""


@dataclass(frozen=True)
class Guess:
    """A macro that the host must define, and a text with which the file compiles."""

    head: str
    text: str
    half: str | None
    """Its text in half precision, if that was checked too."""
    is_optional: bool
    """Whether the file is also checked with the macro unset."""
    file: str
    line: int | None
    message: str
    """The first error without it, and where that is."""

    @property
    def name(self) -> str:
        return self.head.partition("(")[0]


@dataclass(frozen=True)
class Assumptions:
    """What was guessed of one file's host."""

    macros: list[Guess] = field(default_factory=list)
    half_flags: list[str] = field(default_factory=list)
    """The macros that are set along with the texts in half precision."""
    prelude: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.macros or self.prelude or self.include)

    def as_table(self) -> dict[str, Any]:
        """As keys of the configuration."""
        halves = [guess for guess in self.macros if guess.half]
        profiles = {
            "fp32": {guess.head: guess.text for guess in halves},
            "fp16": {guess.head: guess.half for guess in halves} | dict.fromkeys(self.half_flags, "1"),
        }
        return {
            "include": self.include,
            "prelude": self.prelude,
            "define": {
                guess.head: guess.text for guess in self.macros if not (guess.half or guess.is_optional)
            },
            "values": {guess.head: [None, guess.text] for guess in self.macros if guess.is_optional},
            "profiles": profiles if halves else {},
        }


def _first_guesses(assumed: Sequence[Assumptions]) -> list[Guess]:
    firsts: dict[str, Guess] = {}
    for guess in (guess for each in assumed for guess in each.macros):
        firsts.setdefault(guess.name, guess)
    return list(firsts.values())


def needs_value_message(assumed: Sequence[Assumptions]) -> str:
    guesses = _first_guesses(assumed)
    needs = {
        "needs a value": [guess.name for guess in guesses],
        "needs a file in front": [path for each in assumed for path in each.prelude],
        "needs an include folder": [path for each in assumed for path in each.include],
    }
    parts = []
    for need, listed in needs.items():
        if names := list(dict.fromkeys(listed)):
            more = len(names) - MAX_NAMES_IN_MESSAGE
            rest = f" and {more:,} more" if more > 0 else ""
            parts.append(f"{need}: {', '.join(names[:MAX_NAMES_IN_MESSAGE])}{rest}")
    # One name alone may well be a mistake, so the compiler has its say.
    return "; ".join(parts) + (f" ({guesses[0].message})" if len(guesses) == len(parts) == 1 else "")


def needs_value_hint(assumed: Sequence[Assumptions]) -> str | None:
    return (
        "\n".join(toml_text.assignment(guess.head, guess.text) for guess in _first_guesses(assumed)) or None
    )


def importance(failure: Failure) -> tuple[int, str, int]:
    """A key that sorts failures by category, and then by place."""
    return get_args(Category).index(failure.category), failure.file, failure.line or 0


@dataclass(frozen=True)
class Branch:
    file: str
    line: int
    directive: str


@dataclass(frozen=True)
class Unreached(Branch):
    reason: Reason
    """`unsolved` is a hole in the check: some values might reach the branch, and none were found."""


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
    uncheckable: list[Failure]
    """Errors on a vendor's built-ins and assembly, which this compiler does not have."""
    assumed: Assumptions
    unreached: list[Unreached]
    reached: list[Branch]
    """Branches that some variant takes, in the file and its headers."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FileReport":
        kinds = {"failures": Failure, "uncheckable": Failure, "unreached": Unreached, "reached": Branch}
        nested: dict[str, Any] = {key: [kind(**each) for each in fields[key]] for key, kind in kinds.items()}
        guesses = [Guess(**each) for each in fields["assumed"]["macros"]]
        nested["assumed"] = Assumptions(**fields["assumed"] | {"macros": guesses})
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
    """A check's outcome. The properties sum up `files`, which has a record for each file and compiler."""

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
        """A faulty line is listed once, however many files include it. So is all that needs a value."""
        assumed = [file.assumed for file in self.files]
        return [
            replace(failure, message=needs_value_message(assumed), hint=needs_value_hint(assumed))
            if failure.category == "needs_value"
            else failure
            for failure in _merged(failure for file in self.files for failure in file.failures)
        ]

    @property
    def uncheckable(self) -> list[Failure]:
        """Errors on a vendor's built-ins and assembly. They do not fail the check."""
        return _merged(failure for file in self.files for failure in file.uncheckable)

    @property
    def guesses(self) -> list[Guess]:
        """Each macro that needs a value, with its guess in the first file that uses it."""
        return _first_guesses([file.assumed for file in self.files])

    @property
    def unreached(self) -> list[Unreached]:
        """Branches that no variant takes, with any compiler and through any file."""
        reached = {branch for file in self.files for branch in file.reached}
        groups: dict[Branch, list[Unreached]] = {}
        for each in (each for file in self.files for each in file.unreached):
            if (branch := Branch(each.file, each.line, each.directive)) not in reached:
                groups.setdefault(branch, []).append(each)
        return [min(group, key=lambda each: get_args(Reason).index(each.reason)) for group in groups.values()]

    @property
    def unknown_in_rules(self) -> list[str]:
        """Names that no file has: misspelt, or meant for files outside this check."""
        known = {name for file in self.files for name, is_known in file.rule_macros.items() if is_known}
        return sorted({name for file in self.files for name in file.rule_macros} - known)

    @property
    def ok(self) -> bool:
        """Whether every variant that was planned was checked, none failed, and no branch was missed."""
        return (
            not self.failures
            and all(file.excused for file in self.unchecked)
            and not any(file.abandoned for file in self.files)
            and not any(branch.reason == "unsolved" for branch in self.unreached)
        )

    def to_json(self) -> dict[str, Any]:
        summed_up = "reached", "unreached", "rule_macros", "uncheckable"
        files = [asdict(file) | {"failures": len(file.failures)} for file in self.files]
        return {
            "variants": self.variants,
            "compiled": self.compiled,
            "failures": [asdict(failure) for failure in self.failures],
            "guesses": [asdict(guess) for guess in self.guesses],
            "uncheckable": [asdict(failure) for failure in self.uncheckable],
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


def _grouped(failures: Iterable[Failure], key: Callable[[Failure], Hashable]) -> list[list[Failure]]:
    groups: dict[Hashable, list[Failure]] = {}
    for failure in failures:
        groups.setdefault(key(failure), []).append(failure)
    return list(groups.values())


def _place(failure: Failure) -> Hashable:
    return None if failure.category == "needs_value" else (failure.file, failure.line or failure.message)


def _remedy(failure: Failure) -> Hashable:
    """Equal for failures on different lines that one change would end."""
    if extension := messages.lacking_extension(failure.message):
        return extension, failure.profile, *failure.macros.items()
    return failure.rule or _place(failure)


def _merged(failures: Iterable[Failure]) -> list[Failure]:
    """One failure for each line, and then one for each remedy."""
    lines = [
        replace(
            min(group, key=lambda failure: (importance(failure)[0], len(failure.macros))),
            count=sum(failure.count for failure in group),
            compiler=", ".join(dict.fromkeys(failure.compiler for failure in group)),
        )
        for group in _grouped(failures, _place)
    ]
    merged = (
        replace(first, also=[*(f"{each.file}:{each.line}: {each.message}" for each in rest), *first.also])
        for first, *rest in _grouped(lines, _remedy)
    )
    return sorted(merged, key=lambda failure: importance(failure)[0])
