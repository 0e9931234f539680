"""What a kernel's source says of its entry's parameters, as far as that shows without a compiler."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

_COMMENT = re.compile(r'//[^\r\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*+"?', re.DOTALL)
_QUALIFIERS = re.compile(r"\b(?:_*(?:const|constant|global|volatile|restrict|signed|register)_*)\b|\bstd::")
_SPELLINGS = {
    "bool": "bool,_Bool",
    "int8": "char,int8_t",
    "uint8": "unsigned char,uchar,uint8_t",
    "int16": "short,short int,int16_t",
    "uint16": "unsigned short,ushort,uint16_t",
    "int32": "int,int32_t",
    "uint32": "unsigned,unsigned int,uint,uint32_t",
    "int64": "long,long int,long long,long long int,int64_t,ptrdiff_t,ssize_t",
    "uint64": "unsigned long,unsigned long long,ulong,uint64_t,size_t",
    "float16": "half,__half,_Float16",
    "float32": "float",
    "float64": "double",
}
_DTYPES = {spelling: np.dtype(name) for name, each in _SPELLINGS.items() for spelling in each.split(",")}


@dataclass(frozen=True)
class Parameter:
    name: str
    is_pointer: bool | None
    """None where a type of the user's own may hide one."""
    is_const: bool
    dtype: np.dtype[Any] | None
    """None for a type that is not a plain number."""
    is_local: bool = False
    """Whether it points to OpenCL's local memory, which no caller gives."""


def declared(source: str, entry: str) -> list[Parameter] | None:
    """None if macros or several definitions leave them in doubt."""
    text, name = _COMMENT.sub(" ", source), re.escape(entry.partition("<")[0].rpartition("::")[2].strip())
    lists = re.findall(rf"[\w*)]\s*\b{name}\s*\(([^()]*)\)\s*(?:noexcept\s*)?\{{", text)
    if len(lists) != 1 or re.search(r"[#<]", lists[0]):
        return None
    texts = [each for each in lists[0].split(",") if each.strip() not in ("", "void")]
    parameters = [_parameter(each) for each in texts]
    return None if None in parameters else [each for each in parameters if each]


def _parameter(text: str) -> Parameter | None:
    text = text.partition("=")[0]
    ahead, is_pointer = re.split(r"\[", text)[0], bool(re.search(r"[*\[]", text))
    *words, name = re.findall(r"\w+", _QUALIFIERS.sub(" ", ahead)) or [""]
    is_local = is_pointer and not {"local", "__local"}.isdisjoint(words)
    if not words:
        return None
    dtype = _DTYPES.get(" ".join(words)) if ahead.count("*") < 2 else None
    is_const = bool(re.search(r"\b_*const(?:ant)?\b", ahead.partition("*")[0]))
    return Parameter(name, is_pointer or (None if dtype is None else False), is_const, dtype, is_local)
