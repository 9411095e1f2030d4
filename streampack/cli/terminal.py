"""Print reports in such a way that text from a corpus cannot drive the terminal."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Control characters other than tab and newline, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def report(figures: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    width = max(map(len, figures), default=0)
    for name, value in figures.items():
        label = indent + printable(name.replace("_", " "))
        if isinstance(value, Mapping):
            print(label)
            report(value, False, indent + "  ")
        else:
            print(f"{label:<{width + len(indent)}}  {figure(value)}")
