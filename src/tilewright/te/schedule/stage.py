"""A stage: one operation's loops, and the primitives that rearrange them.

A primitive checks only that its arguments make sense. Whether the whole schedule is sound is up to `build`.
"""

from dataclasses import dataclass, field
from typing import Any

from tilewright.core.errors import InputError, ScheduleError, UnsupportedError
from tilewright.ir import expr as ir
from tilewright.ir.stmt import BLOCKS, THREADS, VIRTUAL
from tilewright.te.schedule.relations import Fuse, Relation, Split
from tilewright.te.tensor.expr import IterVar, condition_of, index_of
from tilewright.te.tensor.operations import ComputeOp, Operation, Tensor
from tilewright.te.tensor.recurrence import ScanOp

_SCOPES = {name: name for name in ("", "global", "shared", "local", "thread")}
_SCOPES |= {"shared.dyn": "shared", "warp": "shared"}
_PRAGMAS = (
    "auto_unroll_max_step",
    "unroll_explicit",
    "partition",
    "in_place",
    "min_blocks",
    "cluster",
    "unroll",
    "vectorize",
)
_LACKING = ("tensorize", "env_threads", "transform_layout", "rolling_buffer", "opengl")


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> IterVar:
    """Names a dimension of a GPU's grid or block, for `Stage.bind`.

    Args:
        dom: The tag, if it is given alone. TVM's range is accepted here and ignored: the loops that are bound
            to the axis give its extent.
        tag: `blockIdx.x` or `threadIdx.x`, the same with `y` or `z`, or `vthread` for virtual threads.
        name: Accepted for TVM's programs, and ignored.

    Returns:
        The axis.

    Example:
        s[B].bind(inner, te.thread_axis("threadIdx.x"))
    """
    tag = dom if isinstance(dom, str) else tag
    tag = VIRTUAL if tag == "cthread" or str(tag).startswith(f"{VIRTUAL}.") else tag
    if tag not in (*BLOCKS, *THREADS, VIRTUAL):
        raise InputError(
            f"unknown thread axis {tag!r}; use one of {', '.join(BLOCKS + THREADS)} or {VIRTUAL}"
        )
    return IterVar(tag, "thread", thread_tag=tag)


def scope_name(scope: Any) -> str:
    if not isinstance(scope, str) or scope not in _SCOPES:
        raise UnsupportedError(
            f'the scope {scope!r} is not supported; use "global", "shared", "local" or "thread"'
        )
    return _SCOPES[scope]


@dataclass
class LoopAnnotations:
    """What has been asked of one loop."""

    kind: str = "serial"
    pragmas: dict[str, int] = field(default_factory=dict)
    prefetches: list[tuple[Tensor, ir.Expr, IterVar]] = field(default_factory=list)


class Stage:
    """The loops of one tensor in a schedule, as `s[tensor]` gives them. Its methods are the primitives.

    Example:
        outer, inner = s[B].split(B.op.axis[0], factor=8)
        s[B].parallel(outer)
        s[B].vectorize(inner)
    """

    def __init__(self, op: Operation) -> None:
        self.origin_op = op
        self.scope = ""
        self.inlined = False
        self.attachment: tuple[Stage, IterVar] | None = None
        self.predicate: ir.Expr | None = None
        self.doubled = False
        self.padding: dict[int, int] | None = None
        """If it is padded: for some dimensions, what a tile's extent is a multiple of."""
        self.counts: list[ir.Expr] = []
        """The factor or nparts of every split, even one made before `cache_write` or `rfactor`."""
        self.alignments: dict[int, tuple[int, int]] = {}
        self.leaves: list[IterVar] = []
        self._former: list[IterVar] = []
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Replaces the operation, and resets the loops to one plain loop for each axis."""
        self.op = op
        self.relations: list[Relation] = []
        self.annotations: dict[IterVar, LoopAnnotations] = {}
        self._former += self.leaves
        if isinstance(op, ComputeOp | ScanOp):
            self.leaves = op.axis + op.reduce_axis if isinstance(op, ComputeOp) else [op.scan_axis]

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """Its loops as they are now, the outermost first."""
        return list(self.leaves)

    def kind(self, axis: IterVar) -> str:
        return self.annotations[axis].kind if axis in self.annotations else "serial"

    def __repr__(self) -> str:
        return f"stage({self.name})"

    def __getattr__(self, name: str) -> Any:
        if name in _LACKING:
            raise UnsupportedError(f"the schedule primitive {name} is not supported by Tilewright")
        raise AttributeError(f"a stage has no attribute {name!r}")

    def position_of(self, axis: Any, verb: str) -> int:
        """A loop's depth in the nest. If the stage has no such loop, raises an error that says why."""
        for position, leaf in enumerate(self.leaves):
            if leaf is axis:
                return position
        is_replaced = any(axis is old for relation in self.relations for old in relation.ends[0])
        cause = "it has been split or fused" if is_replaced else f"it is not one of s[{self.name}].op's axes"
        if any(axis is old for old in self._former):
            cause = f"{cause} since cache_write or rfactor, which gave that work to a new stage"
        if isinstance(axis, list | tuple):
            cause = "it is a list, which needs a * before it"
        loops = ", ".join(leaf.name for leaf in self.leaves)
        remedy = f"its loops are now {loops}" if loops else "it has no loops"
        raise ScheduleError(
            f"cannot {verb} axis {getattr(axis, 'name', axis)} of {self.name}: {cause}; {remedy}"
        )

    def definition(self, verb: str) -> ComputeOp:
        if not isinstance(self.op, ComputeOp):
            kind = "a scan; schedule its init and update" if isinstance(self.op, ScanOp) else "an input"
            raise ScheduleError(f"cannot {verb} {self.name}: it is {kind}")
        return self.op

    def _count(self, value: Any, what: str, least: int = 1) -> int:
        number = ir.constant(index_of(value, what))
        if number is None or number < least:
            raise ScheduleError(f"{what} of {self.name} must be a number from {least} up, not {value}")
        return number

    def split(
        self, parent: IterVar, factor: Any = None, nparts: Any = None, disable_predication: bool = False
    ) -> tuple[IterVar, IterVar]:
        """Splits a loop, and returns (outer, inner): inner has `factor` iterations, or outer `nparts`.

        A split that does not divide the loop is guarded, whatever `disable_predication` says.
        """
        position = self.position_of(parent, "split")
        start = f"cannot split axis {parent.name} of {self.name}"
        if (factor is None) == (nparts is None):
            raise ScheduleError(f"{start}: give either factor or nparts")
        what, given = ("factor", factor) if nparts is None else ("nparts", nparts)
        count = index_of(given, what)
        if not count.fixed or (isinstance(count, ir.Const) and count.value < 1):
            raise ScheduleError(f"{start}: {what} must be 1 or more, and is {given}")
        if self.kind(parent) in (*BLOCKS, *THREADS, VIRTUAL):
            raise ScheduleError(f"{start}: it is bound to {self.kind(parent)}; split before you bind")
        outer, inner = (IterVar(f"{parent.name}.{part}", parent.role) for part in ("outer", "inner"))
        self.counts.append(count)
        self.relations.append(Split(parent, outer, inner, count, by_parts=nparts is not None))
        self.leaves[position : position + 1] = outer, inner
        if annotations := self.annotations.pop(parent, None):
            self.annotations[outer] = annotations
            if annotations.kind in ("unrolled", "vectorized"):
                self.annotations[inner] = LoopAnnotations(annotations.kind)
                annotations.kind = "serial" if annotations.kind == "vectorized" else annotations.kind
        return outer, inner

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Splits two loops by their factors, and returns (x_outer, y_outer, x_inner, y_inner), so nested."""
        self.position_of(y_parent, "tile")
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def fuse(self, *args: IterVar) -> IterVar:
        """Joins loops that are nested directly into one, and returns it."""
        self.definition("fuse axes of")
        positions = sorted(self.position_of(axis, "fuse") for axis in args)
        if len(args) == 1:
            return args[0]
        parts = tuple(self.leaves[position] for position in positions)
        start = f"cannot fuse axes {', '.join(axis.name for axis in args)} of {self.name}"
        first = positions[0] if positions else 0
        if positions != list(range(first, first + len(positions))):
            raise ScheduleError(f"{start}: they are not neighbours; reorder them first")
        if len({axis.role for axis in parts}) > 1:
            raise ScheduleError(f"{start}: only some of them are reductions; fuse each kind apart")
        if any(axis in self.annotations for axis in parts):
            raise ScheduleError(f"{start}: one is already bound or marked; fuse first")
        fused = IterVar(
            ".".join([*(axis.name for axis in parts), "fused"]), parts[0].role if parts else "spatial"
        )
        self.relations.append(Fuse(parts, fused))
        self.leaves[first : first + len(parts)] = [fused]
        return fused

    def reorder(self, *args: IterVar) -> None:
        """Puts these loops in this order, in the places that they hold among the others."""
        self.definition("reorder axes of")
        positions = sorted({self.position_of(axis, "reorder") for axis in args})
        if len(positions) < len(args):
            raise ScheduleError(f"cannot reorder the axes of {self.name}: one is given twice")
        for position, axis in zip(positions, args, strict=True):
            self.leaves[position] = axis

    def _annotations(self, axis: IterVar, verb: str) -> LoopAnnotations:
        self.position_of(axis, verb)
        return self.annotations.setdefault(axis, LoopAnnotations())

    def _mark(self, axis: IterVar, verb: str, kind: str) -> None:
        annotations = self._annotations(axis, verb)
        start = f"cannot {verb} axis {axis.name} of {self.name}"
        if axis.role == "scan":
            raise ScheduleError(
                f"{start}: its steps run one by one, as each needs the one before; "
                "schedule the update's axes instead"
            )
        if annotations.kind in (*BLOCKS, *THREADS, VIRTUAL) and annotations.kind != kind:
            raise ScheduleError(
                f"{start}: it is bound to {annotations.kind} already; split it to get another axis"
            )
        annotations.kind = kind

    def vectorize(self, var: IterVar) -> None:
        """Runs the iterations of a loop in the lanes of vector instructions."""
        self._mark(var, "vectorize", "vectorized")

    def unroll(self, var: IterVar) -> None:
        """Writes out a loop's body once for each iteration."""
        self._mark(var, "unroll", "unrolled")

    def parallel(self, var: IterVar) -> None:
        """Shares a loop's iterations among the CPU's threads."""
        self._mark(var, "parallelize", "parallel")

    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Gives each iteration of a loop to a GPU's block or thread, as named by a `thread_axis`."""
        if not isinstance(thread_ivar, IterVar) or not thread_ivar.thread_tag:
            raise ScheduleError(
                f"bind takes an axis of {self.name} and a te.thread_axis, not {thread_ivar!r}"
            )
        self._mark(ivar, "bind", thread_ivar.thread_tag)

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        """Sets an option on a loop, such as `auto_unroll_max_step`. The value is 1 by default."""
        if pragma_type not in _PRAGMAS:
            raise UnsupportedError(
                f"the pragma {pragma_type!r} is not supported; there are {', '.join(_PRAGMAS)}"
            )
        if pragma_type in ("unroll", "vectorize"):
            getattr(self, pragma_type)(var)
            return
        value = 1 if pragma_value is None else pragma_value
        value = int(value) if isinstance(value, bool) else value
        self._annotations(var, "put a pragma on").pragmas[pragma_type] = self._count(value, pragma_type, 0)

    def prefetch(self, tensor: Tensor, var: IterVar, offset: Any, *, along: IterVar | None = None) -> None:
        """Each iteration of `var` asks the cache for what the one `offset` later reads of `tensor`.

        With `along`, a loop around `var`, it asks for what it will itself read `offset` iterations of that
        loop later. That spreads the requests for the next row over the work on this one.
        """
        if not isinstance(tensor, Tensor) or not isinstance(along, IterVar | None):
            raise ScheduleError(f"prefetch takes a tensor, an axis of {self.name} and an offset")
        distance = ir.const(self._count(offset, "the prefetch offset", 0))
        request = tensor, distance, var if along is None else along
        self._annotations(var, "prefetch along").prefetches.append(request)

    def compute_at(self, parent: "Stage", scope: IterVar) -> None:
        """Computes, in each iteration of the parent's loop, the part that is read there."""
        self.definition("move")
        if not isinstance(parent, Stage) or parent is self:
            raise ScheduleError(
                f"compute_at takes the stage of a tensor that reads {self.name}, such as s[C]"
            )
        parent.position_of(scope, f"compute {self.name} at")
        self.inlined, self.attachment = False, (parent, scope)

    def compute_inline(self) -> None:
        """Puts its expression into the stages that read it, so that it needs no loops and no memory."""
        if self.definition("inline").fold:
            raise ScheduleError(f"cannot inline {self.name}: it is a reduction; use compute_at")
        self.inlined, self.attachment = True, None

    def compute_root(self) -> None:
        """Computes the whole tensor before its readers, which undoes `compute_at` or `compute_inline`."""
        self.inlined, self.attachment = False, None

    def set_scope(self, scope: str) -> None:
        """Chooses the memory that holds it: `global`, `shared`, `local` or `thread`."""
        self.definition("set the scope of")
        self.scope = scope_name(scope)

    def set_store_predicate(self, predicate: Any) -> None:
        """Chooses which thread stores the result of a reduction across threads."""
        self.definition("set a store predicate on")
        self.predicate = condition_of(predicate, "a store predicate")

    def double_buffer(self) -> None:
        """Fetches the next tile of a shared stage while the present one is in use."""
        self.definition("double-buffer")
        self.doubled = True

    def pad(self, axis: IterVar | None = None, multiple: int = 1) -> None:
        """Computes whole tiles even past the tensor's ends, so that its loops need no guards there.

        With an `axis`, a tile's extent along it is rounded up to a `multiple`.
        """
        self.definition("pad")
        rule = {} if axis is None else {self._dimension(axis, "pad"): self._count(multiple, "the multiple")}
        self.padding = (self.padding or {}) | rule

    def _dimension(self, axis: IterVar, primitive: str) -> int:
        for dimension, each in enumerate(self.definition(primitive).axis):
            if each is axis:
                return dimension
        raise ScheduleError(f"{primitive} takes one of s[{self.name}].op.axis, not {axis!r}")

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pads memory so that the stride of `axis` is `offset` more than a multiple of `factor`."""
        from_end = len(self.definition("align").axis) - 1 - self._dimension(axis, "storage_align")
        rule = self._count(factor, "the alignment factor"), self._count(offset, "the alignment offset", 0)
        self.alignments[from_end] = rule
