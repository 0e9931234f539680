"""Jinja templates: the rules that all of ours follow, and those that put kernel files together."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from tilewright.runtime import fingerprints
from tilewright.runtime.cache import keep_if_possible, recall
from tilewright.runtime.sources import read_source


def environment_for(folder: Path, trim_blocks: bool = True, **options: Any) -> jinja2.Environment:
    """A name that a template is not given is an error, and by default a tag's own line break is dropped."""
    loader = jinja2.FileSystemLoader(folder)
    return jinja2.Environment(
        loader=loader, trim_blocks=trim_blocks, undefined=jinja2.StrictUndefined, **options
    )


class _CompiledTemplates(jinja2.BytecodeCache):
    """Compiling a template takes longer than all the rest of making a small operator."""

    def _key(self, bucket: Bucket) -> list[object]:
        compiler = jinja2.__version__, sys.version, bucket.environment.trim_blocks, _own_digest()
        return ["template", bucket.key, bucket.checksum, *compiler]

    def load_bytecode(self, bucket: Bucket) -> None:
        if (stored := recall(self._key(bucket))) is not None:
            bucket.bytecode_from_string(stored)

    def dump_bytecode(self, bucket: Bucket) -> None:
        keep_if_possible(self._key(bucket), bucket.bytecode_to_string())


@cache
def _own_digest() -> str | None:
    """The options in this file shape the compiled code."""
    return fingerprints.of_file(__file__)


@cache
def kernel_template(path: Path, trim_blocks: bool = True) -> jinja2.Template:
    """In it, `source(name)` is the text of a kernel file in the same folder."""
    folder = path.parent
    environment = environment_for(folder, trim_blocks, bytecode_cache=_CompiledTemplates())
    return environment.get_template(path.name, globals={"source": lambda file: read_source(folder / file)})
