"""Cuts vectorized loops into the CPU's own vectors. Accesses must have been flattened.

Float arithmetic on neighbouring elements is written with vector types, which keeps sums in registers.
Anything else becomes a `simd` loop, for the C compiler to vectorize.
"""

from dataclasses import replace

from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.expr import Binary, Call, Expr, Load, Var, affine, binary, const, constant, nodes
from tilewright.ir.linear import linear
from tilewright.ir.stmt import For, Stmt, Store, iteration, loop, map_loops, seq
from tilewright.ir.subexpressions import LARGE

IN_REGISTER = "in_register"
"""A call that gives its argument, and keeps the C compiler from loading it again for each use."""
MAX_UNROLLED = 16


def contiguous(access: Load, lane: Var) -> bool:
    return linear(access.indices[0]).stride(lane) == 1


def cpu_vectors(stmt: Stmt, vector_bytes: int) -> Stmt:
    def rule(node: For) -> Stmt:
        if not isinstance(node.body, Store) or not is_plain(node.body, node.var):
            return replace(node, kind="simd")
        return _cut(node, vector_bytes // ITEM_BYTES[node.body.values[0].dtype])

    return map_loops(stmt, rule, "vectorized")


def is_plain(store: Store, lane: Var) -> bool:
    """Whether vector types can express it."""
    [value, *others] = store.values
    if others or value.dtype not in ("float32", "float64") or value.size > LARGE:
        return False

    def arithmetic(node: Expr) -> bool:
        if isinstance(node, Call):
            return node.name == IN_REGISTER
        return isinstance(node, Binary) and node.op in ("+", "-", "*", "/") and lane in node.variables

    operands = nodes([*store.targets, value], lambda node: node.children if arithmetic(node) else ())
    return lane in store.targets[0].variables and all(
        arithmetic(node) or lane not in node.variables or (isinstance(node, Load) and contiguous(node, lane))
        for node in operands
    )


def _cut(whole: For, lanes: int) -> Stmt:
    def vector(start: Expr, width: int) -> Stmt:
        return loop(whole.var.name, width, "vector", lambda lane: iteration(whole, binary("+", start, lane)))

    total = constant(whole.extent) or 0
    count, done = total // lanes, total - total % lanes
    kind = "unrolled" if count <= MAX_UNROLLED else "serial"
    pieces: list[Stmt] = [loop(whole.var.name, count, kind, lambda at: vector(affine(at, lanes, 0), lanes))]
    for power in reversed(range(lanes.bit_length() - 1)):
        if total & 1 << power:
            pieces.append(vector(const(done), 1 << power))
            done += 1 << power
    return seq(*pieces)
