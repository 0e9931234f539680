"""A design, which has a tiling for each class, and its text."""

from dataclasses import dataclass, fields

from tilewright.core.errors import InputError

ENGINES = "simt", "vector"
DESIGNS = "thread", "group", "split", "scale", "dot", "shared"


@dataclass(frozen=True)
class Tiling:
    """The design of one class. The kernels' files say what each parameter does."""

    name: str
    size: int = 1
    rows: int = 1
    beside: int = 1
    unroll: int = 1
    terms: int = 1
    splits: int = 1
    vectors: int = 1
    fixed: int = 1
    """1 to compile in whichever of height, width and count of terms the whole class has in common."""

    @property
    def parameters(self) -> dict[str, int]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @property
    def tile(self) -> int:
        return self.rows * self.beside

    def __str__(self) -> str:
        return " ".join(
            [self.name, *(f"{key}={value}" for key, value in self.parameters.items() if value != 1)]
        )

    @classmethod
    def parse(cls, text: str) -> "Tiling":
        name, settings = _words(text, DESIGNS, list(cls("").parameters))
        return cls(name, **settings)


@dataclass(frozen=True)
class Design:
    engine: str
    threads: int
    """The threads of a block or, on a CPU, those that share the work."""
    tilings: tuple[Tiling, ...]

    def __str__(self) -> str:
        return " | ".join([f"{self.engine} threads={self.threads}", *map(str, self.tilings)])

    @classmethod
    def parse(cls, text: str) -> "Design":
        head, *rest = text.split("|")
        engine, settings = _words(head, ENGINES, ["threads"])
        return cls(engine, settings.get("threads", 1), tuple(map(Tiling.parse, rest)))


@dataclass(frozen=True)
class Pins:
    """What a caller has chosen for every class."""

    name: str | None = None
    size: int | None = None


def _words(text: str, names: tuple[str, ...], keys: list[str]) -> tuple[str, dict[str, int]]:
    name, *words = text.lower().split() or [""]
    if name not in names:
        known = ", ".join(DESIGNS + ENGINES)
        raise InputError(f"unknown design {text.strip()!r}; use one of {known} alone, or a plan's `design`")
    settings = {}
    for key, _, value in (word.partition("=") for word in words):
        if key not in keys or key in settings or not (value.isdecimal() and len(value) < 10):
            raise InputError(
                f"cannot read the design {text.strip()!r}: it takes {'=N, '.join(keys)}=N, once each"
            )
        settings[key] = int(value)
    return name, settings
