"""The back end for CUDA and OpenCL: its passes, and a kernel for each root stage."""

import math
from collections.abc import Iterator

from tilewright.codegen.dialects import CUDA, OPENCL
from tilewright.codegen.limits import (
    Limits,
    check_barriers,
    check_cluster,
    check_host_step,
    check_launch,
    check_loops,
    check_memory,
)
from tilewright.codegen.plan import (
    GeneratedCode,
    Repeat,
    Step,
    fault_messages,
    size_variables,
    trailing,
    written_buffers,
    written_parameters,
)
from tilewright.codegen.printer import Printer, entry_name
from tilewright.ir.dtypes import INDEX, LIMITS
from tilewright.ir.expr import ONE, ZERO, Select, Var, binary, constant, loads, negation, nodes
from tilewright.ir.function import Function, simplifier_for
from tilewright.ir.passes.all_reduce import expand_all_reduce, reduce_across_cluster
from tilewright.ir.passes.barriers import insert_barriers
from tilewright.ir.passes.divisions import hoist_divisions
from tilewright.ir.passes.flatten import flatten
from tilewright.ir.passes.hoist import hoist_guards
from tilewright.ir.passes.kernels import KERNEL, mark_kernels
from tilewright.ir.passes.local_loops import unroll_over_locals
from tilewright.ir.passes.own_elements import keep_own_elements
from tilewright.ir.passes.registers import fetch_through_registers
from tilewright.ir.passes.simt_vectors import WIDEST_BYTES, simt_vectors
from tilewright.ir.passes.threads import Axes, bind_threads, extent_of, launch_axes
from tilewright.ir.passes.tidy import tidy
from tilewright.ir.passes.unroll import write_out_where_asked
from tilewright.ir.passes.vectorize import branch_on_selects
from tilewright.ir.passes.workspace import move_to_workspace
from tilewright.ir.stmt import (
    BLOCKS,
    NOTHING,
    THREADS,
    Allocate,
    Barrier,
    For,
    If,
    Pragma,
    Produce,
    Stmt,
    Store,
    expressions,
    find,
    parts,
    transform,
)

# With barriers in deeper loops, PoCL 3.1's optimizer can make a kernel that gives wrong results.
MAX_POCL_BARRIER_DEPTH = 2


def simt_plan(function: Function, limits: Limits) -> GeneratedCode:
    generator = _Generator(function, limits)
    steps = tuple(generator.steps(generator.host, ()))
    return GeneratedCode(
        name=function.name,
        kind=limits.kind,
        source=generator.printer.source(generator.printer.dialect.prelude),
        parameters=function.parameters,
        written=written_parameters(function),
        variables=generator.variables,
        sizes=function.sizes,
        reads=function.reads,
        steps=steps,
        options=generator.options,
        alignment=generator.alignment,
        faults=generator.faults,
    )


def _chooses_own_element(kernel: Stmt) -> bool:
    """Whether it has the likes of `B[i] = c ? B[i] : A[k]`, as argmax does.

    Given `restrict`, NVIDIA's compilers (CUDA 13.0) select between the two addresses, and then load through
    the read-only cache, which does not see the kernel's own stores.
    """
    return any(
        target in loads(node.children[1:])
        for store in find(kernel, Store)
        for target in store.targets
        if target.buffer.scope == "global"
        for node in nodes(store.values)
        if isinstance(node, Select) and target.buffer in node.buffers
    )


def _barrier_depth(stmt: Stmt, depth: int = 0) -> int:
    """The most loops that are around any barrier."""
    if isinstance(stmt, Barrier):
        return depth
    inner = depth + 1 if isinstance(stmt, For) else depth
    return max((_barrier_depth(part, inner) for part in parts(stmt)), default=0)


class _Generator:
    def __init__(self, function: Function, limits: Limits) -> None:
        self.function, self.limits = function, limits
        self.simplify = simplify = simplifier_for(function.sizes)
        self.alignment = 1
        self.options: tuple[str, ...] = ()
        self.variables = size_variables(function)
        self.faults = fault_messages(function.body)
        self.printer = Printer(CUDA if limits.kind == "cuda" else OPENCL, simplify, self.faults)
        host = mark_kernels(flatten(function.body, simplify))
        chosen = [node.buffer for node in find(host, Allocate) if node.buffer.scope == "global"]
        self.host, self.temporaries = move_to_workspace(host, chosen, simplify)

    def steps(self, stmt: Stmt, counters: tuple[Var, ...]) -> Iterator[Step | Repeat]:
        check_host_step(stmt)
        match stmt:
            case Pragma(key, _, Produce() as kernel) if key == KERNEL:
                yield self._kernel(kernel, counters)
            case For(var, extent, _, body):
                yield Repeat(var, extent, tuple(self.steps(body, (*counters, var))))
            case If(condition, body, otherwise):
                for test, branch in (condition, body), (negation(condition), otherwise):
                    yield Repeat(
                        Var("once", loop=True), Select(test, ONE, ZERO), tuple(self.steps(branch, counters))
                    )
            case _:
                for part in parts(stmt):
                    yield from self.steps(part, counters)

    def _one_thread(self, kernel: Produce, axes: Axes, is_clustered: bool) -> Stmt:
        simplify, limits = self.simplify, self.limits
        body = tidy(bind_threads(kernel, axes, kernel.name), simplify)
        body = fetch_through_registers(keep_own_elements(body, axes, simplify))
        body = insert_barriers(body, close_loops=limits.kind == "opencl")
        check_barriers(kernel.name, body, {axes[name] for name in THREADS if name in axes})
        if is_clustered:
            body = reduce_across_cluster(body, axes, simplify)
            axes = {name: axis for name, axis in axes.items() if name != THREADS[2]}
        body = expand_all_reduce(body, axes, limits.block_threads, limits.kind == "cuda", simplify)
        if not is_clustered and all(extent_of(axes[name]) is ONE for name in THREADS if name in axes):
            # A single thread needs no barriers, and PoCL 3 aborts on them in nested loops.
            body = transform(body, lambda node: NOTHING if isinstance(node, Barrier) else node)
        body = hoist_guards(tidy(branch_on_selects(hoist_guards(body)), simplify))
        body = simt_vectors(flatten(body, simplify), simplify)
        body = tidy(write_out_where_asked(body), simplify)
        return unroll_over_locals(body) if limits.kind == "cuda" else body

    def _kernel(self, kernel: Produce, counters: tuple[Var, ...]) -> Step:
        check_loops(kernel)
        axes = launch_axes(kernel, self.simplify)
        grid, block = (
            tuple(extent_of(axes[n]) if n in axes else ONE for n in names) for names in (BLOCKS, THREADS)
        )
        pragmas, blocks = {each.key: each.value for each in find(kernel, Pragma)}, constant(block[2])
        if is_clustered := bool(pragmas.get("cluster")) and blocks != 1:
            check_cluster(kernel, blocks if all(map(constant, block)) else None, self.limits)
            grid, block = (self.simplify(binary("*", grid[0], block[2])), *grid[1:]), (*block[:2], ONE)
        known = [[constant(extent) or 1 for extent in extents] for extents in (grid, block)]
        check_launch(kernel.name, known[0], known[1], self.limits)
        threads = math.prod(known[1]) if all(map(constant, block)) else self.limits.block_threads
        body = self._one_thread(kernel, axes, is_clustered)
        check_memory(kernel.name, body, threads, self.limits)

        if self.limits.kind == "cuda" and any(loop.kind == "vector" for loop in find(body, For)):
            self.alignment = WIDEST_BYTES
        if self.limits.pocl and _barrier_depth(body) > MAX_POCL_BARRIER_DEPTH:
            self.options = ("-cl-opt-disable",)
        printer, dialect, used = self.printer, self.printer.dialect, expressions(body)
        least, most = LIMITS["int32"]
        ranges = (
            self.simplify.interval(node) for node in nodes([*used, *axes.values()]) if node.dtype == INDEX
        )
        printer.value.index_type = (
            "int32" if all(least < low and high < most for low, high in ranges) else "int64"
        )
        touched = {buffer for expr in used for buffer in expr.buffers}
        temporaries = tuple(buffer for buffer in self.temporaries if buffer in touched)
        entry = entry_name(self.function.name, len(printer.functions))
        with printer.names.block():
            last = trailing(self.function.parameters, self.variables, self.faults)
            written = written_buffers(body)
            restrict = not _chooses_own_element(kernel)
            parameters = [
                printer.parameter(each, written, restrict) for each in (*temporaries, *counters, *last)
            ]
            opening = []
            for name, var in axes.items():
                source = dialect.block_index if name in BLOCKS else dialect.thread_index
                printer.names.fix(var, name.replace(".", "_"))
                value = source.format(letter=name[-1], dimension="xyz".index(name[-1]))
                if is_clustered and name in (BLOCKS[0], THREADS[2]):
                    value = f"blockIdx.x {'/' if name in BLOCKS else '%'} {blocks}"
                opening.append(f"const {printer.value.type(INDEX)} {printer.names[var]} = {value};")
            bounds = f"{threads}, {least}" if (least := pragmas.get("min_blocks", 0)) else threads
            head = dialect.kernel.format(bounds=bounds) + (
                f" __cluster_dims__({blocks}, 1, 1)" if is_clustered else ""
            )
            printer.function(f"{head} {entry}", parameters, opening, hoist_divisions(body))
        return Step(entry, kernel.name, temporaries, counters, grid, block)
