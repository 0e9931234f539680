"""The back end for the CPU: its passes, and parallel loops as functions that a team of threads shares."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from tilewright.codegen.dialects import C
from tilewright.codegen.plan import (
    GeneratedCode,
    Step,
    fault_messages,
    size_variables,
    trailing,
    written_buffers,
    written_parameters,
)
from tilewright.codegen.printer import APART, PARTIAL_UNROLL, Printer, entry_name, indented
from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import ONE, STATUS, Binary, Buffer, Fault, Load, Var, nodes
from tilewright.ir.function import Function, simplifier_for
from tilewright.ir.passes.accumulators import block_accumulators
from tilewright.ir.passes.cpu_vectors import cpu_vectors
from tilewright.ir.passes.divisions import hoist_divisions
from tilewright.ir.passes.flatten import flatten
from tilewright.ir.passes.hoist import hoist_guards
from tilewright.ir.passes.hoist_checks import hoist_checks
from tilewright.ir.passes.tidy import tidy
from tilewright.ir.passes.transposes import transpose_in_registers
from tilewright.ir.passes.unroll import MAX_WRITTEN, write_out, write_out_where_asked
from tilewright.ir.passes.vectorize import branch_on_selects
from tilewright.ir.passes.workspace import MEMBER, TEAM, move_to_workspace, nbytes
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    Allocate,
    For,
    Let,
    Produce,
    Stmt,
    expressions,
    find,
    items_of,
    seq,
    with_parts,
)
from tilewright.runtime.sources import PRELUDES, read_source

_LARGEST_ON_STACK = 64 << 10
MAX_STAGES_TOGETHER = 16
_STACK_BYTES = 256 << 10
# Each thread takes its work in about this many chunks, so that one that is delayed takes fewer.
_CHUNKS_PER_THREAD = 8

_WORKER = """\
struct {task}_context {{
{fields}
    long long count, chunk, next;
}};

static void {task}_worker(void *pointer, int member) {{
    struct {task}_context *c = pointer;
    for (long long first; (first = __atomic_fetch_add(&c->next, c->chunk, __ATOMIC_RELAXED)) < c->count;)
        {task}({arguments}member, first, first + c->chunk < c->count ? first + c->chunk : c->count);
}}"""
_CALL = """\
{{
    const long long count = {extent};
    struct {task}_context context = {{{values}count, count / ({team} * {claims}) + 1, 0}};
    run_team(count < {team} ? count : {team}, {task}_worker, &context);
}}"""


def cpu_plan(function: Function, vector_bytes: int) -> GeneratedCode:
    _refuse_threads(function.body)
    simplify = simplifier_for(function.sizes)
    body = _one_level_of_parallel(function.body)
    body = hoist_guards(tidy(branch_on_selects(body), simplify))
    body = flatten(body, simplify)
    body, temporaries = move_to_workspace(body, _too_large_for_stack(body), simplify)
    body = block_accumulators(transpose_in_registers(tidy(body, simplify), vector_bytes), vector_bytes)
    body = cpu_vectors(hoist_checks(tidy(body, simplify)), vector_bytes)
    body = tidy(write_out(write_out_where_asked(body)), simplify)

    variables = (*size_variables(function), TEAM)
    written = written_buffers(body)
    faults = fault_messages(function.body)
    printer = _CpuPrinter(simplify, written, faults)
    entry = entry_name(function.name, 0)
    last = trailing(function.parameters, variables, faults)
    parameters = [printer.parameter(each, written) for each in (*temporaries, *last)]
    printer.function(f"void {entry}", parameters, [], hoist_divisions(_in_pieces(body)))
    return GeneratedCode(
        name=function.name,
        kind="cpu",
        source=printer.source(read_source(PRELUDES / "team.h").strip() if printer.parallel else ""),
        parameters=function.parameters,
        written=written_parameters(function),
        variables=variables,
        sizes=function.sizes,
        reads=function.reads,
        steps=(Step(entry, function.name, tuple(temporaries)),),
        team=TEAM,
        options=_options(body),
        faults=faults,
    )


def _in_pieces(body: Stmt) -> Stmt:
    """Gives each of many stages a function, since a compiler's time grows faster than a function's length."""
    if len(items := items_of(body)) <= MAX_STAGES_TOGETHER:
        return body
    return seq(
        *[item if isinstance(item, Allocate) else For(Var("once"), ONE, APART, item) for item in items]
    )


def _options(body: Stmt) -> tuple[str, ...]:
    # Without this GCC does not vectorize a plain loop of unknown length.
    options: tuple[str, ...] = ("-ftree-vectorize",)
    if any(isinstance(n, Binary) and (n.op, n.dtype) == ("*", "float16") for n in nodes(expressions(body))):
        # Where the CPU has float16 arithmetic, GCC would fuse a product into a sum, and skip a rounding.
        options += ("-ffp-contract=off",)
    return options


def _refuse_threads(body: Stmt) -> None:
    for stage in reversed(list(find(body, Produce))):
        for loop in find(stage, For):
            if loop.kind in BLOCKS + THREADS:
                raise ScheduleError(
                    f"cannot run axis {loop.var.name} of {stage.name} on the CPU: it is bound to "
                    f'{loop.kind}; build for "cuda" or "opencl", or use parallel in the place of bind'
                )


def _one_level_of_parallel(stmt: Stmt, inside: bool = False) -> Stmt:
    parallel = isinstance(stmt, For) and stmt.kind == "parallel"
    if isinstance(stmt, For) and parallel and inside:
        stmt = replace(stmt, kind="serial")
    return with_parts(stmt, lambda part: _one_level_of_parallel(part, inside or parallel))


def _too_large_for_stack(body: Stmt) -> list[Buffer]:
    free_bytes, chosen = _STACK_BYTES, []
    for buffer in dict.fromkeys(node.buffer for node in find(body, Allocate)):
        if (size := nbytes(buffer)) is None or size > min(free_bytes, _LARGEST_ON_STACK):
            chosen.append(buffer)
        else:
            free_bytes -= size
    return chosen


class _CpuPrinter(Printer):
    def __init__(self, simplify: Simplifier, written: set[Buffer], faults: tuple[str, ...]) -> None:
        super().__init__(C, simplify, faults)
        self.written = written
        self.parallel = False
        self.names.fix(MEMBER, "member")

    def unroll_count(self, loop: For) -> int:
        """What was not written out is too long for that, and in full would take the compiler minutes."""
        return max(min(MAX_WRITTEN // len(list(find(loop, Stmt))), PARTIAL_UNROLL), 1)

    def loop(self, loop: For, first: str = "0", last: str | None = None) -> list[str]:
        if loop.kind == APART:
            function, names, _ = self._outlined(
                loop, "__attribute__((noinline)) ", [], lambda: self.lines(loop.body)
            )
            return [f"{function}({', '.join(names)});"]
        if loop.kind != "parallel":
            return super().loop(loop, first, last)
        self.parallel = True
        share = partial(super().loop, loop, "first", "last")
        task, names, fields = self._outlined(loop, "", ["member", "first", "last"], share)
        arguments = "".join(f"c->{name}, " for name in names)
        self.functions.append(
            _WORKER.format(task=task, fields="\n".join(indented(fields)), arguments=arguments)
        )
        values = "".join(f"{name}, " for name in names)
        call = _CALL.format(
            task=task,
            extent=self.value(loop.extent),
            values=values,
            team=self.names[TEAM],
            claims=_CHUNKS_PER_THREAD,
        )
        return call.splitlines()

    def _outlined(
        self, loop: For, attribute: str, counters: list[str], body: Callable[[], Iterable[str]]
    ) -> tuple[str, list[str], list[str]]:
        """Adds a function. Returns its name, the variables that it takes, and those as a struct's fields."""
        bound = [*(each.var for each in find(loop, For)), *(each.var for each in find(loop, Let))]
        own = {MEMBER, *bound, *(a.buffer for a in find(loop, Allocate))}
        used = [
            n if isinstance(n, Var) else n.buffer if isinstance(n, Load) else STATUS
            for n in nodes(expressions(loop.body))
            if isinstance(n, Load | Var | Fault)
        ]
        if loop.kind == APART:
            used.append(TEAM)
        captured = [thing for thing in dict.fromkeys(used) if thing not in own]
        with self.names.block():
            parameters = [self.parameter(thing, self.written) for thing in captured]
            arrays = [self.array(buffer) for buffer in dict.fromkeys(self.allocations(loop.body))]
            lines = indented([*arrays, *body()])
        parameters += [f"long long {name}" for name in counters]
        name = f"tw_loop{len(self.functions)}"
        self.functions.append(
            "\n".join([f"static {attribute}void {name}({', '.join(parameters)}) {{", *lines, "}"])
        )
        fields = [f"{self.parameter(thing, self.written, restrict=False)};" for thing in captured]
        return name, [self.names[thing] for thing in captured], fields
