"""`tvm.testing.main`, and the small test runner that it uses where pytest is not installed."""

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, NoReturn

from tilewright.compat.tvm.testing.marks import TARGETS, installed, runs_here, target_arguments


def main() -> NoReturn:
    """Runs the tests of the calling file, and exits with 1 if any failed."""
    names = sys._getframe(1).f_globals
    if pytest := installed("pytest"):
        plugins = [import_module(f"{__package__}.plugin")]
        sys.exit(pytest.main([names["__file__"], *sys.argv[1:]], plugins))
    counts: Counter[str] = Counter()
    for name, test, skipped in _tests(names):
        targets = getattr(test, "tvm_targets", TARGETS) if target_arguments(test, "llvm") else [None]
        for target in targets:
            outcome = "skipped" if skipped else _outcome(test, target)
            print(f"{name}{f'[{target}]' if target else ''} {outcome}")
            counts[outcome] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no tests ran")
    sys.exit(1 if counts["failed"] or not counts else 0)


def _tests(names: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """The functions `test*`, and such methods of the classes `Test*`, with whether a mark skips each."""
    for name, value in list(names.items()):
        skipped = name.lower().startswith("test") and getattr(value, "tvm_skipped", None) is True
        if name.startswith("test") and inspect.isroutine(value):
            yield name, value, skipped
        elif name.startswith("Test") and inspect.isclass(value):
            methods = {each: getattr(value(), each) for each in dir(value) if each.startswith("test")}
            yield from ((f"{name}::{each}", test, skipped or own) for each, test, own in _tests(methods))


def _outcome(test: Any, target: Any) -> str:
    if target and not runs_here(target):
        return "skipped"
    try:
        test(**target_arguments(test, target or "llvm"))
    except import_module("unittest").SkipTest:
        return "skipped"
    except Exception:
        traceback.print_exc()
        return "failed"
    return "passed"
