"""The pages, as text and in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers.checking import check_body
from helpers.support import absent

from tilewright.report import roofs
from tilewright.report.html import write_check_page, write_page
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary, Node
from tilewright.runtime.registry import open_device
from tilewright.tuning.records import Result, Trial, ranked

MARKUP = '</script></pre><img src=x onerror="document.title=1">'
FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"
PROBE = """<script>addEventListener("load", () => {
  const table = [...document.querySelectorAll("table")].at(-1);
  const heads = [...table.querySelectorAll("th button")];
  const column = name => {
    const place = heads.findIndex(head => head.textContent === name);
    return [...table.tBodies[0].rows].map(row => row.cells[place].textContent);
  };
  const click = name => (heads.find(head => head.textContent === name).click(), column(name));
  const seen = {first: column("Time"), up: click("size"), down: click("size")};
  seen.slow = click("Time") && click("Time");
  table.closest(".sortable").querySelector(".more").click();
  seen.more = column("Time").length;
  seen.details = click("Detail");
  seen.images = [...document.images].map(image => [image.naturalWidth, image.naturalHeight]);
  seen.source = document.querySelector(".source").textContent;
  seen.title = document.title;
  seen.fits = document.documentElement.scrollWidth <= innerWidth;
  document.body.textContent = JSON.stringify(seen);
})</script>"""
# The designs whose text lies wholly in the visible part of the table, before and after sorting.
DESIGN_PROBE = """<script>addEventListener("load", () => {
  const table = document.querySelector("table"), heads = [...table.querySelectorAll("th button")];
  const head = name => heads.find(each => each.textContent === name);
  const isVisible = cell => {
    const range = new Range();
    range.selectNodeContents(cell);
    const right = Math.min(...[cell, table.parentNode].map(each => each.getBoundingClientRect().right));
    return [...range.getClientRects()].every(box => box.right <= right);
  };
  const readable = () => [...table.tBodies[0].rows]
    .map(row => row.cells[heads.indexOf(head("Design"))]).filter(isVisible).map(cell => cell.textContent);
  const first = readable();
  head("Time").click();
  head("Time").click();
  document.body.textContent = JSON.stringify({first, sorted: readable()});
})</script>"""
# Finds the line on which each character of the command is drawn.
COMMAND_PROBE = r"""<script>addEventListener("load", () => {
  const code = [...document.querySelectorAll("code, pre")]
    .find(each => each.textContent.startsWith("clang -D"));
  const tops = [], walker = document.createTreeWalker(code, NodeFilter.SHOW_TEXT), range = new Range();
  for (let node; node = walker.nextNode();) {
    for (let index = 0; index < node.length; index++) {
      range.setStart(node, index);
      range.setEnd(node, index + 1);
      tops.push(Math.round(range.getBoundingClientRect().top));
    }
  }
  const broken = [...code.textContent.matchAll(/\S+/g)]
    .filter(word => tops[word.index] !== tops[word.index + word[0].length - 1]).map(word => word[0]);
  getSelection().selectAllChildren(code);
  const copied = getSelection().toString(), fits = document.documentElement.scrollWidth <= innerWidth;
  document.body.textContent = JSON.stringify({lines: new Set(tops).size, broken, copied, fits});
})</script>"""


def result_of(trials, **facts):
    return Result(next(iter(ranked(trials)), None), tuple(trials), len(trials), 1.0, **facts)


def passed(seconds, **config):
    return Trial(config, "ok", seconds, score=seconds)


@pytest.fixture
def page(tmp_path):
    def write(*sections):
        write_page(tmp_path / "page.html", sections)
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


def words(page):
    bare = re.sub(r"<(script|style)\b.*?</\1>|<[^>]*>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(bare).split())


def in_browser(text, folder, width=500):
    """The JSON that the page's probe leaves as its body."""
    if not (chromium := shutil.which("chromium")):
        absent("chromium", "Chromium is not installed")
    probed = folder / "probed.html"
    probed.write_text(text, encoding="utf-8")
    command = [chromium, "--headless", "--no-first-run", *(f"--disable-{flag}" for flag in FLAGS)]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={folder / 'profile'}", f"--window-size={width},800"]
    command += ["--dump-dom", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body[^>]*>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.slow
def test_in_a_browser_columns_sort_by_value_and_text_stays_text(page, tmp_path):
    trials = [Trial({}, "crash", detail=MARKUP), *(passed((301 - i) * 1e-5, size=i) for i in range(1, 301))]
    graph = Node(("top",), (Node(("wide " * 50,)), Node((MARKUP,))))
    summary = KernelSummary(note=MARKUP, source=MARKUP, shape=(2, 3), pattern="901\n090", graph=graph)
    seen = in_browser(page(Section(result_of(trials, title=MARKUP + "x" * 200), summary)) + PROBE, tmp_path)
    assert seen["first"][:2] == ["10.0 us", "20.0 us"]
    assert seen["up"] == [str(size) for size in range(1, 101)]
    assert seen["down"] == [str(size) for size in range(300, 200, -1)]
    assert seen["slow"][:2] == ["3.00 ms", "2.99 ms"]
    assert seen["more"] == 301
    assert seen["details"][:2] == [MARKUP, ""]
    assert (seen["source"], seen["title"]) == (MARKUP, MARKUP + "x" * 200)
    assert seen["images"] == [[3, 2]]
    assert seen["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [500, 1200])
def test_in_a_browser_each_design_can_be_read_to_its_end_without_scrolling(page, tmp_path, width):
    stem = "tilewright_gemm_00_basic_matmul_fp32xRowMajor_fp32xRowMajor_fp32xRowMajor_128x64x256_128x64x256"
    designs = [f"{stem}_swizzle1x1_rows{rows}" for rows in (4, 8, 12)]
    trials = [
        replace(passed(number * 1e-3, **{f"parameter_{i}": number for i in range(12)}), design=design)
        for number, design in enumerate(designs, 1)
    ]
    seen = in_browser(page(Section(result_of(trials))) + DESIGN_PROBE, tmp_path, width)
    assert seen == {"first": designs, "sorted": designs[::-1]}


@pytest.mark.slow
def test_in_a_browser_a_command_wraps_only_between_its_words_and_is_copied_unchanged(tmp_path):
    record = check_body(tmp_path, "x[0] = undeclared;").to_json()
    flags = " ".join(f"-DTILE_{'X' * count}=1 -cl-no-stdinc" for count in range(12))
    command = f"clang {flags} '-DPAIR=a  <b>' /{'long-folder/' * 12}k.cl"
    record["failures"][0]["command"] = command
    write_check_page(tmp_path / "page.html", record)
    seen = in_browser((tmp_path / "page.html").read_text(encoding="utf-8") + COMMAND_PROBE, tmp_path)
    assert seen["lines"] > 5
    # Only the path is wider than a line.
    assert seen["broken"] == [command.split()[-1]]
    assert (seen["copied"], seen["fits"]) == (command, True)


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([], "Searchno trial was run"),
        ([passed(2e-3, tile=8)], "2.00 mstime per call, measured during the search"),
        (
            [passed(1e-3, tile=8), passed(1e-3, tile=[1, 2]), passed(1e-3, tile=None)],
            "no statistically significant effect",
        ),
        ([Trial({"tile": 8}, "timeout", detail="no result")], "1 timeout no result"),
        ([passed(1e-9, tile=1), passed(1e4, tile=2)], "10,000 s"),
    ],
)
def test_a_page_needs_few_trials_and_no_summary_or_network(page, trials, expected):
    text = page(Section(result_of(trials), KernelSummary()))
    assert expected in words(text)
    assert "Roofline" not in text
    assert not re.search(r"https?:|<link|src=|url\(", text)


def test_a_page_of_20000_trials_stays_small(page):
    rng = np.random.default_rng(0)
    rows = zip(rng.uniform(1, 2, 20_000).tolist(), *rng.integers(1, 5, (3, 20_000)).tolist(), strict=True)
    text = page(
        Section(result_of([passed(noise * a, a=a, b=b, c=c) for noise, a, b, c in rows]), KernelSummary())
    )
    assert len(text) < 1_500_000
    assert text.count("<tr") == 101
    assert "no statistically significant effect was found for b, c." in words(text)


def test_several_sections_have_an_overview_that_links_to_them(page):
    timed = KernelSummary(title="web\udcff.mtx", flops=4e6, seconds=1e-3, peer="SciPy", peer_seconds=3e-3)
    text = page(Section(result_of([]), timed), Section(result_of([], title="road"), KernelSummary()))
    assert "web?.mtx1.00 ms4.003.00x0 road0" in words(text)
    assert (
        re.findall('href="#(problem-.)"', text)
        == re.findall('id="(problem-.)"', text)
        == ["problem-1", "problem-2"]
    )


def test_the_time_of_another_design_is_not_given_for_the_portrayed_one(page):
    trials = [replace(passed(1e-3, a=1), design="fast"), replace(passed(4e-3, a=2), design="slow")]
    assert "4.00 mstime per call" in words(page(Section(result_of(trials), KernelSummary(design="slow"))))
    assert "per call" not in words(page(Section(result_of(trials), KernelSummary(design="untried"))))


def reading(page, axis, position):
    """A position in the last chart as a value, by interpolating between its first and last labels."""
    ticks = re.findall(
        rf'<text class="{axis}"[^>]*? {axis}="([\d.]+)"[^>]*>([\d.,]+)<', page.split("<svg")[-1]
    )
    (start, low), (end, high) = (
        (float(at), float(text.replace(",", ""))) for at, text in (ticks[0], ticks[-1])
    )
    return low * (high / low) ** ((float(position) - start) / (end - start))


def test_the_curve_falls_only_where_a_trial_beats_all_before_it(page):
    text = page(
        Section(result_of([passed(ms * 1e-3, a=ms) for ms in (80, 90, 20, 40, 5, 6)]), KernelSummary())
    )
    heights = re.findall(r"[ML][\d.]+ ([\d.]+)", re.search('class="best" d="(.*?)"', text)[1])
    assert [reading(text, "y", y) for y in heights] == pytest.approx([80, 80, 20, 20, 5, 5], rel=0.01)
    assert "16.00xspeed-up over the first trial" in words(text)


@pytest.fixture
def on_cpu():
    summary = KernelSummary(device="cpu", threads=1, flops=8e6, nbytes=4e6, arithmetic="float32")
    return Section(result_of([passed(1e-3)], device=open_device("cpu", 1).info.identity), summary)


@pytest.fixture
def measuring(monkeypatch):
    """Sets what the device measures, in GB/s and GFLOP/s. The cache holds only the 4 MB of `on_cpu`."""

    def set_roofs(memory, cache, peak):
        monkeypatch.setattr(roofs, "read_bandwidth", lambda device: memory * 1e9)
        monkeypatch.setattr(
            roofs, "cache_bandwidth", lambda device, size: (cache if size <= 4e6 else memory) * 1e9
        )
        monkeypatch.setattr(roofs, "_peak", lambda info, arithmetic: peak * 1e9)

    return set_roofs


def ridge_of(text, line="roof"):
    ridge = re.search(rf'class="{line}" d="M.*?L(\S+) ([\d.]+)', text).groups()
    return [reading(text, axis, at) for axis, at in zip("xy", ridge, strict=True)]


def test_a_kernel_whose_data_stays_in_cache_is_drawn_under_a_cache_roof(page, on_cpu, measuring):
    measuring(memory=2, cache=20, peak=100)
    text = page(on_cpu)
    assert "20% of the cache bandwidth (20.0 GB/s for 4.00 MB of data), 200% of the memory" in words(text)
    assert [*ridge_of(text), *ridge_of(text, "lower-roof")] == pytest.approx([5, 100, 50, 100], rel=0.01)
    assert re.findall(">(cache|memory)</text>", text) == ["cache", "memory"]
    assert "drawn through it" not in text
    text = page(replace(on_cpu, summary=replace(on_cpu.summary, nbytes=4e7, seconds=1.0)))
    assert re.findall(">(cache|memory)</text>", text) == ["memory"]


@pytest.mark.parametrize(
    ("measured", "share", "ridge"),
    [
        ((1, 2, 100), "200% of the cache bandwidth (2.00", [25, 100]),
        ((9, 16, 4), "200% of the arithmetic peak", [0.5, 8]),
    ],
)
def test_a_roof_that_the_kernel_beat_is_drawn_through_it_with_a_note(
    page, on_cpu, measuring, measured, share, ridge
):
    measuring(*measured)
    text = page(on_cpu)
    assert ridge_of(text) == pytest.approx(ridge, rel=0.01)
    assert share in words(text)
    assert "drawn through it" in text


def test_the_roofline_puts_the_kernel_under_the_measured_roofs(page, on_cpu, measuring):
    measuring(memory=10, cache=11, peak=100)
    text = page(on_cpu)
    assert "40% of the memory bandwidth (10.0 GB/s), and 8% of the arithmetic peak (100 GFLOP/s" in words(
        text
    )
    ours = re.search('cx="(.*?)" cy="(.*?)"', text).groups()
    ridge = re.search(r'class="roof" d="M.*?L(\S+) (\S+)L', text).groups()
    read = [reading(text, axis, at) for axis, at in zip("xyxy", (*ours, *ridge), strict=True)]
    assert read == pytest.approx([2, 8, 10, 100], rel=0.01)
    text = page(replace(on_cpu, summary=replace(on_cpu.summary, arithmetic="")))
    assert "40% of the memory bandwidth (10.0 GB/s). The arithmetic peak is not known" in words(text)


@pytest.mark.parametrize(
    "change", [{"device": "cuda:99", "threads": 0}, {"device": ""}, {"threads": 1000}, {}]
)
def test_no_roof_is_drawn_for_a_device_that_is_not_here(page, on_cpu, change):
    result = on_cpu.result if change else replace(on_cpu.result, device="cpu: another model, 1 thread")
    text = page(Section(result, replace(on_cpu.summary, **change)))
    assert "2.00 operations per byte. The device's limits are not known" in words(text)
    assert 'class="roof"' not in text


def test_the_kernel_behind_the_peak_does_the_operations_that_are_counted(device):
    target = open_device(device)
    if not target.info.float64:
        pytest.skip("the device has no float64")
    launch, threads, flops = roofs.workload(replace(target.info, units=1), "float64")
    sums = np.zeros(threads)
    buffer = target.upload(sums)
    target.prepare([launch])(target.stream, buffer.handle)
    target.read(buffer, sums)
    chains, steps = dict(launch.kernel.macros)["CHAINS"], launch.args[1]
    # Chain i starts at i + 1, and each step multiplies it by 1 + rate.
    numbers = sums.sum() / (1 + roofs.RATE) ** steps / ((chains + 1) / 2)
    assert 2 * numbers * steps == pytest.approx(flops, rel=1e-9)


def test_a_check_page_gives_each_failure_with_its_macros(tmp_path):
    body = "#if defined(A) && !defined(B)\nx[0] = x[1] <b> 1;\n#endif\n#if defined(A) && !defined(A)\n#endif"
    record = check_body(tmp_path, body).to_json()
    write_check_page(tmp_path / "page.html", record)
    text = words((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "1 failure in 4 variants" in text
    assert "x[0] = x[1] <b> 1; Macros A=1, without B Fails in1 variant" in text
    assert record["failures"][0]["command"] in text
    assert "k.c:5 #if defined(A) && !defined(A)" in text

    unchecked = [{"file": "other.cu", "reason": "no compiler", "excused": False}]
    files = [record["files"][0] | {"coverage": "pairs"}]
    write_check_page(
        tmp_path / "page.html", record | {"failures": [], "unchecked": unchecked, "files": files}
    )
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert '<h1 class="bad">No failures in 4 variants; 1 file not checked</h1>' in text
    assert "Only a sample of the variants was checked in 1 file" in text
