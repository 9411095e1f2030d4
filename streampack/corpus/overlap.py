"""Make sure that nothing is both trained on and held out."""

from dataclasses import dataclass
from itertools import product

from streampack.config import SourceConfig
from streampack.corpus.fingerprint import parsing
from streampack.corpus.inputs import find_inputs
from streampack.corpus.splits import Interval, split_interval
from streampack.errors import ConfigError, StreampackError
from streampack.formats import Format
from streampack.formats.memory import SYNTHETIC


@dataclass
class _Share:
    """A share is the part of some files that one source reads."""

    name: str
    config: SourceConfig
    files: dict[object, str]  # their names by their identities, in order
    interval: Interval
    formats: list[type[Format]]

    @classmethod
    def find(cls, name: str, config: SourceConfig) -> _Share | None:
        try:
            if str(config.path).startswith(SYNTHETIC):
                return cls(name, config, {config.path: config.path}, split_interval(config, False, False), [])
            inputs, interval = find_inputs(config.path, config, quietly=True)
        except StreampackError:  # whoever opens the source will be told
            return None
        return cls(name, config, {item.identity: item.name for item in inputs}, interval, list(map(type, inputs)))

    @property
    def places(self) -> object:
        """Give a value that is equal for two sources in which a record has the same place in the interval."""
        return list(self.files), self.formats, parsing(self.config)


def refuse_overlap(training: dict[str, SourceConfig], held_out: dict[str, SourceConfig]) -> None:
    for trained, held in product(_shares(training), _shares(held_out)):
        shared = [name for identity, name in held.files.items() if identity in trained.files]
        (low, high), (other_low, other_high) = trained.interval, held.interval
        is_apart = trained.places == held.places and (high <= other_low or other_high <= low)
        if shared and not is_apart:
            raise ConfigError(
                f"split={held.config.split!r} of source {held.name!r} would read records that source {trained.name!r} "
                f"trains on, in {shared[:3]}. Give it files of its own; or give both the same files, `holdout`, "
                "`format` and `document`."
            )


def _shares(sources: dict[str, SourceConfig]) -> list[_Share]:
    return [share for name, config in sources.items() if (share := _Share.find(name, config))]
