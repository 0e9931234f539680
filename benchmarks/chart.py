"""Draws the README's table of ratios.

python benchmarks/chart.py > docs/speed.svg
"""

import re
from html import escape
from pathlib import Path

ROW = re.compile(r"^\| (.+?) \| (.+?) \| (.+?) \| ([\d.]+)x \| ([\d.]+)x \|$", re.MULTILINE)
LEFT, UNIT, PITCH, TOP = 400, 75, 24, 34


def chart(readme):
    rows = ROW.findall(readme.replace("`", ""))
    bottom = TOP + PITCH * len(rows)
    width = LEFT + UNIT * max(float(row[3]) for row in rows) + 50
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {bottom + 24}" width="{width:g}"'
    yield ' font-family="sans-serif" font-size="12" fill="#222">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{LEFT}" y="18">Speed-up: the worst case (dark) and the mean</text>'
    for place, (workload, device, peer, mean, worst) in enumerate(rows):
        y, label = TOP + PITCH * place, f"{workload}; {device.split(',')[0]}, {re.split(',| at ', peer)[0]}"
        yield f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>'
        for ratio, colour in (mean, "#8db8e8"), (worst, "#2563a8"):
            yield f'<rect x="{LEFT}" y="{y}" width="{UNIT * float(ratio):g}" height="16" fill="{colour}"/>'
        yield f'<text x="{LEFT + UNIT * float(mean) + 6:g}" y="{y + 12}">{mean}x</text>'
    yield f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#d9480f" stroke-width="1.5"/>'
    yield f'<text x="{LEFT + UNIT}" y="{bottom + 14}" text-anchor="middle">1x: the peer</text>'
    yield "</svg>"


if __name__ == "__main__":
    print(*chart((Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")), sep="\n")
