"""`tilewright.lower`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilewright.core.errors import InputError, UnsupportedError
from tilewright.ir import expr as ir
from tilewright.ir.function import Function, Size, simplifier_for
from tilewright.ir.passes.double_buffer import double_buffer
from tilewright.ir.passes.hoist import hoist_guards
from tilewright.ir.passes.in_place import compute_in_place
from tilewright.ir.passes.interleave import interleave_virtual_threads
from tilewright.ir.passes.partition import partition_loops
from tilewright.ir.passes.tidy import tidy
from tilewright.ir.passes.unroll import mark_small_loops
from tilewright.ir.passes.vectorize import vectorize
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text, function_text
from tilewright.te.lowering.graph import Graph, graph_of
from tilewright.te.lowering.magnitudes import overflow_limits
from tilewright.te.lowering.placing import Placer
from tilewright.te.lowering.prefetch import add_prefetches
from tilewright.te.lowering.validation import build_errors
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.tensor.expr import Var
from tilewright.te.tensor.operations import ComputeOp, PlaceholderOp, Storage, Tensor
from tilewright.te.tensor.recurrence import ScanOp


class Lowered(str):
    """A schedule's loops as text. `build` accepts it instead of a schedule and its arguments."""

    function: Function
    build_errors: tuple[str, ...]

    def __repr__(self) -> str:
        return str(self)


def lower(
    inp: Schedule, args: Any = None, name: str = "main", binds: Any = None, simple_mode: bool = False
) -> Lowered:
    """Shows the loops that a schedule stands for, without compiling them.

    Args:
        inp: The schedule.
        args: The function's arguments: its input and output tensors, and any scalar vars.
        name: The function's name.
        binds: TVM's own buffers, which are not supported.
        simple_mode: Accepted for TVM's programs. The loops are always simplified.

    Returns:
        The loops as text that reads like Python. `build` takes it in place of the schedule and `args`.

    Example:
        print(tw.lower(te.create_schedule(B.op), [A, B]))
    """
    function, errors = loops_of(inp, args, name, binds)
    lowered = Lowered(function_text(function))
    lowered.function, lowered.build_errors = function, errors
    return lowered


def loops_of(inp: Schedule, args: Any, name: str, binds: Any) -> tuple[Function, tuple[str, ...]]:
    """The function, and the reasons why it must not be built."""
    if not isinstance(inp, Schedule):
        raise InputError(f"expected a schedule from te.create_schedule, not {type(inp).__name__}")
    if binds:
        raise UnsupportedError("binds and decl_buffer are not supported: arguments are contiguous arrays")
    parameters = parameters_of(args)
    arguments = [each for each in parameters if isinstance(each, Storage)]
    graph = graph_of(inp)
    sizes = tuple({size.value: size for size in _sizes(inp, arguments)}.values())
    simplify = simplifier_for(sizes)
    placer = Placer(graph, set(arguments), simplify)

    body = placer.program()
    body = add_prefetches(body, list(graph.ops), placer.homes, simplify)
    body = compute_in_place(double_buffer(body))
    body = partition_loops(tidy(interleave_virtual_threads(body), simplify), simplify)
    body = tidy(vectorize(body, simplify), simplify)
    body = mark_small_loops(hoist_guards(body))

    function = Function(str(name), parameters, body, sizes, tuple(inp.reads.at_call))
    errors = [*build_errors(inp, graph, arguments), *placer.build_errors, *_missing(inp, graph, arguments)]
    return function, (*errors, *inp.reads.build_errors)


def parameters_of(args: Any) -> tuple[ir.Buffer | ir.Var, ...]:
    if not isinstance(args, list | tuple):
        raise InputError(
            f"args must be the list of the function's tensors and vars, not {type(args).__name__}"
        )
    found: dict[ir.Buffer | ir.Var, None] = {}
    for arg in args:
        if not (isinstance(arg, Tensor) or (isinstance(arg, Var) and not arg.node.loop)):
            raise InputError(f"each of args must be a tensor or a te.var, not {arg!r}")
        if (parameter := arg.buffer if isinstance(arg, Tensor) else arg.node) in found:
            raise InputError(f"{arg.name} is in args twice")
        found[parameter] = None
    return tuple(found)


def _sizes(schedule: Schedule, arguments: list[Storage]) -> Iterator[Size]:
    simplify = Simplifier()
    needs = [(e, 0, f"an extent of {b.name}") for op in schedule.written for b in op.buffers for e in b.shape]
    needs += [(extent, 0, f"an extent of {buffer.name}") for buffer in arguments for extent in buffer.shape]
    for stage in schedule.stages:
        needs += [(count, 1, f"a split of {stage.name}") for count in stage.counts]
        if isinstance(stage.op, ScanOp):
            needs.append((stage.op.steps, 0, f"the number of steps of {stage.name}"))
    sizes = [
        Size(ir.binary("-", value, least), f"{expr_text(value)}, {what}, must be at least {least}")
        for value, least, what in needs
    ]
    sizes += [size for op in schedule.written if isinstance(op, ComputeOp) for size in overflow_limits(op)]
    for size in sizes:
        if not isinstance(slack := simplify(size.value), ir.Const):
            yield replace(size, value=slack)
        elif slack.value < 0:
            raise InputError(size.message)


def _missing(schedule: Schedule, graph: Graph, arguments: list[Storage]) -> Iterator[str]:
    provided = {*arguments, *graph.aliases}
    for op in schedule.written:
        if isinstance(op, PlaceholderOp) and op.buffers[0] not in provided:
            yield f"the placeholder {op.name} is read, and is not among the arguments; add it to them"
