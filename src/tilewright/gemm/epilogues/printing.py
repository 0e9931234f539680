"""An epilogue as the source and the macros that `kernels/arguments.h` describes."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from tilewright.codegen import dialects
from tilewright.codegen.values import ValuePrinter
from tilewright.gemm.epilogues.epilogue import Epilogue
from tilewright.ir import expr as ir
from tilewright.ir.derivatives import logistic_power
from tilewright.ir.simplify import Simplifier
from tilewright.runtime.templates import kernel_template

_TEMPLATE = Path(__file__).parents[1] / "kernels" / "epilogue.h.j2"
# Each is right to 2 units in the last place, and may flush a result below 2^-126.
_CUDA_HELPERS = {
    "two_to": 'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a)); return a;',
    "quotient": 'asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a;',
    "share": 'asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b)); return a * b;',
}
# With no branch and no call, so that any compiler makes vectors of it. At 2^23 times 1.5 a float's last bit
# is worth 1. The quintic through (0, 1) has the least relative error from -1/2 to 1/2.
_CPU_TWO_TO = """
    union {{ float value; unsigned bits; }} whole, near;
    const float above = a > -127 ? a : -127, power = above < 128 ? above : 128;
    whole.value = power + 0x1.8p23f;
    const float x = power - (whole.value - 0x1.8p23f);
    const float high = 0.0555073374f + x * (0.00967151266f + x * 0.00132647269f);
    near.value = 1 + x * (0.693146978f + x * (0.240222421f + x * high));
    near.bits += whole.bits << 23;
    return a != a ? a : near.value;
"""
_ALWAYS_INLINE = "static inline __attribute__((always_inline))"
_DIALECTS = {
    "cpu": replace(dialects.C, inline=_ALWAYS_INLINE, helpers={**dialects.C.helpers, "two_to": _CPU_TWO_TO}),
    "cuda": replace(dialects.CUDA, helpers={**dialects.CUDA.helpers, **_CUDA_HELPERS}),
    "opencl": dialects.OPENCL,
}


@cache
def source_with(epilogue: Epilogue, kind: str, kernel: str) -> str:
    """The kernel's source for that kind of device, below the epilogue's."""
    dialect = _DIALECTS[kind]
    printer = ValuePrinter(dialect, Simplifier(), ())
    arguments = {each: f"sum({half})" for half, each in enumerate(epilogue.sums)}
    for position in range(len(epilogue.extras)):
        pair = epilogue.variables_of(position)
        arguments |= {each: f"extra({position}, {half})" for half, each in enumerate(pair)}
    parameters = [printer.names[each] for each in arguments]
    held: dict[ir.Expr, ir.Expr] = {}
    steps: list[tuple[str, str, str]] = []
    for node in ir.nodes([epilogue.expression]):
        if not node.children:
            held[node] = node
            continue
        value = ir.with_children(node, [held[child] for child in node.children])
        if node.dtype == "float32" and (helper := _helper_for(node)) in dialect.helpers:
            value = ir.Call(helper, value.children)
        held[node] = ir.Var(f"t{len(steps)}", node.dtype)
        steps.append((printer.type(node.dtype), printer(held[node]), printer(value)))
    text = kernel_template(_TEMPLATE).render(
        declarations=printer.declarations.values(),
        inline=dialect.inline,
        parameters=parameters,
        steps=steps,
        result=printer(held[epilogue.expression]),
        arguments=arguments.values(),
        kernel=kernel,
    )
    return str(text)


def _helper_for(node: ir.Expr) -> str:
    match node:
        case ir.Call("exp2"):
            return "two_to"
        case ir.Binary("/"):
            return "share" if logistic_power(node) else "quotient"
    return ""
