"""Search spaces that users define: ranges in a TOML file, or functions in a Python file."""

import difflib
import itertools
import math
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tilewright.core.errors import FileError, InputError
from tilewright.gemm.engines.case import MAX_TILE, NO_REPACKING, Case, Kind, Tile, Variant
from tilewright.gemm.operand import Operands, whole_number
from tilewright.gemm.problem import Problem
from tilewright.gemm.spelling import dtype_named, kind_named, operand_named
from tilewright.runtime.files import read_text, read_toml, user_path
from tilewright.tuning.space.formulas import names_taken

MAX_CASES = 100_000
_TOO_MANY = f"it has more than {MAX_CASES:,} cases; narrow its ranges, or take a longer step"
_REQUIRED = [
    "kernel_type",
    *(f"{what}_{operand}" for what in ("data_type", "layout") for operand in "abc"),
    *(f"l1_tile_{side}_range" for side in "mnk"),
]
_OPTIONAL: dict[str, Any] = {"l0_tile_k_range": (32, 64), "step": 16, "block_swizzle": (3, 0)}
_TILES_TAKE = "m", "n", "k", "device"
_PRUNE_TAKES = "l1", "l0", "swizzle", "a", "b", "c", *_TILES_TAKE

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class UserSpace:
    path: Path
    kind: Kind
    operands: Sequence[Operands]
    swizzles: Sequence[tuple[int, int]]
    tiles: Callable[..., Iterable[Any]]
    prune: Callable[..., object]

    def cases(self, problem: Problem, device: str) -> list[tuple[Case, str | None]]:
        """Each with no further parameters, and with the user's reason to prune it."""
        facts = {"m": problem.m, "n": problem.n, "k": problem.k, "device": device}
        operands = dict(zip("abc", map(str, problem.given), strict=True))
        choices = self.kind.repack_choices if self.kind is Kind.OPTIMIZED else [NO_REPACKING]
        variants = [Variant(self.kind, problem.given, repacks) for repacks in choices]
        most = MAX_CASES // (len(self.operands) * len(self.swizzles) * len(variants))
        with _running_user_code(self.path):
            tilings = list(map(_tiling, itertools.islice(self.tiles(**facts), most + 1)))
            if len(tilings) > most:
                raise InputError(_TOO_MANY)
            cases = []
            for (l1, l0), swizzle in itertools.product(tilings, self.swizzles):
                verdict = self.prune(l1=l1, l0=l0, swizzle=swizzle, **operands, **facts)
                if verdict and not isinstance(verdict, str):
                    verdict = "by the space's own function"
                reason = str(verdict) if verdict else None
                cases += [(Case(variant, l1, l0.k, swizzle), reason) for variant in variants]
        return cases


# The file that is being read, and what it has registered.
_reading: ContextVar[tuple[Path, list[UserSpace]]] = ContextVar("reading")


def register(
    kind: str,
    *,
    layouts: Iterable[Sequence[str]] = (("row", "row", "row"),),
    dtypes: Iterable[Sequence[str]] = (("fp16", "fp16", "fp16"),),
    swizzles: Iterable[Sequence[int]] = ((3, 0),),
    prune: Callable[..., object] | None = None,
) -> Callable[[Function], Function]:
    """In a space file, makes the function that it decorates the generator of a kind's tile shapes.

    The function gives pairs of an L1 and an L0 tile, each (m, n, k), and may take `m`, `n`, `k` and `device`.

    Args:
        kind: The kind of product, such as `basic_matmul`.
        layouts, dtypes: Triples, for A, B and C. Every layout goes with every dtype.
        swizzles: Pairs of a band's width and a direction.
        prune: Takes any of `l1`, `l0`, `swizzle`, `a`, `b`, `c`, `m`, `n`, `k` and `device`, and returns a
            reason, or True, to drop the case.

    Returns:
        A decorator, which gives back the function unchanged.

    Example:
        @tw.gemm.register("basic_matmul", layouts=[("row", "column", "row")])
        def tiles():
            yield (128, 128, 64), (128, 128, 32)
    """
    if callable(kind):
        raise InputError('register needs a kind, as in @register("basic_matmul")')
    named = kind_named(kind)
    types = [[*map(dtype_named, _items(each, 3, "each of dtypes"))] for each in dtypes]
    orders = [_items(each, 3, "each of layouts") for each in layouts]
    triples = (map(operand_named, *pair) for pair in itertools.product(types, orders))
    problems = [named.problem((1, 1, 1), (a, b, c)) for a, b, c in triples]
    operands = list(dict.fromkeys(problem.given for problem in problems))
    bands = list(dict.fromkeys(_swizzle(each, "each of swizzles") for each in swizzles))
    if not operands or not bands:
        raise InputError("layouts, dtypes and swizzles must each hold at least one")
    pruning = _by_name(prune or (lambda: None), _PRUNE_TAKES)

    def decorate(function: Function) -> Function:
        path, spaces = _reading.get((Path(), []))
        spaces.append(UserSpace(path, named, operands, bands, _by_name(function, _TILES_TAKE), pruning))
        return function

    return decorate


def tile_shapes(
    m: Sequence[int], n: Sequence[int], k: Sequence[int], l0_k: Sequence[int] = (32, 64), step: int = 16
) -> Iterator[tuple[Tile, Tile]]:
    """Lists the tile shapes within ranges, for a function under `register`.

    Args:
        m, n, k: The least and the greatest size of the outer (L1) tile along each axis, both included.
        l0_k: The same for the inner (L0) tile's k, which is never more than the outer tile's.
        step: The distance between the sizes in each range.

    Returns:
        Pairs of an L1 and an L0 tile, each (m, n, k). The two have the same m and n.

    Example:
        pairs = list(tw.gemm.tile_shapes(m=(64, 128), n=(64, 256), k=(64, 128), l0_k=(64, 64), step=64))
    """
    step = whole_number(step, "step", most=MAX_TILE)
    *sides, depths = (
        _range(bounds, f"the range of {name}", step)
        for name, bounds in {"L1's m": m, "L1's n": n, "L1's k": k, "L0's k": l0_k}.items()
    )
    if depths[0] > sides[2][-1]:
        raise InputError(f"L0's k starts at {depths[0]}, past every k of L1; lower its range")
    if math.prod(map(len, sides)) > MAX_CASES:
        raise InputError(_TOO_MANY)
    return (
        (l1, l1._replace(k=depth))
        for l1 in itertools.starmap(Tile, itertools.product(*sides))
        for depth in range(depths[0], min(depths[-1], l1.k) + 1, step)
    )


def read_spaces(path: str | os.PathLike[str]) -> list[UserSpace]:
    file = user_path(path)
    if (suffix := file.suffix.lower()) not in (".toml", ".py"):
        raise FileError(f"cannot read the space {file}: its name must end in .toml or .py")
    content = read_toml(file) if suffix == ".toml" else read_text(file)
    spaces: list[UserSpace] = []
    token = _reading.set((file, spaces))
    try:
        with _running_user_code(file):
            if isinstance(content, dict):
                _register_ranges(content)
            else:
                runpy.run_path(str(file))
            if not spaces:
                raise InputError(
                    "it registers nothing; decorate a function with tilewright.gemm.register(kind)"
                )
    finally:
        _reading.reset(token)
    return spaces


def _register_ranges(table: dict[str, Any]) -> None:
    given, known = {key.lower(): value for key, value in table.items()}, [*_REQUIRED, *_OPTIONAL]
    if len(given) < len(table):
        raise InputError("two of its keys differ only in case")
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"its top-level keys are {', '.join(known)}"
            raise InputError(f"unknown key {key!r}; {hint}")
    if missing := [key for key in _REQUIRED if key not in given]:
        raise InputError(f"it lacks {', '.join(missing)}")
    given = _OPTIONAL | given
    m, n, k, l0_k = (given[f"{tile}_range"] for tile in ("l1_tile_m", "l1_tile_n", "l1_tile_k", "l0_tile_k"))
    register(
        given["kernel_type"],
        layouts=[[given[f"layout_{operand}"] for operand in "abc"]],
        dtypes=[[given[f"data_type_{operand}"] for operand in "abc"]],
        swizzles=[_swizzle(given["block_swizzle"], "block_swizzle")],
    )(lambda: tile_shapes(m, n, k, l0_k, given["step"]))


@contextmanager
def _running_user_code(path: Path) -> Iterator[None]:
    """Whatever a user's file raises is bad input, at its line."""
    try:
        # Standard output is for results.
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise FileError(
            f"cannot use the space {path}{f', line {lines[-1]}' if lines else ''}: {cause}"
        ) from error


def _by_name(function: Callable[..., Any], offered: Sequence[str]) -> Callable[..., Any]:
    """Called with all that is offered, it passes on what the function names."""
    names = names_taken(function, "a function", offered)
    return lambda **facts: function(**{name: facts[name] for name in names})


def _items(value: Any, count: int, name: str) -> tuple[Any, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | dict)
    if not is_list or len(items := tuple(value)) != count:
        raise InputError(f"{name} must be a list of {count}, not {value!r}")
    return items


def _range(bounds: object, name: str, step: int) -> range:
    first, last = (
        whole_number(each, f"each end of {name}", most=MAX_TILE) for each in _items(bounds, 2, name)
    )
    if first > last:
        raise InputError(f"{name} runs backwards, from {first} to {last}")
    return range(first, last + 1, step)


def _swizzle(pair: object, name: str) -> tuple[int, int]:
    band, direction = _items(pair, 2, name)
    band = whole_number(band, "a swizzle's band", most=MAX_TILE)
    return band, whole_number(direction, "its direction", 0, 1)


def _tiling(pair: object) -> tuple[Tile, Tile]:
    l1, l0 = (
        Tile(*(whole_number(side, "a tile's side", most=MAX_TILE) for side in _items(tile, 3, "a tile")))
        for tile in _items(pair, 2, "a tile shape, which is an L1 and an L0 tile,")
    )
    if l0[:2] != l1[:2]:
        raise InputError(f"L0's m and n must be L1's, and they are {l0} and {l1}")
    return l1, l0
