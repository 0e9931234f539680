"""Writes the README's tables of speed-ups and their chart, docs/speed.svg, from results.json.

python benchmarks/chart.py
"""

import math
import re
from html import escape
from itertools import groupby
from pathlib import Path

import recording

ROOT = Path(__file__).parents[1]
README, CHART = ROOT / "README.md", ROOT / "docs" / "speed.svg"
TABLE = re.compile(r"(<!-- benchmarks/chart.py: (.+) -->\n\n)(?:\|.*\n)+")
# In pixels: the width of the labels, a factor of two on the axis, and the height of a row.
LABELS, DOUBLING, PITCH = 380, 96, 32
GAIN, LOSS = "#6ea8e0", "#f0a07a"


def ratio(value, target=None):
    """With one more digit where rounding would hide that the target was missed."""
    digits = 2 if value < 10 else 1
    if target and value < target <= round(value, digits):
        digits += 1
    return f"{value:.{digits}f}x"


def mean_and_worst(row):
    """A row with a single case has no worst one."""
    mean, *others = (figure["value"] for figure in row["figures"])
    return mean, min(others, default=None)


def missed_targets(row):
    return ", ".join(
        f"{figure['target']:g}x{suffix}"
        for figure, suffix in zip(row["figures"], ("", " at worst"), strict=False)
        if figure["target"] and figure["value"] < figure["target"]
    )


def table(rows):
    lines = [["Workload", "Hardware", "Against", "Speed-up", "Worst", "Missed target"], ["---"] * 6]
    for row in rows:
        (mean, worst), targets = mean_and_worst(row), [figure["target"] for figure in row["figures"]]
        shown = f"**{ratio(mean, targets[0])}**", ratio(worst, targets[-1]) if worst else ""
        figures = *shown, missed_targets(row)
        lines.append([row["workload"], row["hardware"], row["against"], *figures])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def with_tables(readme, rows):
    """Replaces the table under each marker with the rows of the section that the marker names."""
    return TABLE.sub(
        lambda found: found[1] + table(row for row in rows if row["section"] == found[2]), readme
    )


def text(x, y, content, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(content.replace("`", ""))}</text>'


def bar(row, y, x_of):
    mean, worst = mean_and_worst(row)
    yield text(LABELS - 8, y + 11, row["workload"], 'text-anchor="end"')
    details = f"{row['hardware']}; against {row['against']}"
    yield text(LABELS - 8, y + 24, details, 'text-anchor="end" font-size="10" fill="#666"')
    left, right = sorted([x_of(1), x_of(mean)])
    colour = GAIN if mean >= 1 else LOSS
    yield f'<rect x="{left:.1f}" y="{y + 4}" width="{right - left:.1f}" height="18" fill="{colour}"/>'
    if worst:
        yield f'<circle cx="{x_of(worst):.1f}" cy="{y + 13}" r="3"/>'
    yield text(right + 6, y + 17, ratio(mean))


def chart(rows):
    """Bars start at 1x on a logarithmic axis, so a loss points to the left."""
    powers = [math.log2(figure["value"]) for row in rows for figure in row["figures"]]
    least, most = math.floor(min(0, *powers)), math.ceil(max(0, *powers))

    def x_of(value):
        return LABELS + 8 + DOUBLING * (math.log2(value) - least)

    bars, y = [], 36
    for section, own in groupby(rows, lambda row: row["section"]):
        bars.append(text(8, y + 14, section, 'font-size="14" font-weight="bold"'))
        y += 22
        for row in own:
            bars += bar(row, y, x_of)
            y += PITCH
    width = x_of(2**most) + 50
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {y + 28}" width="{width:g}"',
        ' font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(8, 18, "Speed-up on a logarithmic scale. A dot marks the worst case."),
    ]
    for power in range(least, most + 1):
        x = x_of(2**power)
        lines.append(f'<path d="M{x:.0f} 30V{y + 4}" stroke="{"#ddd" if power else "#222"}"/>')
        lines.append(text(x, y + 18, f"{2**power:g}x", 'text-anchor="middle"'))
    return "\n".join([*lines, *bars, "</svg>\n"])


if __name__ == "__main__":
    results = recording.read()
    README.write_text(with_tables(README.read_text(encoding="utf-8"), results), encoding="utf-8")
    CHART.write_text(chart(results), encoding="utf-8")
