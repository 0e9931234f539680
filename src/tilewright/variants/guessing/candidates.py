"""Texts that a macro might have, the likeliest first, from its name and its role."""

import re
from collections.abc import Iterable, Iterator

from tilewright.variants.planning.axes import name_of
from tilewright.variants.usage import BUILTIN_TYPE, Role

Definition = tuple[str, str]
"""A macro's name, with its parameters if it has any, and its text."""
_VALUES = "1", "4", "16", "64", "1.0f", ""
_BASE_IN_NAME = {
    "uint": r"UINT|UNSIGNED",
    "int": r"(?<![A-Z])INT(?![A-Z])|INDEX|IDX|(?<![A-Z])(?:DIM|SIZE)(?![A-Z])",
    "double": "DOUBLE",
}
_FLOAT = re.compile(r"(?<![a-z])float(?=\d*\b)")
_MAX_PARAMETERS = 26


def _width(name: str) -> str:
    return "".join(re.findall(r"(?<=\D)(?:[2348]|16)$", name))


def _bases(name: str) -> list[str]:
    named = (base for base, pattern in _BASE_IN_NAME.items() if re.search(pattern, name.upper()))
    return list(dict.fromkeys([*named, "float", "int", "uint"]))


def _types(name: str, language: str) -> Iterator[str]:
    width = "" if language == "c" else _width(name)
    for base in _bases(name):
        yield base + width if base != "uint" or width or language == "opencl" else "unsigned"
    if language != "c":
        yield from ("float4", "float2", "float")


def _builtins(name: str, count: int) -> Iterator[str]:
    """The OpenCL built-ins that a macro of this name might stand for."""
    upper, width = name.upper(), _width(name)
    if count == 1 and (prefix := "as_" if upper.startswith("AS_") else "convert_" * ("CONVERT" in upper)):
        yield from (prefix + base + width for base in _bases(name))
    if count in (2, 3) and re.search(r"^RI(?![A-Z])|READ.*IM(?:AGE|G)", upper):
        yield from ("read_imagef", "read_imagei")
    if count == 3 and re.search(r"^WI(?![A-Z])|WRITE.*IM(?:AGE|G)", upper):
        yield from ("write_imagef", "write_imagei")


def _functions(name: str, counts: set[int], language: str) -> Iterator[Definition]:
    if len(counts) != 1 or (count := max(counts)) > _MAX_PARAMETERS:
        yield f"{name}(...)", "(0)"
        return
    if language == "opencl":
        yield from ((name, builtin) for builtin in _builtins(name, count))
    parameters = [chr(ord("a") + index) for index in range(count)]
    head, width = f"{name}({','.join(parameters)})", _width(name) if language == "opencl" else ""
    # These use every argument, so that a fault in one still shows.
    results = [f"(float{width})0", "0"] if width else ["0"]
    stubs = [f"({''.join(f'(void)({each}),' for each in parameters)}{result})" for result in results]
    simple = [f"({'+'.join(parameters) or 0})", *(f"({each})" for each in parameters[:2])]
    moves_data = re.search("READ|WRITE|LOAD|STORE", name.upper())
    for text in (*stubs, *simple) if moves_data else (simple[0], *stubs, *simple[1:]):
        yield head, text
    yield head, ""


def by_role(name: str, role: Role | None, counts: set[int], language: str) -> list[Definition]:
    """`counts` are the numbers of arguments that it is called with."""
    types = [(name, text) for text in _types(name, language)]
    values = [(name, text) for text in _VALUES]
    match role:
        case "function":
            listed = list(_functions(name, counts, language))
        case "type":
            listed = [*types, (name, "")]
        case "qualifier":
            listed = [(name, ""), *types[:1]]
        case None if re.search(r"TYPE|FLOAT|REAL|^T\d*$", name.upper()):
            listed = [*types, *values]
        case _:
            listed = [*values, *types[:1]]
    return list(dict.fromkeys(listed))


def by_pasting(name: str, before: str, after: str, known: Iterable[str], language: str) -> list[Definition]:
    """For a macro that `##` puts between two texts. The result might be one of the `known` names."""
    texts = [
        word[len(before) : len(word) - len(after)]
        for word in sorted(known)
        if word.startswith(before) and word.endswith(after) and len(word) > len(before + after)
    ][:4]
    if before.endswith("_image"):
        texts += "f", "i"
    elif BUILTIN_TYPE.fullmatch(before.rpartition("_")[2]) or before.startswith(("vload", "vstore")):
        texts = ["4", "2", *texts]
    elif before in ("", "convert_", "as_") and (before or after[:1].isdigit() or not texts):
        texts = [*_types(name, language), *texts]
    return [(name, text) for text in dict.fromkeys([*texts, "float", "4", "1"])]


def with_family(definition: Definition, guesses: dict[str, Definition]) -> dict[str, Definition]:
    """The guesses with a new type for one macro, and for those named after it, as `REAL4` is after `REAL`."""
    name, text = definition
    stem, base = name.removesuffix(_width(name)), text.removesuffix(_width(name))
    old = re.compile(rf"(?<![a-z]){re.escape(guesses[name_of(name)][1].removesuffix(_width(name)))}(?=\d*\b)")
    is_type = BUILTIN_TYPE.fullmatch(text) and BUILTIN_TYPE.fullmatch(guesses[name_of(name)][1])
    family = re.compile(rf"(?:^|_){re.escape(stem)}_?\d*$")
    changed = {
        other: (head, old.sub(base, own))
        for other, (head, own) in guesses.items()
        if is_type and base.isalpha() and family.search(other)
    }
    return guesses | changed | {name_of(name): definition}


def in_half_precision(text: str) -> str:
    return "h" if text == "f" else re.sub(r"(?<=_image)f$", "h", _FLOAT.sub("half", text))
