import re
import runpy

import pytest
from helpers.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_examples_of_your_own_kernels():
    source, schedule = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/own-kernels.md").read_text(), re.DOTALL
    )
    exec(source, names := {})
    assert all((t.status == "wrong") == (t.config["TILE"] == 48) for t in names["result"].trials)
    assert (names["y"] == 2 * names["x"]).all()
    exec(schedule, names)
    assert [trial.status for trial in names["result"].trials] == ["ok"] * 4
