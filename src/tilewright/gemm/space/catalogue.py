"""The cases of a run: generated, filtered and pruned."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core.errors import InputError
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Case, Kind, Variant
from tilewright.gemm.epilogues.epilogue import Epilogue
from tilewright.gemm.operand import BYTES, FLOATS, Operand, Operands, default_dtypes, whole_number
from tilewright.gemm.problem import DEFAULT_GROUPS, MAX_GROUPS, Problem, Scheduler, Sizes
from tilewright.gemm.space.remembering import PruneReasons, remembered_for, remembered_space
from tilewright.gemm.space.user import UserSpace
from tilewright.gemm.spelling import (
    KIND_NAMES,
    description_of,
    kind_named,
    paddings,
    parse_description,
    parse_operands,
)
from tilewright.runtime.device import DeviceInfo

# No description of a plain product has one of these, though it may have `groups2` or `slices4`.
_KIND_WORDS = "grouped|slice_m|quant|gelu|batched"


@dataclass(frozen=True)
class Catalogue:
    problem: Problem
    cases: tuple[Case, ...]
    """The cases that can run."""
    generated: int
    """How many the spaces hold, before the `kernels` filter."""
    pruned: Mapping[str, int]
    """For each reason, how many of the cases that passed the filter were pruned."""

    @classmethod
    def default(cls, problem: Problem, device: DeviceInfo) -> "Catalogue":
        prune_reasons = _default_space(problem, device, Kind)
        runnable = tuple(case for case, reason in prune_reasons.items() if not reason)
        return cls(problem, runnable, len(prune_reasons), {})

    @property
    def distinct(self) -> Sequence[Case]:
        """The cases, without those optimized ones that repack nothing and equal a basic one."""
        basic = Variant(Kind.BASIC, self.problem.given)
        unpadded, known = Variant(Kind.OPTIMIZED, basic.operands), set(self.cases)
        return [
            case
            for case in self.cases
            if case.variant != unpadded or replace(case, variant=basic) not in known
        ]


class Selection:
    """What the user asked for, whatever the sizes. Each of `operands` is `dtype:layout` or None."""

    def __init__(
        self,
        kind: str | None = None,
        operands: Sequence[str | None] = (None, None, None),
        spaces: Sequence[UserSpace] = (),
        kernels: str | None = None,
        group_count: int | None = None,
        block: object = None,
        listed: tuple[Sizes, ...] = (),
        epilogue: Epilogue | None = None,
    ) -> None:
        self._epilogue = epilogue
        if not isinstance(kernels, str | None):
            raise InputError(f"kernels must be a part of a description, not {kernels!r}")
        self._kind = None if kind is None else kind_named(kind)
        self._operands = parse_operands(operands, block)
        self._spaces, self._text = spaces, (kernels or "").strip()
        for each, name in KIND_NAMES.items():
            # Take "12" as a kind's number, and not as two digits of a tile's size.
            if each.base is not Kind.BASIC and self._text == name[:2]:
                self._text = name
        self._whole, self._listed = parse_description(self._text), listed
        count = len(listed) or DEFAULT_GROUPS if group_count is None else group_count
        self._groups = whole_number(count, "group_count", most=MAX_GROUPS)
        if listed and self._groups != len(listed):
            raise InputError(f"group_count is {self._groups}, and there are sizes for {len(listed)} products")

    @property
    def kinds(self) -> set[Kind]:
        """The base kinds that its problems are likely to have."""
        kinds = [self._kind] if self._kind else self._default_kinds() or [each.kind for each in self._spaces]
        return {kind.base for kind in kinds}

    def catalogues(self, m: int, n: int, k: int, device: DeviceInfo) -> list[Catalogue]:
        """One for each combination of operands that has a case to run. There is at least one."""
        found = self._user_catalogues((m, n, k), device)
        if not any(each.cases or each.pruned for each in found):
            found += self._default_catalogues((m, n, k), device, self._default_kinds())
        if self._text and not self._kind and not any(each.cases or each.pruned for each in found):
            # A part of a kind's name that a plain description could have held too.
            kinds = [
                kind
                for kind in Kind
                if self._text in f"gemm_{KIND_NAMES[kind]}" and kind.base is not Kind.BASIC
            ]
            found += self._default_catalogues((m, n, k), device, self._undefined(kinds))
        if runnable := [each for each in found if each.cases]:
            return runnable
        if pruned := sum((Counter(each.pruned) for each in found), Counter[str]()):
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in pruned.most_common())
            raise InputError(f"no case can run at {m} x {n} x {k} on {device.name}: {reasons}")
        if self._text and (searched := [each.problem for each in found if each.generated]):
            operands = " or ".join(dict.fromkeys(", ".join(map(str, each.given)) for each in searched))
            raise InputError(
                f"no case's description contains {self._text!r} where A, B and C are {operands}; "
                "--list prints them, and --A, --B and --C choose others"
            )
        raise InputError(
            f"the space has no case of the kind, dtypes and layouts asked for, at {m} x {n} x {k}"
        )

    def catalogue(self, m: int, n: int, k: int, device: DeviceInfo) -> Catalogue:
        """For a selection that must leave only one."""
        catalogue, *others = self.catalogues(m, n, k, device)
        if others:
            raise InputError(
                f"the space has {1 + len(others)} combinations of kind and operands; "
                "choose one with kind, a, b and c"
            )
        return catalogue

    def heuristic(self, m: int, n: int, k: int, device: DeviceInfo) -> Catalogue:
        """`catalogue` cut down to the case with the lowest estimate. A default space's is remembered."""

        def choose() -> str:
            catalogue = self.catalogue(m, n, k, device)
            engines = Engines(catalogue.problem, device)
            return description_of(min(catalogue.distinct, key=lambda case: engines.of(case).estimate(case)))

        question = [
            "heuristic",
            m,
            n,
            k,
            self._kind,
            self._operands,
            self._text,
            self._groups,
            self._listed,
            self._epilogue,
        ]
        case = parse_description(choose() if self._spaces else remembered_for(device, question, choose))
        assert case is not None
        return Catalogue(self._problem((m, n, k), case.variant.kind, case.variant.operands), (case,), 1, {})

    def _default_kinds(self) -> list[Kind]:
        """A kind that a space file leaves alone keeps its default, for those who ask for it by name."""
        text, (a, b, c) = self._text, self._operands
        if self._kind:
            kinds = [self._kind]
        elif words := re.findall(_KIND_WORDS, text):
            named = {kind: name for kind, name in KIND_NAMES.items() if all(word in name for word in words)}
            exact = [
                kind for kind, name in named.items() if name in text or text in f"tilewright_gemm_{name}"
            ]
            kinds = exact or list(named)
        else:
            types = {each.dtype for each in (a, b, c) if each and not each.group}
            scaled = not self._epilogue and ("fp8" in types or (types & {*BYTES} and types & {*FLOATS}))
            kinds = [
                kind
                for kind in Kind
                if kind.base is (Kind.SCALED if scaled else Kind.BASIC)
                and (not self._spaces or (text and _names(text, kind)))
            ]
        return self._undefined(kinds)

    def _undefined(self, kinds: list[Kind]) -> list[Kind]:
        return [kind for kind in kinds if all(space.kind != kind for space in self._spaces)]

    def _allows(self, kind: Kind, operands: Operands) -> bool:
        return self._kind in (None, kind) and all(
            asked in (None, own) for asked, own in zip(self._operands, operands, strict=True)
        )

    def _problem(self, sizes: Sizes, kind: Kind, operands: Operands) -> Problem:
        if self._listed and kind is not Kind.LISTED:
            raise InputError("only grouped_matmul takes sizes for each product")
        groups = 1 if kind.scheduler == Scheduler.SINGLE else self._groups
        return kind.problem(sizes, operands, groups, self._listed, self._epilogue)

    def _usual_operands(self, kind: Kind) -> Operands:
        """Those asked for, and the others by rows in the types that go with them."""
        a, b, c = (each.dtype if each and not each.group else None for each in self._operands)
        scaled = kind is Kind.SCALED or bool(self._epilogue and (a or b) in BYTES)
        usual = zip(self._operands, default_dtypes(a, b, c, scaled), strict=True)
        left, right, result = (asked or Operand(dtype, "row") for asked, dtype in usual)
        return left, right, result

    def _user_catalogues(self, sizes: Sizes, device: DeviceInfo) -> list[Catalogue]:
        found: dict[Problem, PruneReasons] = {}
        for space in self._spaces:
            for operands in space.operands:
                if self._allows(space.kind, operands):
                    problem = self._problem(sizes, space.kind, operands)
                    engines, prune_reasons = Engines(problem, device), found.setdefault(problem, {})
                    for bare, reason in space.cases(problem, device.name):
                        case = engines.complete(bare)
                        # A case that two functions give runs if either keeps it.
                        if case not in prune_reasons or prune_reasons[case]:
                            prune_reasons[case] = reason or engines.prune_reason(case)
        return [self._filtered(problem, prune_reasons) for problem, prune_reasons in found.items()]

    def _default_catalogues(self, sizes: Sizes, device: DeviceInfo, kinds: list[Kind]) -> Iterator[Catalogue]:
        whole = self._whole
        if whole and whole.variant.kind in kinds and self._allows(whole.variant.kind, whole.variant.operands):
            # A whole description names its case, whether or not the default space has it at these sizes.
            problem = self._problem(sizes, whole.variant.kind, whole.variant.operands)
            engines = Engines(problem, device)
            case = whole if whole.engine or whole.options else engines.complete(whole)
            yield self._filtered(problem, {case: engines.prune_reason(case)})
            return
        for kind in dict.fromkeys(kind.base for kind in kinds):
            problem = self._problem(sizes, kind, self._usual_operands(kind))
            yield self._filtered(problem, _default_space(problem, device, kinds))

    def _filtered(self, problem: Problem, prune_reasons: PruneReasons) -> Catalogue:
        if self._whole is None:
            kept = [case for case in prune_reasons if not self._text or self._text in description_of(case)]
        elif self._whole in prune_reasons:
            kept = [self._whole]
        else:
            # A bare tiling, which the device's further parameters follow.
            kept = [case for case in prune_reasons if description_of(case).startswith(f"{self._text}_")]
        pruned = Counter(reason for case in kept if (reason := prune_reasons[case]))
        runnable = tuple(case for case in kept if not prune_reasons[case])
        return Catalogue(problem, runnable, len(prune_reasons), pruned)


def _names(text: str, kind: Kind) -> bool:
    """Whether the text is part of the kind's name or of one of its paddings, or contains one."""
    names = filter(None, (KIND_NAMES[kind][3:], *paddings(kind)))
    return text in KIND_NAMES[kind] or any(text in name or name in text for name in names)


def _default_space(problem: Problem, device: DeviceInfo, kinds: Iterable[Kind]) -> PruneReasons:
    blocked = problem.a.blocked, problem.b.blocked
    variants = [
        Variant(kind, problem.given, repacks)
        for kind in kinds
        if kind.base is Kind.of(problem)
        for repacks in kind.repack_choices
        # A user who has packed a matrix in blocks has done so to spare each call the repacking.
        if not any(map(operator.and_, repacks, blocked)) and problem.may_repack(*repacks)
    ]

    def generate() -> PruneReasons:
        engines = Engines(problem, device)
        cases = (
            case for each in variants for engine in engines.by_name.values() for case in engine.cases(each)
        )
        return {case: engines.prune_reason(case) for case in dict.fromkeys(cases)}

    return remembered_space(device, problem, variants, generate)
