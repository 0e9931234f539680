"""Generated source, and all that is needed to call it."""

from dataclasses import dataclass

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.ir.dtypes import FLOATS, INDEX
from tilewright.ir.expr import STATUS, Buffer, Expr, Fault, Var, nodes
from tilewright.ir.function import Function, Read, Size
from tilewright.ir.stmt import Stmt, Store, expressions, find


@dataclass(frozen=True)
class Step:
    """One call of an entry point. It takes `temporaries`, `counters`, and then the `trailing` ones."""

    entry: str
    stage: str
    temporaries: tuple[Buffer, ...]
    counters: tuple[Var, ...] = ()
    grid: tuple[Expr, ...] = ()
    block: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Repeat:
    """A loop on the host, such as over the steps of a scan."""

    counter: Var
    extent: Expr
    steps: tuple["Step | Repeat", ...]


@dataclass(frozen=True)
class GeneratedCode:
    name: str
    kind: str
    source: str
    parameters: tuple[Buffer | Var, ...]
    written: tuple[Buffer, ...]
    variables: tuple[Var, ...]
    """The sizes, which a call's shapes and index scalars give."""
    sizes: tuple[Size, ...]
    reads: tuple[Read, ...]
    steps: tuple[Step | Repeat, ...]
    team: Var | None = None
    """Stands for the number of CPU threads, and is one of `variables`."""
    options: tuple[str, ...] = ()
    """For the compiler."""
    alignment: int = 1
    """Unless every array starts on a multiple of this, the source needs the macro TW_UNALIGNED."""
    faults: tuple[str, ...] = ()
    """The messages of its bounds checks, in the order of their numbers."""

    @property
    def trailing(self) -> tuple[Buffer | Var, ...]:
        return trailing(self.parameters, self.variables, self.faults)

    @property
    def status_words(self) -> int:
        """The length of `STATUS`, if the entry points take it."""
        return 1 + 2 * len(self.faults)


def trailing(
    parameters: tuple[Buffer | Var, ...], variables: tuple[Var, ...], faults: tuple[str, ...]
) -> tuple[Buffer | Var, ...]:
    """What every entry point takes last: the sizes, `STATUS` if it has checks, other scalars, and arrays."""
    status = [STATUS] if faults else []
    scalars = [each for each in parameters if isinstance(each, Var) and each.dtype != INDEX]
    return *variables, *status, *scalars, *(each for each in parameters if isinstance(each, Buffer))


def wire_type(scalar: Var) -> str:
    """The type in which an entry point takes it."""
    return "int64" if scalar.dtype not in FLOATS else "float64" if scalar.dtype == "float64" else "float32"


def struct_code(thing: Buffer | Var) -> str:
    return "P" if isinstance(thing, Buffer) else DTYPES[wire_type(thing)].struct_code


def size_variables(function: Function) -> tuple[Var, ...]:
    used = [
        *(e for each in function.parameters for e in (each.shape if isinstance(each, Buffer) else [each])),
        *(size.value for size in function.sizes),
        *(expr for read in function.reads for expr in (read.outside, read.index, read.extent)),
        *(axis.limit for read in function.reads for axis in read.axes if axis.limit),
        *expressions(function.body),
    ]
    free = [node for node in nodes(used) if isinstance(node, Var) and not node.loop]
    for var in free:
        if var.dtype != INDEX and not any(var is each for each in function.parameters):
            raise InputError(f"the var {var.name} is used, and is not among the arguments; add it to them")
    return tuple(var for var in free if var.dtype == INDEX)


def written_buffers(body: Stmt) -> set[Buffer]:
    return {STATUS, *(target.buffer for store in find(body, Store) for target in store.targets)}


def fault_messages(body: Stmt) -> tuple[str, ...]:
    found = nodes(expressions(body), lambda node: node.children if STATUS in node.buffers else ())
    return tuple(dict.fromkeys(node.message for node in found if isinstance(node, Fault)))


def written_parameters(function: Function) -> tuple[Buffer, ...]:
    written = written_buffers(function.body)
    return tuple(each for each in function.parameters if isinstance(each, Buffer) and each in written)
