"""What OpenCL drivers have of their own, and how far Clang can imitate it."""

import re
from collections.abc import Sequence

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic

_OPTIONAL_FEATURE = re.compile(r"cl_[a-z]\w*|__opencl_c_\w+|__IMAGE_SUPPORT__")
# Macros of other languages, of host compilers and of editors. Code under them is not OpenCL C.
_NOT_A_DEVICE = re.compile(
    r"CL_VERSION_.*|_+(?:OPENCL|cplusplus|cpp_|STDC|OBJC|OPENMP|CUDA|NVCC|HIP|HCC|METAL|SYCL|ISPC"
    r"|GNU|clang|llvm|INTEL_(?:COMPILER|LLVM)|MSC_|MSVC|MINGW|CYGWIN|WIN|linux|unix|ANDROID|EMSCRIPTEN"
    r"|M_|x86|i386|amd64|SSE|AVX|FMA|F16C|ARM_|arm|aarch|riscv|powerpc|has_|is_"
    r"|INTELLISENSE|CDT_|DOXYGEN|\w*_IDE_).*|__[a-z_]*[a-z]"
)
_VENDOR_FUNCTION = re.compile(r"(?:__builtin_|__)?(amd|intel|arm|qcom|img|nv|ocml|ockl)(?:gcn|vm|ptx)?_\w+")
# The built-ins of Khronos's extensions and of later versions.
_OPTIONAL_FUNCTION = re.compile(
    r"(?:work_group|sub_group|get_\w*sub_group|atom|atomic|dot|bit|bitfield|async|to)_\w+"
)
_ASSEMBLY = re.compile(r"(?:identifier|function) 'asm'|\b(?:in|inline) asm\b|\basm (?:input|output|operand)")
_UNKNOWN_EXTENSION = re.compile(r"(?:unknown|unsupported) OpenCL extension|extension '\w+' unknown")


def is_optional_feature(macro: str) -> bool:
    return bool(_OPTIONAL_FEATURE.fullmatch(macro))


def may_name_a_device(macro: str) -> bool:
    """Whether some driver might define a reserved macro, as NVIDIA's does `__NV_CL_C_VERSION`."""
    return not _NOT_A_DEVICE.fullmatch(macro)


def is_beyond_clang(
    diagnostic: Diagnostic, extensions: Sequence[str] | None, imitated: Sequence[str]
) -> bool:
    """Whether an error is about assembly, or about a built-in of a vendor that `extensions` allow.

    So are the built-ins of Khronos's optional features, under an `imitated` macro for such a feature.
    """
    if _ASSEMBLY.search(diagnostic.message):
        return True
    if _UNKNOWN_EXTENSION.search(diagnostic.message):
        return extensions is None or any(f"'{name}'" in diagnostic.message for name in extensions)
    is_call = messages.is_implicit_declaration(diagnostic) or "unknown builtin" in diagnostic.message
    name = messages.undeclared(diagnostic) or "" if is_call else ""
    if vendor := _VENDOR_FUNCTION.fullmatch(name):
        return extensions is None or any(each.startswith(f"cl_{vendor[1]}_") for each in extensions)
    is_optional = any(macro.startswith(("cl_khr_", "__opencl_c_")) for macro in imitated)
    return is_optional and bool(_OPTIONAL_FUNCTION.fullmatch(name))
