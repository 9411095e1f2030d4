"""Write self-contained HTML pages, in which a corpus's text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from streampack.cli.terminal import figure


def write_page(path: str, template: str, **values: Any) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("streampack.cli", "pages"), autoescape=True)
    environment.filters["figure"] = figure
    Path(path).expanduser().write_text(environment.get_template(template).render(values), "utf-8")
