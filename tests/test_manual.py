"""The manual: its links, the messages that it quotes, and every block of Python in it."""

import ast
import contextlib
import io
import re

import pytest
from helpers.support import ROOT, need_device, need_module

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
# A block of Python, and perhaps what it prints.
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
# The examples of these pages search for many seconds, or compile with PyTorch.
SLOW_PAGES = "README.md", "gemm.md", "graphs.md", "models.md", "pytorch.md", "sparse.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def is_slow(page):
    return name_of(page) in SLOW_PAGES or page.parent.name == "tutorials"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / file if file else page).read_text()
        headings = [re.sub(r"[^\w -]", "", each).lower() for each in re.findall(r"(?m)^#+ (.*)", text)]
        assert anchor in ["", *(each.replace(" ", "-") for each in headings)]


@pytest.mark.slow
def test_troubleshooting_quotes_messages_that_the_source_has():
    """A message is put together from several strings, so each part between two `...` is looked for."""
    trees = (ast.parse(file.read_text()) for file in (ROOT / "src").rglob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(each for each in constants if isinstance(each, str))
    messages = re.findall(r"(?m)^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert messages
    assert [
        part for message in messages for part in message.split("...") if part.strip() not in strings
    ] == []


def require_what_it_uses(code):
    code = re.sub(r"#.*", "", code)
    for module in re.findall(r"(?m)^(?:import|from) (torch|cupy|jax|pyopencl|dask|distributed)\b", code):
        need_module(module, {"pyopencl": "opencl", "dask": "distributed"}.get(module))
    for kind in re.findall(r"""["'](cuda|opencl)(?::\d+)?["']""", code):
        need_device(kind)


def is_shown_by(printed, shown):
    """In what a page shows, `...` stands for any text, such as a time."""
    pattern = ".*".join(map(re.escape, shown.rstrip("\n").split("...")))
    return re.fullmatch(pattern, printed.rstrip("\n"), re.DOTALL)


def run_page(page, folder):
    """Runs the blocks in order, in one namespace, and returns a copy of that from after each.

    A page that shows what one block prints must show what all do. A block that needs an absent device or
    package is left out, and the test skips once the others have run.
    """
    text, names, copies, skipped = page.read_text(), {}, [], None
    shows_output = any(shown for _, shown in BLOCK.findall(text))
    for block in BLOCK.finditer(text):
        code, shown = block.groups("")
        try:
            require_what_it_uses(code)
        except pytest.skip.Exception as reason:
            skipped = reason
            continue
        # A traceback then gives the page's own line numbers.
        padding = "\n" * text.count("\n", 0, block.start(1))
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(padding + code, page, "exec"), names)
        if shows_output:
            assert is_shown_by(printed.getvalue(), shown), f"it printed\n{printed.getvalue()}"
        copies.append(dict(names))
    if skipped:
        raise skipped
    return copies


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if is_slow(page) else [])
        for page in PAGES
        if "```py" in page.read_text() and page.name not in ("CHANGELOG.md", "own-kernels.md")
    ],
)
def test_every_block_of_python_runs(page, tmp_path):
    assert len(run_page(page, tmp_path)) == page.read_text().count("```py")


def test_the_examples_of_your_own_kernels_find_what_the_page_says(tmp_path):
    source, function, sizes, schedule = run_page(ROOT / "docs" / "own-kernels.md", tmp_path)
    assert all((t.status == "wrong") == (t.config["TILE"] == 48) for t in source["result"].trials)
    assert (source["y"] == 2 * source["x"]).all()
    assert abs(function["sums"] - function["matrix"].sum(0)).max() < 1e-9
    assert {n: len(each.trials) for n, each in sizes["result"].sizes.items()} == {96: 3, 4096: 3}
    assert [trial.status for trial in schedule["result"].trials] == ["ok"] * 4
