"""Filters say what phases leave out of a source."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from glob import has_magic

from streampack.config.schema import Conditions


@dataclass(frozen=True)
class Filters:
    exclude: list[str] = field(default_factory=list)
    where: Conditions = field(default_factory=list)

    def excludes(self, name: str) -> bool:
        return bool(self.exclude and self._patterns.matching(name))

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.exclude)


class Patterns:
    """A pattern matches a file's whole path, or any end of it that starts a name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._spellings: dict[str, list[str]] = {}
        for pattern in patterns:
            self._spellings.setdefault(pattern.removeprefix("./"), []).append(pattern)
        self._globs = [
            (_longest_literal(glob), re.compile(fnmatch.translate(f"*/{glob}")), glob)
            for glob in filter(has_magic, self._spellings)
        ]

    def matching(self, name: str) -> list[str]:
        """List the patterns that match a file."""
        path = "/" + name.partition("::")[0]
        found = [name, *(path[slash.end() :] for slash in re.finditer("/", path))]
        found += [glob for literal, regex, glob in self._globs if literal in path and regex.match(path)]
        return [pattern for one in found for pattern in self._spellings.get(one, ())]

    def files(self, names: Iterable[str]) -> dict[str, set[str]]:
        """Give the files that each pattern matches. A pattern that matches none is left out."""
        found: dict[str, set[str]] = {}
        for name in names if self._spellings else ():
            for pattern in self.matching(name):
                found.setdefault(pattern, set()).add(name)
        return found


def _longest_literal(glob: str) -> str:
    """Find a text that each of a glob's files has in its path, which rules out most files quickly."""
    return max(re.split(r"[*?]|\[.*\]", glob), key=len)


NO_FILTERS = Filters()
