"""The flags that a configuration may pass when the user did not choose that configuration.

A `tilewright.toml` comes with the repository that is being checked, and compilers have hundreds of flags that
load a plug-in, run a program or write a file. So each compiler has a list of the flags that do none of that.
The lists differ because spellings clash: NVRTC's `-default-device` makes GCC write all its dumps.
"""

import re
from collections.abc import Iterable

# GCC hands a flag's value to its subprograms as a word of its own, and they read `@name` as a file of flags.
_PATH = r"(?![-@])[^\0]+"
_VALUE = r"\w[\w.+,-]*"
_MACRO_HEAD = r"[A-Za-z_]\w*(\([\w,.]*\))?"
_MACRO = rf"{_MACRO_HEAD}(=[^\0\r\n]*)?"
# Drivers split their options at white space, each with its own rules for quotes and backslashes.
_DRIVER_MACRO = rf"""{_MACRO_HEAD}(=[^\s\0"'\\]*)?"""


def _any(words: str) -> str:
    return f"({'|'.join(words.split())})"


def _pattern(*forms: str) -> re.Pattern[str]:
    """In a form, NUL separates a flag from a value that is the next word."""
    return re.compile("|".join(forms), re.ASCII)


_MACROS = rf"-[DU]\0?{_MACRO}"
_FEATURES = _any(
    """align-(functions|jumps|labels|loops) analyzer asm associative-math asynchronous-unwind-tables blocks
    builtin(-\\w+)? cf-protection color-diagnostics common cx-limited-range (data|function)-sections declspec
    delete-null-pointer-checks diagnostics-color diagnostics-show-option dollars-in-identifiers exceptions
    fast-math finite-math-only freestanding gnu89-inline hosted ident lto optimize-sibling-calls peel-loops
    semantic-interposition stack-clash-protection strict-flex-arrays unroll-all-loops unwind-tables
    inline inline-functions lax-vector-conversions math-errno ms-extensions omit-frame-pointer openmp
    openmp-simd permissive pic PIC pie PIE plt reciprocal-math rounding-math short-enums short-wchar
    signed-char signed-zeros single-precision-constant slp-vectorize stack-protector(-all|-strong)?
    strict-aliasing strict-overflow syntax-only trapping-math trapv tree-(loop-|slp-)?vectorize unroll-loops
    unsafe-math-optimizations unsigned-char vectorize wrapv"""
)
_SETTINGS = _any(
    """align-(functions|jumps|labels|loops) bracket-depth cf-protection denormal-fp-math diagnostics-color
    error-limit excess-precision exec-charset fp-contract fp-model input-charset lax-vector-conversions
    max-errors message-length (no-)?sanitize(-recover|-trap)? openmp strict-flex-arrays tls-model
    trivial-auto-var-init vect-cost-model visibility"""
)
_MACHINE_SETTINGS = _any(
    "abi arch branch-protection cmodel cpu float-abi fpmath fpu prefer-vector-width sve-vector-bits tune"
)
_INSTRUCTIONS = _any(
    r"""16 32 64 adx aes altivec amx-\w+ arm avx[\w.-]* bmi2? clflushopt cx16 f16c fma4? gfni lasx lsx lzcnt
    mmx movbe omit-leaf-frame-pointer pclmul popcnt prfchw rdrnd rdseed red-zone sha simd128 ss?se[\w.]* thumb
    vaes vpclmulqdq vsx vzeroupper xsave\w*"""
)
_OPENCL = "-cl-" + _any(
    r"""denorms-are-zero fast-relaxed-math finite-math-only fp32-correctly-rounded-divide-sqrt kernel-arg-info
    mad-enable no-signed-zeros no-subgroup-ifp nv-maxrregcount=\d+ nv-opt-level=\d opt-disable
    single-precision-constant std=[\w.+]+ strict-aliasing uniform-work-group-size unsafe-math-optimizations"""
)
_NVRTC_SWITCHES = _any(
    """device-as-default-execution-space default-device device-debug G device-float128 device-int128
    disable-warnings w display-error-number err-no extra-device-vectorization extensible-whole-program ewp
    expt-extended-lambda expt-relaxed-constexpr extended-lambda Wno-deprecated-gpu-targets
    generate-line-info lineinfo minimal no-display-error-number no-err-no restrict use_fast_math Wreorder"""
)
_NVRTC_SETTINGS = _any(
    """builtin-initializer-list builtin-move-forward diag-error diag-suppress diag-warn dopt fmad ftz
    gpu-architecture arch maxrregcount prec-div prec-sqrt relocatable-device-code rdc std warning-as-error
    Werror"""
)

GCC_AND_CLANG = _pattern(
    _MACROS,
    _OPENCL,
    r"-(w|ansi|nostdinc|pedantic|pedantic-errors|pipe|pthread|trigraphs|undef|O([0-3gsz]|fast)?)",
    r"-g(gdb)?[0-3]?|-g(dwarf(-\d)?|line-tables-only)|-flto=(auto|full|thin)",
    r"(-Xclang\0)?-cl-ext=[\w+,-]+|(-Xclang\0)?-f(include-default-header|declare-opencl-builtins)",
    r"-Wa,--noexecstack|-Wp,-[DU]\w+(=\w*)?",
    # With no comma, which -Wp, -Wl and -Wa need to pass flags on.
    r"-W[a-z#][\w#+-]*(=[\w#+-]*)?",
    rf"--?std={_VALUE}|(-target\0|--target=){_VALUE}|-x\0?(c|cl)",
    rf"-f(no-)?{_FEATURES}|-f{_SETTINGS}={_VALUE}",
    rf"-m(no-)?{_INSTRUCTIONS}|-m{_MACHINE_SETTINGS}={_VALUE}",
    rf"-(isystem|iquote|idirafter|include|imacros)(\0|(?=[./])){_PATH}",
)
NVRTC = _pattern(
    _MACROS,
    rf"--(un)?define-macro[=\0]{_MACRO}",
    rf"--?{_NVRTC_SWITCHES}|--?{_NVRTC_SETTINGS}[=\0]{_VALUE}",
    rf"(--pre-include|-include)[=\0]{_PATH}",
    r"(-Xptxas|--ptxas-options)[=\0](-v|-O[0-3])",
)
OPENCL_DRIVER = _pattern(rf"-[DU]\0?{_DRIVER_MACRO}", _OPENCL, "-w|-Werror|-g")


def first_unsafe(options: Iterable[str], allowed: re.Pattern[str]) -> str | None:
    """The first flag that is not allowed, alone or with the next word as its value."""
    words = iter(options)
    for word in words:
        if not allowed.fullmatch(word) and not allowed.fullmatch(f"{word}\0{next(words, '')}"):
            return word
    return None
