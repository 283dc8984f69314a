"""Draws docs/speed.svg from the table in performance.md: `python -m docs.make_plot`."""

import re
from pathlib import Path

DOCS = Path(__file__).parent
LEFT, UNIT, ROW = 80, 240, 28  # pixels: before the bars, for a ratio of 1, and for each bar


def plot(ratios: list[tuple[str, str]]) -> str:
    bottom = ROW * len(ratios)
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="580" height="{bottom + ROW}">']
    parts.append('<g font-family="sans-serif" font-size="14" fill="#777">')
    for row, (name, ratio) in enumerate(ratios):
        top, width = row * ROW, round(float(ratio) * UNIT)
        parts.append(f'<text y="{top + 19}">{name}</text>')
        parts.append(f'<rect x="{LEFT}" y="{top + 4}" width="{width}" height="20" fill="#3b82f6"/>')
        parts.append(f'<text x="{LEFT + width + 6}" y="{top + 19}">{ratio}</text>')
    parts.append(f'<path d="M{LEFT + UNIT} 0v{bottom + 6}" stroke="#f59e0b" stroke-width="2"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 22}" text-anchor="middle">vLLM</text>')
    return "\n".join([*parts, "</g></svg>\n"])


if __name__ == "__main__":
    table = (DOCS / "performance.md").read_text().partition("## Over HTTP")[0]
    (DOCS / "speed.svg").write_text(plot(re.findall(r"^\| `(\w+)` .* ([\d.]+) \|$", table, re.MULTILINE)))
