"""Prints statements and whole functions, in any of the dialects."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from tilewright.codegen.dialects import SHUFFLE_MACRO, Dialect
from tilewright.codegen.plan import wire_type
from tilewright.codegen.values import BINDING, Text, ValuePrinter, identifier, infix
from tilewright.ir.dtypes import INDEX, ITEM_BYTES
from tilewright.ir.expr import Binary, Buffer, Call, Expr, Load, Var, constant
from tilewright.ir.linear import linear
from tilewright.ir.passes.transposes import INTERLEAVES
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    NOTHING,
    Allocate,
    Barrier,
    For,
    If,
    Let,
    Prefetch,
    Stmt,
    Store,
    items_of,
    parts,
    seq,
)
from tilewright.ir.subexpressions import shared

APART = "apart"
"""The kind of a loop of one iteration that is printed as a function of its own."""
# A loop of unknown or great length is unrolled this many times.
PARTIAL_UNROLL = 8
MAX_UNROLLED = 1024


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def entry_name(function: str, number: int) -> str:
    return f"{identifier(function).rstrip('_')}_kernel{number}"


class Printer:
    def __init__(self, dialect: Dialect, simplify: Simplifier, faults: tuple[str, ...]) -> None:
        self.dialect = dialect
        self.value = ValuePrinter(dialect, simplify, faults)
        self.names = self.value.names
        self.functions: list[str] = []
        self._addresses: dict[Load, Load] = {}

    def source(self, prelude: str) -> str:
        sections = [prelude, "\n".join(self.value.declarations.values()), *self.functions]
        return "\n\n".join(filter(None, sections)) + "\n"

    def parameter(self, thing: Buffer | Var, written: Collection[Buffer], restrict: bool = True) -> str:
        if isinstance(thing, Var):
            return f"{self.value.type(wire_type(thing))} {self.names[thing]}"
        qualifiers = self.dialect.spaces.get("global", "") + ("" if thing in written else "const ")
        name = f"{self.dialect.restrict} {self.names[thing]}" if restrict else self.names[thing]
        return f"{qualifiers}{self.value.stored_type(thing)} *{name}"

    def function(self, head: str, parameters: Iterable[str], opening: Iterable[str], body: Stmt) -> None:
        """Adds a definition. Its arrays are all declared first, as OpenCL asks of shared ones."""
        arrays = [self.array(buffer) for buffer in dict.fromkeys(self.allocations(body))]
        lines = indented([*opening, *arrays, *self.lines(body)])
        self.functions.append("\n".join([f"{head}({', '.join(parameters) or 'void'}) {{", *lines, "}"]))

    def allocations(self, stmt: Stmt) -> Iterator[Buffer]:
        if isinstance(stmt, Allocate):
            yield stmt.buffer
        elif not (isinstance(stmt, For) and stmt.kind in ("parallel", APART)):
            for part in parts(stmt):
                yield from self.allocations(part)

    def array(self, buffer: Buffer) -> str:
        return self.dialect.array.format(
            space=self.dialect.spaces.get(buffer.scope, "") if buffer.scope == "shared" else "",
            T=self.value.stored_type(buffer),
            name=self.names[buffer],
            count=constant(buffer.shape[0]) or 1,
        )

    def lines(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store():
                yield from self._store(stmt)
            case For(kind="vector"):
                yield self._vector(stmt)
            case For():
                yield from self.loop(stmt)
            case If():
                *steps, test = shared(stmt)
                with self.names.block():
                    lines = [*self._assignments(seq(*steps)), *self._branches(test, self.lines)]
                yield from ["{", *indented(lines), "}"] if steps else lines
            case Let():
                yield from self._assignments(stmt)
            case Prefetch(element):
                yield self.dialect.prefetch.format(address=f"&{self.value.element(element)}")
            case Barrier(of_cluster):
                yield self.dialect.cluster_barrier if of_cluster else self.dialect.barrier
            case _:
                for part in parts(stmt):
                    yield from self.lines(part)

    def loop(self, loop: For, first: str = "0", last: str | None = None) -> list[str]:
        hints = ["#pragma omp simd"] if loop.kind == "simd" else []
        if loop.kind == "unrolled":
            hints.append(self.dialect.unroll.format(count=self.unroll_count(loop)))
        with self.names.block():
            name = self.names[loop.var]
            end = (last, BINDING["atom"]) if last else self.value.text(loop.extent)
            test = infix((name, BINDING["atom"]), "<", end)
            head = f"for ({self.value.type(INDEX)} {name} = {first}; {test[0]}; {name}++) {{"
            return [*hints, head, *indented(self.lines(loop.body)), "}"]

    def unroll_count(self, loop: For) -> int:
        count = constant(loop.extent)
        return count if count and count <= MAX_UNROLLED else PARTIAL_UNROLL

    def _store(self, whole: Store) -> list[str]:
        *steps, store = shared(whole)
        assert isinstance(store, Store)
        if len(store.values) > 1:
            pairs = zip(store.targets, store.values, strict=True)
            held = [Let(Var(target.buffer.name, target.dtype), value) for target, value in pairs]
            steps, store = [*steps, *held], Store(store.targets, tuple(let.var for let in held))
        with self.names.block():
            lines = list(self._assignments(seq(*steps, store)))
        return ["{", *indented(lines), "}"] if steps else lines

    def _branches(self, test: Stmt, lines: Callable[[Stmt], Iterable[str]]) -> Iterator[str]:
        """A chain of tests stays flat, since compilers limit nesting."""
        opening = ""
        while isinstance(test, If) and not (opening and len(shared(test)) > 1):
            with self.names.block():
                yield from [f"{opening}if ({self.value(test.condition)}) {{", *indented(lines(test.body))]
            opening, test = "} else ", test.otherwise
        if test is not NOTHING:
            with self.names.block():
                yield from ["} else {", *indented(lines(test))]
        yield "}"

    def _assignments(self, stmt: Stmt) -> Iterator[str]:
        """Prints the statements into which `shared` has split one store."""
        for step in items_of(stmt):
            match step:
                case Let(var, value):
                    yield f"const {self.value.type(var.dtype)} {self.names[var]} = {self.value(value)};"
                case Allocate(buffer):
                    yield f"{self.value.stored_type(buffer)} {self.names[buffer]}[1];"
                case If():
                    yield from self._branches(step, self._assignments)
                case Store(targets, values):
                    for target, value in zip(targets, values, strict=True):
                        yield f"{self.value.element(target)} = {self.value.for_memory(value)};"

    def _vector(self, loop: For) -> str:
        assert isinstance(loop.body, Store)
        [target], [value] = loop.body.targets, loop.body.values
        lanes = constant(loop.extent) or 0
        facts: Mapping[str, object] = {
            "name": f"tw_{target.dtype}x{lanes}",
            "lanes": lanes,
            "T": self.value.stored_type(target.buffer),
            "size": ITEM_BYTES[target.dtype],
        }
        if self.dialect.vector_type:
            self.value.declarations[str(facts["name"])] = self.dialect.vector_type.format(**facts)

        def address(access: Load) -> str:
            if access not in self._addresses:
                start = linear(access.indices[0]).plus(linear(loop.var), -1).expr
                self._addresses[access] = Load(access.buffer, (start,))
            return f"&{self.value.element(self._addresses[access])}"

        def text(expr: Expr) -> Text:
            if loop.var not in expr.variables:
                return self.value.text(expr)
            if isinstance(expr, Binary):
                return infix(text(expr.a), expr.op, text(expr.b))
            if isinstance(expr, Call) and expr.name in INTERLEAVES:
                self.value.declarations["shuffle"] = SHUFFLE_MACRO
                first = INTERLEAVES.index(expr.name) * lanes // 2
                chosen = (str(first + lane // 2 + lane % 2 * lanes) for lane in range(lanes))
                return f"TW_SHUFFLE({', '.join([*(text(arg)[0] for arg in expr.args), *chosen])})", BINDING[
                    "atom"
                ]
            if isinstance(expr, Call):
                return self.value.in_register(text(expr.args[0]))
            assert isinstance(expr, Load)
            return self.dialect.vector_load.format(address=address(expr), **facts), BINDING["cast"]

        result = text(value)
        if loop.var not in value.variables:
            # Spreads a scalar over the lanes. Unlike adding zero, it keeps the sign of -0.
            result = infix(result, "-", (f"({facts['name']}){{0}}", BINDING["cast"]))
        return self.dialect.vector_store.format(address=address(target), value=result[0], **facts)
