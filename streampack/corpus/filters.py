"""Filters say what phases leave out of a source."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from streampack.config.schema import Conditions


@dataclass(frozen=True)
class Filters:
    exclude: list[str] = field(default_factory=list)
    where: Conditions = field(default_factory=list)

    def excludes(self, name: str) -> bool:
        return any(is_named(name, pattern) for pattern in self.exclude)


def is_named(name: str, pattern: str) -> bool:
    """Tell whether a pattern matches a file's whole path, or any end of it that starts a name."""
    path = "/" + name.partition("::")[0]
    pattern = pattern.removeprefix("./")
    return name == pattern or path.endswith(f"/{pattern}") or fnmatchcase(path, f"*/{pattern}")


NO_FILTERS = Filters()
