"""Compare a held-out split with training: nothing is in both, and a file that training excludes is in neither."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from streampack.config import Phase, SourceConfig
from streampack.config.file import ConfigFile
from streampack.config.schema import phases_of, sources_of
from streampack.corpus.filters import Filters, Patterns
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


def split_settings(file: ConfigFile, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Give the settings of the split that is chosen from a config. One that is held out is fitted to training's."""
    settings = file.settings(overrides)
    training = file.training_settings(overrides)
    if not training or "source" not in settings:
        return settings
    trained, held_out = sources_of(training), sources_of(settings)
    refuse_overlap(trained, held_out)
    phases = [phase for phase in phases_of(training) if isinstance(phase, Phase)]  # training refuses any other
    if not any(phase.exclude for phase in phases):
        return settings
    exclude, trained_shares = {}, _shares(trained)
    for held in _shares(held_out):
        filters = Filters(_shared_exclusions(trained_shares, phases, held))
        if len(held_out) > 1 and all(map(filters.excludes, held.files.values())):
            settings["source"] = {name: own for name, own in settings["source"].items() if str(name) != held.name}
        elif filters.exclude:
            exclude[held.name] = filters.exclude
    if exclude:
        settings["phases"] = [*(settings.get("phases") or []), {"step": 0, "exclude": exclude}]
    return settings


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


def _shared_exclusions(training: list[_Share], phases: list[Phase], held: _Share) -> list[str]:
    """List the patterns by which training's phases exclude any of a held-out source's files."""
    found: set[str] = set()
    # Two sources may divide one file between them, so a source goes by its namesake if it has one.
    for trained in [share for share in training if share.name == held.name] or training:
        patterns = Patterns(pattern for phase in phases for pattern in phase.excluded(trained.name))
        found.update(patterns.files(name for identity, name in held.files.items() if identity in trained.files))
    return sorted(found)


def _shares(sources: dict[str, SourceConfig]) -> list[_Share]:
    return [share for name, config in sources.items() if (share := _Share.find(name, config))]
