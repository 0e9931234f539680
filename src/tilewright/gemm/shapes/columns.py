"""What a list's columns mean, in the words of people, BLAS, DeepBench, CUTLASS and the libraries' logs."""

import re
from collections.abc import Collection
from functools import lru_cache

from tilewright.core.errors import InputError
from tilewright.gemm.operand import DTYPES
from tilewright.gemm.spelling import dtype_named, layout_named

# A meaning, and a pattern for its names in lower case with only letters and digits.
# In both, {x} stands for each of the matrices a, b and c. cuBLASLt and CUTLASS call the result D.
_TYPE = "(?:d|data|elem|element)?type|precision|prec"
_LAYOUT = "layout|order|major|storageorder"
_TRANSPOSE = "t|op|trans|transposed?|adj|adjoint"
_MEANINGS = {
    "m": "(?:size|dim|gemm|problem)?m(?:size|dim)?",
    "n": "(?:size|dim|gemm|problem)?n(?:size|dim)?",
    "k": "(?:size|dim|gemm|problem)?k(?:size|dim)?",
    "dtype_a": f"(?:act|activation)(?:{_TYPE})",
    "dtype_b": f"(?:w|weights?)(?:{_TYPE})",
    "dtype_c": f"(?:out|output|result)(?:{_TYPE})|(?:{_TYPE})(?:out|output)",
    "dtype": f"(?:in|input|inputs|ab)?(?:{_TYPE})|(?:{_TYPE})(?:in|input|ab)|dt",
    "dtype_{x}": f"{{x}}(?:{_TYPE}|element)|(?:{_TYPE}|element){{x}}",
    "operand_{x}": "{x}",
    "layout": _LAYOUT,
    "layout_{x}": f"{{x}}(?:{_LAYOUT})|(?:{_LAYOUT}){{x}}",
    "transposes": "trans|transposes?|transposed|transab",
    "transpose_{x}": f"(?:is)?(?:{_TRANSPOSE}){{x}}|{{x}}(?:is)?(?:{_TRANSPOSE})",
    "ld_{x}": "ld{x}",
    "stride_{x}": "(?:batch)?stride{x}",
    "batch": "(?:num|n)?batch(?:es|count|size|num|cnt|dim)?|bs|bsz|l",
    "groups": "(?:num|n)?(?:groups|experts)|group(?:count|num)?|g",
    "accumulator": f"acc(?:um|umulate|umulation|umulator)?(?:{_TYPE})?|(?:compute|scale)(?:{_TYPE})",
    "alpha": "alpha",
    "beta": "beta",
    "epilogue": "(?:has|use|with)?(?:bias|relu|gelu)|epilogue|activation(?:fn|function)?|act",
}
_PATTERNS = [
    (meaning.replace("{x}", matrix), re.compile(pattern.replace("{x}", letter)))
    for meaning, pattern in _MEANINGS.items()
    for matrix, letter in (
        [("a", "(?:a|lhs)"), ("b", "(?:b|rhs)"), ("c", "[cd]")] if "{x}" in meaning else [("", "")]
    )
]
_LABEL = re.compile(r"name|label|note|comment|remark|descr|layer|model|tag|status|detail|stage|^id$")
_PRODUCT_WORD = re.compile(
    r"dtype|datatype|precision|layout|(?:row|col|column)major|transpos|adjoint|(?:trans|adj)[abwxy]?$"
    r"|batch|stride|quant(?!i[lt])|spars|epilogue|bias|accum|conj|uplo|bits|(?<!model)scale"
)
_SWITCH = re.compile(r"(?:fp?|bf|tf|float|int)(?:4|8|16|32|64)|half|double|complex|^t[wxy]$|^[wxy]t$")
# The start of a remark such as (x1000), (10^3), (in thousands) or (log2), in letters and digits.
_MULTIPLIER = re.compile(r"(?:in|x|times|unitsof|multiplesof)*(?:\d|ki?$|hundred|thousand|million|log\d*$)")

_DTYPE_SPELLINGS = {
    "fp16": "f16|h|16f|r16f|f16r|halft|hgemm",
    "bf16": "16bf|r16bf|bf16r|bfloat16t|bfloat",
    "fp32": "f32|s|single|32f|r32f|f32r|sgemm",
    "int8": "i8|s8|8i|r8i|i8r|int8t",
    "u8": "8u|r8u|u8r|uint8t",
    "int32": "i32|s32|32i|r32i|i32r|int32t",
}
_LIKE_A_DTYPE = re.compile(
    r"(?:mx|nv)?(?:fp|bf|tf|nf|float|bfloat|u?int|complex)(?:4|6|8|16|32|64|128)(?:e\dm\d\w*|r)?"
    r"|f(?:16|32|64)r?|f\de\dm\d\w*|e\dm\d|w\d+a\d+|i?q[2-8](?:[01]|k[sml]?)|[rc]\d+(?:f|bf|i|u)"
    r"|half|float|single|double|c(?:omplex|float|double)|(?:(?:cu|roc|hip|c)blas)?[hsdcz]gemm\w*"
)
# These may also be numbered labels, as in s7, s8, s9.
_SHORT_DTYPE = re.compile(r"(?:[sui](?:4|8|16|32|64)|f8|c(?:32|64|128))r?")
_NOT_TRANSPOSED, _TRANSPOSED = "n|0|f|false|no|none|notrans|notranspose", "t|c|1|true|y|yes|trans|transpose"


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _split_remark(name: str) -> tuple[str, str]:
    """The letters before a bracket, and those from it on."""
    before, _, remark = name.replace("[", "(").partition("(")
    return _letters(before), _letters(remark)


def _lookup(letters: str) -> str | None:
    return next((meaning for meaning, pattern in _PATTERNS if pattern.fullmatch(letters)), None)


@lru_cache(1 << 12)
def meaning_of(name: str) -> str | None:
    """Brackets may hold a part of the name, as in `layout (B)`, or only a remark, as in `N (batch)`."""
    before, remark = _split_remark(name)
    plain = _lookup(before)
    if not remark or plain in ("m", "n", "k"):
        return plain
    # Unless it lists the choices, a remark that is not understood may single out one matrix.
    is_unclear = plain in ("dtype", "layout", "transposes") and not re.search("/| or ", name)
    return _lookup(before + remark) or _lookup(remark + before) or (None if is_unclear else plain)


def has_multiplier(name: str) -> bool:
    return bool(_MULTIPLIER.match(_split_remark(name)[1]))


def _dtype_letters(cell: str) -> str:
    return _letters(re.sub(r"(?i)^(?:torch\.|np\.|numpy\.|cutlass::|cublas_compute_|cuda_|hip_)", "", cell))


def parse_dtype(cell: str) -> str:
    letters = _dtype_letters(cell)
    known = (name for name, pattern in _DTYPE_SPELLINGS.items() if re.fullmatch(pattern, letters))
    try:
        return next(known, None) or dtype_named(letters)
    except InputError:
        raise InputError(f"the types that can run are {', '.join(DTYPES)}") from None


def parse_layout(cell: str) -> str:
    """With the block that may follow it. CUTLASS writes t for rows and n for columns."""
    letters = re.sub("^(?:cublaslt|cblas|cutlasslayout)?(?:order)?", "", _letters(cell))
    if letters in ("t", "r", "row", "rows", "rowmajor"):
        return "row"
    if letters in ("n", "col", "columns", "colmajor", "columnmajor"):
        return "column"
    return cell if cell[-1].isdigit() else layout_named(cell)


def parse_transpose(cell: str) -> bool:
    """C, the conjugate transpose, is the transpose for real numbers."""
    letters = re.sub("^(?:cublasop|hipblasop|rocblasoperation|cblas)", "", _letters(cell.removesuffix(".0")))
    if not re.fullmatch(f"{_NOT_TRANSPOSED}|{_TRANSPOSED}", letters):
        raise InputError("it must be N or T, or false or true")
    return bool(re.fullmatch(_TRANSPOSED, letters))


def is_transpose_pair(cell: str) -> bool:
    return bool(re.fullmatch("[nt]{2}", _letters(cell)))


def are_dtypes(cells: Collection[str]) -> bool:
    """Whether a column seems to hold types, be they ones that can run or not."""
    words = [_dtype_letters(cell.partition(":")[0]) for cell in cells]
    return any(map(_LIKE_A_DTYPE.fullmatch, words)) or all(map(_SHORT_DTYPE.fullmatch, words))


def may_change_product(name: str, cells: Collection[str]) -> bool:
    """For a column that has no meaning here: whether its name or any of its values suggests one."""
    letters, values = _letters(name), set(map(_letters, cells))
    # A switch such as use_bf16 or x_t, and not a measurement such as `bf16 TFLOPS`.
    is_switch = values <= {"0", "1", "false", "true", "no", "yes", "n", "y", "f", "t"}
    if _PRODUCT_WORD.search(letters) or (is_switch and _SWITCH.search(letters)):
        return True
    # Elsewhere, row and column are also kinds of parallel layer.
    names_order = values & {"row", "rows", "col", "column", "columns"}
    if names_order and re.search("format|fmt|storage|order", letters):
        return True
    suggestive = re.compile("[nt]{1,3}|(?:row|col|column)major|(?:batched|grouped).*|bmm")
    return not _LABEL.search(letters) and (are_dtypes(cells) or any(map(suggestive.fullmatch, values)))
