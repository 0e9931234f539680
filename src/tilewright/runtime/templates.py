"""Jinja templates that put kernel files together."""

from functools import cache
from pathlib import Path

import jinja2

from tilewright.runtime.kernel import read_source


@cache
def kernel_template(path: Path) -> jinja2.Template:
    """In it, `source(name)` is the text of a kernel file in the same folder."""
    folder = path.parent
    loader = jinja2.FileSystemLoader(folder)
    environment = jinja2.Environment(loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(path.name, globals={"source": lambda file: read_source(folder / file)})
