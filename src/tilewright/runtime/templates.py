"""Jinja templates: the rules that all of ours follow, and those that put kernel files together."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tilewright.runtime.sources import read_source


def environment_for(folder: Path, **options: Any) -> jinja2.Environment:
    """A name that a template is not given is an error, and a tag's own line break is dropped."""
    loader = jinja2.FileSystemLoader(folder)
    return jinja2.Environment(loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined, **options)


@cache
def kernel_template(path: Path) -> jinja2.Template:
    """In it, `source(name)` is the text of a kernel file in the same folder."""
    folder = path.parent
    environment = environment_for(folder)
    return environment.get_template(path.name, globals={"source": lambda file: read_source(folder / file)})
