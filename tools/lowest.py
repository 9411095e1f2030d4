#!/usr/bin/env python3
"""Print each direct dependency pinned to its lower bound, for pip. Arguments: the extras to include."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parent.parent / "pyproject.toml").read_text())["project"]
extras = [requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra]]
for requirement in [*project["dependencies"], *extras]:
    print(requirement.replace(">=", "==", 1))
