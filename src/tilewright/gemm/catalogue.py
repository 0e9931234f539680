"""The cases of a run: generated, filtered and pruned."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import InputError
from tilewright.gemm.case import BASIC, KINDS, OPTIMIZED, Case, Variant, kind_named
from tilewright.gemm.engines import Engines
from tilewright.gemm.problem import Operand, Operands, Problem
from tilewright.gemm.spaces import UserSpace
from tilewright.runtime.device import DeviceInfo

Verdicts = dict[Case, str | None]
"""Cases, each with the reason to prune it."""


@dataclass(frozen=True)
class Catalogue:
    problem: Problem
    cases: tuple[Case, ...]
    """Those that can run."""
    generated: int
    """All that the spaces hold, before the filter."""
    pruned: Mapping[str, int]
    """How many that passed the filter, for each reason."""

    @property
    def distinct(self) -> Sequence[Case]:
        """Less those that repack nothing, where the basic kind has the same case."""
        basic = Variant(BASIC, self.problem.operands)
        twin, known = Variant(OPTIMIZED, basic.operands, "without_padding"), set(self.cases)
        return [
            case for case in self.cases if case.variant != twin or replace(case, variant=basic) not in known
        ]


class Selection:
    """What the user asked for, whatever the sizes. Each of `operands` is `dtype:layout` or None."""

    def __init__(
        self,
        kind: str | None = None,
        operands: Sequence[str | None] = (None, None, None),
        spaces: Sequence[UserSpace] = (),
        kernels: str | None = None,
    ) -> None:
        if not isinstance(kernels, str | None):
            raise InputError(f"kernels must be a part of a description, not {kernels!r}")
        self._kinds = list(KINDS) if kind is None else [kind_named(kind)]
        self._operands = [
            None if text is None else Operand.parse(text, name)
            for name, text in zip("ABC", operands, strict=True)
        ]
        self._spaces, self._text = spaces, (kernels or "").strip()
        self._whole = Case.parse(self._text)

    def catalogues(self, m: int, n: int, k: int, device: DeviceInfo) -> list[Catalogue]:
        """One for each combination of operands that has a case to run. There is at least one."""
        found = [self._filtered(*each) for each in self._own(m, n, k, device)]
        if not any(each.cases or each.pruned for each in found):
            found += [self._filtered(*each) for each in self._defaults(m, n, k, device)]
        if runnable := [each for each in found if each.cases]:
            return runnable
        if pruned := sum((Counter(each.pruned) for each in found), Counter[str]()):
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in pruned.most_common())
            raise InputError(f"no case can run at {m} x {n} x {k} on {device.name}: {reasons}")
        if self._text and (searched := [each.problem for each in found if each.generated]):
            operands = " or ".join(dict.fromkeys(", ".join(map(str, each.operands)) for each in searched))
            raise InputError(
                f"no case's description contains {self._text!r} where A, B and C are {operands}; "
                "--list prints them, and --A, --B and --C choose others"
            )
        raise InputError(
            f"the space has no case of the kind, dtypes and layouts asked for, at {m} x {n} x {k}"
        )

    def _has_default(self, kind: str) -> bool:
        """A kind that a space file leaves alone keeps its default, for those who ask for it by name."""
        if any(space.kind == kind for space in self._spaces):
            return False
        names = filter(None, (kind[3:], *KINDS[kind]))
        named = self._text and (
            self._text in kind or any(self._text in name or name in self._text for name in names)
        )
        return not self._spaces or len(self._kinds) == 1 or bool(named)

    def _allows(self, kind: str, operands: Operands) -> bool:
        return kind in self._kinds and all(
            asked in (None, own) for asked, own in zip(self._operands, operands, strict=True)
        )

    def _own(self, m: int, n: int, k: int, device: DeviceInfo) -> Iterator[tuple[Problem, Verdicts]]:
        found: dict[Problem, Verdicts] = {}
        for space in self._spaces:
            for operands in space.operands:
                if self._allows(space.kind, operands):
                    problem = Problem(m, n, k, *operands)
                    engines, verdicts = Engines(problem, device), found.setdefault(problem, {})
                    for bare, reason in space.cases(problem, device.name):
                        case = engines.complete(bare)
                        # A case that two functions give runs if either keeps it.
                        if case not in verdicts or verdicts[case]:
                            verdicts[case] = reason or engines.misfit(case)
        return iter(found.items())

    def _defaults(self, m: int, n: int, k: int, device: DeviceInfo) -> Iterator[tuple[Problem, Verdicts]]:
        kinds = [kind for kind in self._kinds if self._has_default(kind)]
        whole = self._whole
        if whole and whole.variant.kind in kinds and self._allows(whole.variant.kind, whole.variant.operands):
            # A whole description names its case, whether or not the default space has it at these sizes.
            problem = Problem(m, n, k, *whole.variant.operands)
            engines = Engines(problem, device)
            case = whole if whole.engine or whole.options else engines.complete(whole)
            yield problem, {case: engines.misfit(case)}
            return
        a, b, c = self._operands
        # A float32 result says nothing of the inputs.
        telling = a or b or (c if c and c.dtype != "fp32" else None)
        usual = Operand(telling.dtype if telling else "fp16", "row")
        problem = Problem(m, n, k, *(each or usual for each in self._operands))
        yield problem, _default_space(problem, device, kinds)

    def _filtered(self, problem: Problem, verdicts: Verdicts) -> Catalogue:
        if self._whole is None:
            kept = [case for case in verdicts if not self._text or self._text in case.description]
        elif self._whole in verdicts:
            kept = [self._whole]
        else:
            # A bare tiling, which the device's further parameters follow.
            kept = [case for case in verdicts if case.description.startswith(f"{self._text}_")]
        pruned = Counter(reason for case in kept if (reason := verdicts[case]))
        return Catalogue(problem, tuple(case for case in kept if not verdicts[case]), len(verdicts), pruned)


def _default_space(problem: Problem, device: DeviceInfo, kinds: Iterable[str]) -> Verdicts:
    engines = Engines(problem, device)
    variants = [Variant(kind, problem.operands, padding) for kind in kinds for padding in KINDS[kind]]
    cases = (
        case for variant in variants for engine in engines.by_name.values() for case in engine.cases(variant)
    )
    return {case: engines.misfit(case) for case in dict.fromkeys(cases)}
