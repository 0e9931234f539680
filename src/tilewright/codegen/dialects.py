"""Where C, CUDA and OpenCL differ. Texts are templates for `str.format`."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    inline: str
    restrict: str
    math: str
    """The name of a math function: `f` is "f" for float and empty for double."""
    prefetch: str
    spaces: Mapping[str, str]
    """What qualifies a pointer or an array in each scope."""
    array: str
    vector_type: str
    """Declares `name`: `lanes` of the type `T`, each of `size` bytes."""
    helpers: Mapping[str, str]
    """As `_HELPERS`. A name may end in a dtype, as `min_float32` does."""
    record_fault: str
    """The body of a function of `status`, `number`, `a` and `b`, which fills in `STATUS`."""
    byte: str = "signed char"
    long: str = "long long"
    unroll: str = "#pragma unroll {count}"
    vector_load: str = "*(const {name} *){address}"
    vector_store: str = "*({name} *){address} = {value};"
    barrier: str = ""
    cluster_barrier: str = ""
    kernel: str = ""
    block_index: str = ""
    thread_index: str = ""
    prelude: str = ""


_FLOAT_BITS = "union {{ unsigned bits; float value; }} wide;"
# Bodies of functions of `a`, or of `a` and `b`. `U` is the unsigned type to compute in, which wraps.
_HELPERS = {
    "min": "{T} least = a < b ? a : b; return {is_nan} ? a : least;",
    "max": "{T} most = a > b ? a : b; return {is_nan} ? a : most;",
    "div": "return b == 0 ? 0 : {minus_one} ? ({T})(0 - ({U})a) : a / b;",
    "rem": "return b == 0 || {minus_one} ? 0 : a % b;",
    "floordiv": (
        "return b == 0 ? 0 : {minus_one} ? ({T})(0 - ({U})a) : a / b - (a % b != 0 && (a < 0) != (b < 0));"
    ),
    "floormod": "return b == 0 || {minus_one} ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);",
    "shift_left": "return ({U})b < {bits} ? ({T})(({U})a << b) : 0;",
    "shift_right": "return ({U})b < {bits} ? a >> b : a < 0 ? -1 : 0;",
    "from_bfloat16": _FLOAT_BITS + " wide.bits = (unsigned)a << 16; return wide.value;",
    "to_bfloat16": (
        _FLOAT_BITS
        + " wide.value = a; return a != a ? 0x7fff : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;"
    ),
}
_FAULT_DETAILS = "status[2 * number - 1] = a; status[2 * number] = b;"
_HOST_HALF = """
#ifdef __FLT16_MAX__
    union {{ _Float16 value; unsigned short bits; }} half;
#else
    union {{ __fp16 value; unsigned short bits; }} half;
#endif
   """
# One instruction that passes a NaN on.
_CUDA_EXTREME = """
#if __CUDA_ARCH__ >= 800
    asm("NAME.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#endif
    """
_CUDA_BFLOAT16 = """
#if __CUDA_ARCH__ >= 800
    unsigned short h;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(a));
    return h;
#endif
    """

# Only x86 has memory operands to keep out. An exported library may run with narrower registers.
IN_REGISTER_MACRO = """\
#if defined __x86_64__ && !defined __clang__
#define TW_IN_REGISTER(value) ({ \\
    __typeof__((value) + 0) held = (value); \\
    if (sizeof held >= 16 && sizeof held <= __BIGGEST_ALIGNMENT__) __asm__("" : "+v"(held)); \\
    held; })
#else
#define TW_IN_REGISTER(value) (value)
#endif"""

SHUFFLE_MACRO = """\
#ifdef __clang__
#define TW_SHUFFLE __builtin_shufflevector
#else
#define TW_SHUFFLE(a, b, ...) \\
    __builtin_shuffle(a, b, (__typeof__((a < b)[0]) __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif"""

# glibc has vector forms of these, right to 4 ulp, which its own header shows only under -ffast-math.
VECTOR_MATH = {"exp", "exp2", "log", "log2", "log10", "log1p", "pow", "erf", "atan2"}
VECTOR_MATH |= {f"{a}{name}{h}" for a in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")}
VECTOR_MATH_MACRO = """\
#include <limits.h>
#if defined __x86_64__ && !defined __clang__ && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define TW_VECTOR_MATH __attribute__((simd("notinbranch")))
#else
#define TW_VECTOR_MATH
#endif"""

C = Dialect(
    inline="static inline",
    restrict="restrict",
    math="__builtin_{name}{f}",
    unroll="#pragma GCC unroll {count}",
    prefetch="__builtin_prefetch({address});",
    spaces={},
    array="{T} {name}[{count}] __attribute__((aligned(64)));",
    vector_type=(
        "typedef {T} {name} __attribute__((vector_size({lanes} * {size}), aligned({size}), may_alias));"
    ),
    helpers=_HELPERS
    | {
        "popcount": "return __builtin_popcountll(({U})a & {mask});",
        "from_float16": _HOST_HALF + " half.bits = a;\n    return half.value;\n",
        "to_float16": _HOST_HALF + " half.value = a;\n    return half.bits;\n",
    },
    record_fault=f"if (!status[0]) {{ {_FAULT_DETAILS} status[0] = number; }}",
)

CUDA = Dialect(
    inline="static __device__ __forceinline__",
    restrict="__restrict__",
    math="{name}{f}",
    prefetch='asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global({address})));',
    spaces={"shared": "__shared__ "},
    array="{space}__align__(16) {T} {name}[{count}];",
    # TW_UNALIGNED is set for a call whose arrays do not all start on a multiple of 16 bytes.
    vector_type=(
        "struct __align__(TW_UNALIGNED ? {size} : {lanes} * {size}) {name} {{ {T} lanes[{lanes}]; }};"
    ),
    helpers=_HELPERS
    | {
        "popcount": "return __popcll(({U})a & {mask});",
        "from_float16": 'float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(a)); return f;',
        "to_float16": (
            'unsigned short h; asm("cvt.rn.f16.f{bits} %0, %1;" : "=h"(h) : "{register}"(a)); return h;'
        ),
        **{
            f"{name}_float32": _CUDA_EXTREME.replace("NAME", name) + _HELPERS[name] for name in ("min", "max")
        },
        "to_bfloat16_float32": _CUDA_BFLOAT16 + _HELPERS["to_bfloat16"],
        "shuffle_down": "return __shfl_down_sync(~0u, a, (int)b);",
        "shuffle_first": "return __shfl_sync(~0u, a, 0, (int)b);",
    },
    # The status is in the host's memory, where a store is quick and a load or an atomic is not.
    record_fault=f"{_FAULT_DETAILS} status[0] = number;",
    barrier="__syncthreads();",
    cluster_barrier='asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");',
    kernel='extern "C" __global__ void __launch_bounds__({bounds})',
    block_index="blockIdx.{letter}",
    thread_index="threadIdx.{letter}",
    prelude="#ifndef TW_UNALIGNED\n#define TW_UNALIGNED 0\n#endif",
)

OPENCL = Dialect(
    byte="char",
    long="long",
    inline="static inline",
    restrict="restrict",
    math="{name}",
    prefetch="prefetch({address}, 1);",
    spaces={"global": "__global ", "shared": "__local "},
    array="{space}{T} {name}[{count}];",
    vector_type="",
    vector_load="vload{lanes}(0, {address})",
    vector_store="vstore{lanes}({value}, 0, {address});",
    helpers=_HELPERS
    | {
        "popcount": "return popcount(a);",
        "from_float16": "return vload_half(0, (const __private half *)&a);",
        "to_float16": "unsigned short h; vstore_half_rte(a, 0, (__private half *)&h); return h;",
    },
    record_fault=f"if (!atomic_cmpxchg((volatile __global int *)status, 0, number)) {{ {_FAULT_DETAILS} }}",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    kernel="__kernel void",
    block_index="get_group_id({dimension})",
    thread_index="get_local_id({dimension})",
    prelude="#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif",
)
