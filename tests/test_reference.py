"""The API reference has every public name, and their docstrings have what it shows."""

import ast
import inspect
import re
import textwrap
from importlib import import_module

import pytest
from helpers.support import ROOT, need_module

import tilewright as tw

MODULES = ["tilewright", "tilewright.nn"]
MODULES += [f"tilewright.{name}" for name in tw.__all__ if (ROOT / "src" / "tilewright" / name).is_dir()]
REFERENCE = "\n".join(page.read_text() for page in sorted((ROOT / "docs" / "reference").glob("*.md")))
# The paths for which the site shows a docstring, and the functions such as `te.sin` that share one table.
FROM_DOCSTRINGS = set(re.findall(r"(?m)^::: (\S+)", REFERENCE))
IN_TABLE = {
    f"tilewright.{name}"
    for cell in re.findall(r"(?m)^\| (`te\..*?) \|", REFERENCE)
    for name in re.findall(r"`(.+?)`", cell)
}
ALIASES = {"tilewright.ragged.sequence"}


def public_objects(module_name):
    if module_name == "tilewright.nn":
        need_module("torch")
    module = import_module(module_name)
    found = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {path: each for path, each in found.items() if not inspect.ismodule(each)}


def section(docstring, title):
    found = re.search(rf"(?m)^{title}:\n((?:\n*    .*)+)", docstring)
    return textwrap.dedent(found[1]) if found else ""


@pytest.mark.parametrize("module", MODULES)
def test_no_public_name_is_missing(module):
    assert set(public_objects(module)) - FROM_DOCSTRINGS - IN_TABLE - ALIASES == set()


def test_the_table_of_mathematics_has_only_public_names():
    assert IN_TABLE - set(public_objects("tilewright.te")) == set()


@pytest.mark.parametrize("module", MODULES)
def test_public_functions_describe_their_arguments_and_result_and_have_an_example(module):
    for path, function in public_objects(module).items():
        if path in IN_TABLE or not inspect.isfunction(function):
            continue
        docstring, signature = inspect.getdoc(function), inspect.signature(function)
        entries = re.findall(r"(?m)^(\S[^:\n]*):", section(docstring, "Args"))
        described = {name.lstrip("*") for entry in entries for name in entry.split(", ")}
        assert described == set(signature.parameters), path
        assert section(docstring, "Returns") or signature.return_annotation is None, path
        assert ast.parse(section(docstring, "Example")).body, path
