"""The manual: its links, its chart, and every block of Python in it."""

import contextlib
import io
import re
import runpy

import pytest
from helpers.support import ROOT, need_device, need_module

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of Python, and perhaps what it prints.
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
# The examples of these pages search for many seconds, or compile with PyTorch.
SLOW_PAGES = "README.md", "gemm.md", "graphs.md", "models.md", "pytorch.md", "sparse.md"


def test_the_chart_shows_the_readmes_table():
    chart = runpy.run_path(ROOT / "benchmarks" / "chart.py")["chart"]
    assert list(chart(PAGES[0].read_text())) == (ROOT / "docs" / "speed.svg").read_text().splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / file if file else page).read_text()
        headings = [re.sub(r"[^\w -]", "", each).lower() for each in re.findall(r"(?m)^#+ (.*)", text)]
        assert anchor in ["", *(each.replace(" ", "-") for each in headings)]


def require_what_it_uses(code):
    code = re.sub(r"#.*", "", code)
    for module in re.findall(r"(?m)^(?:import|from) (torch|cupy|jax|pyopencl|dask|distributed)\b", code):
        need_module(module, {"pyopencl": "opencl", "dask": "distributed"}.get(module))
    for kind in re.findall(r"""["'](cuda|opencl)(?::\d+)?["']""", code):
        need_device(kind)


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
            assert printed.getvalue() == shown
        copies.append(dict(names))
    if skipped:
        raise skipped
    return copies


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in SLOW_PAGES else [])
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
