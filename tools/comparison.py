#!/usr/bin/env python3
"""Draw docs/comparison.svg from the table of loaders in docs/benchmarks.md, so that the figures stand once."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "Text to shuffled GPT-2 batches on one core, in millions of tokens a second"
WIDTH, TOP, ROW_HEIGHT, BARS_LEFT, LONGEST_BAR = 680, 44, 30, 230, 390


def rates():
    table = (DOCS / "benchmarks.md").read_text().partition("| loader | rate |")[2].partition("\n\n")[0]
    return {name: float(rate) for name, rate in re.findall(r"^\| (.+?) \| ([\d.]+) \|", table, re.MULTILINE)}


def drawing(rates):
    height = TOP + ROW_HEIGHT * len(rates) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img"',
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<title>{TITLE}</title><rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="16" y="26" font-weight="bold">{TITLE}</text>',
    ]
    for row, (name, rate) in enumerate(rates.items()):
        top = TOP + ROW_HEIGHT * row
        length = round(LONGEST_BAR * rate / max(rates.values()))
        colour = "#0b62c4" if name == "streampack" else "#9aa4af"
        parts.append(f'<text x="{BARS_LEFT - 10}" y="{top + 16}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{BARS_LEFT}" y="{top}" width="{length}" height="22" fill="{colour}"/>')
        parts.append(f'<text x="{BARS_LEFT + length + 8}" y="{top + 16}">{rate:g}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "comparison.svg").write_text(drawing(rates()))
