"""Read a data set's card: the YAML at the top of its README.md, whose `configs` say which files are what."""

import glob
import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import yaml

from streampack.config import Reading
from streampack.core import naming
from streampack.corpus.splits import chosen_split
from streampack.errors import ConfigError, NoSuchSplit, StreampackError
from streampack.storage import File, Store

CARD_NAMES = ("README.md", ".huggingface.yaml")  # the second outweighs the first
WHOLE_FOLDER = "*"

_WAY_OUT = f'To read the folder without its card, set `subset` to "{WHOLE_FOLDER}"'
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?)[\r\n]---[ \t]*(?:[\r\n]|\Z)", re.DOTALL)
_NAMED_SUBSETS = 40
_MOST_DEPTH = 3  # of folders in which to look for a card, where the source has none
# The options of `datasets`' builders: those that we follow, by our names for them.
_FOLLOWED = {
    "sep": "separator",
    "delimiter": "separator",
    "names": "columns",
    "column_names": "columns",
    "escapechar": "escape",
    "encoding": "encoding",
    "sample_by": "document",
    "field": "field",
}
_HARMLESS = {"description", "version", "features", "chunksize", "block_size", "batch_size", "engine"}
_AS_WE_READ = {
    "quotechar": '"',
    "quoting": 0,
    "doublequote": True,
    "keep_default_na": False,
    "na_filter": False,
    "keep_linebreaks": False,
    "skip_blank_lines": True,
    "on_bad_lines": "error",
    "encoding_errors": "strict",
}


class _SplitFiles(msgspec.Struct, forbid_unknown_fields=True):
    split: str
    path: str | list[str]


class _Layout(msgspec.Struct):
    config_name: Any
    data_files: str | list[str | _SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str | None = None
    default: bool | None = None


@dataclass
class Subset:
    """A subset is one of a card's configs. Its paths are relative to the card's folder."""

    description: str
    folder: str
    patterns: dict[str, list[str]]  # by split; empty if the names of the files in `folder` tell the splits
    declared: dict[str, Any]  # how its files are to be read

    def chosen_paths(self, paths: Collection[str], reading: Reading) -> set[str]:
        """Find the paths of the split that `reading` asks for."""
        if reading.split == naming.ALL:
            return {path for split in self.patterns for path in self._required(split, paths)}
        examples: dict[str, str | None] = {f"{split}: {own[:1]}": split for split, own in self.patterns.items()}
        split = str(chosen_split(self.description, examples, reading))
        chosen = self._required(split, paths)
        for other in () if naming.is_for_evaluation(split) else filter(naming.is_for_evaluation, self.patterns):
            if shared := _matching(self.patterns[other], chosen):
                raise ConfigError(
                    f"{self.description} puts {sorted(shared)[:3]} in both {split!r} and {other!r}. "
                    "Name the files to train on with a list or a glob."
                )
        return chosen

    def names_outright(self, path: str) -> bool:
        return any(path in patterns for patterns in self.patterns.values())

    def _required(self, split: str, paths: Collection[str]) -> set[str]:
        patterns = self.patterns[split]
        found = _matching(patterns, paths)
        absent = [pattern for pattern in patterns if not found or not (glob.has_magic(pattern) or pattern in found)]
        if absent or not found:
            raise NoSuchSplit(
                f"{self.description} lists {absent[:3]} for {split!r}, but the folder has no such file. "
                f"Download it, or choose another `subset`. {_WAY_OUT}."
            )
        return found


def _matching(patterns: list[str], paths: Collection[str]) -> set[str]:
    found = {pattern for pattern in patterns if pattern in paths}
    for pattern in filter(glob.has_magic, patterns):
        start = re.split(r"[*?\[]", pattern)[0]
        if not (near := [path for path in paths if path.startswith(start)]):
            continue  # a card may have thousands of patterns
        # Cards also write `**.parquet` and `data**`, which cross folders.
        parts = re.sub(r"(?<=[^/])\*\*", "*/**", re.sub(r"\*\*(?=[^/])", "**/*", pattern))
        matches = re.compile(glob.translate(parts, recursive=True, include_hidden=True, seps="/")).match
        found.update(filter(matches, near))
    return found


class Card(NamedTuple):
    name: str
    configs: list[dict[str, Any]]
    layouts: list[_Layout]

    def refuse_mixed(self, source: str, paths: list[str], reading: Reading) -> None:
        """Raise ConfigError unless one split of one subset has all of these paths that the card lists."""
        groups: dict[str, set[str]] = {}
        for layout in self.layouts:
            folder = layout.data_dir or ""
            whole = {"": [posixpath.normpath(posixpath.join(folder, "**"))]}
            for split, patterns in (_patterns(layout, folder) or whole).items():
                of_split = f", split {split!r}" if split and reading.split != naming.ALL else ""
                groups.setdefault(f"subset {str(layout.config_name)!r}{of_split}", set()).update(
                    _matching(patterns, paths)
                )
        largest = max(groups, key=lambda name: len(groups[name]))
        for name, own in groups.items():
            if others := own - groups[largest]:
                raise ConfigError(
                    f"{source} mixes files that {self.name} keeps apart: {min(groups[largest])} is of {largest}, and "
                    f"{min(others)} is of {name}. Give the card's folder, and choose with `subset` and `split`. "
                    f'To read them all, set `subset` to "{WHOLE_FOLDER}".'
                )


def card_above(store: Store, folder: str) -> tuple[str, Card] | None:
    """Find the nearest card in a folder or a little above it, and give it with its own folder."""
    for _ in range(_MOST_DEPTH):
        if not folder or (store.is_hub and "@" not in folder):  # which is above the repository
            break
        with suppress(StreampackError):  # what lies outside the source may be closed to us, or no card at all
            if (file := store.stat(store.join(folder, CARD_NAMES[0]))) and (card := _read_card([file])):
                return folder, card
        folder = posixpath.dirname(folder)
    return None


def _read_card(cards: Iterable[File]) -> Card | None:
    found = None
    for file in cards:
        try:
            if configs := _configs_in(file):
                found = Card(file.name, configs, msgspec.convert(configs, list[_Layout]))
        except (yaml.YAMLError, msgspec.ValidationError) as error:
            raise ConfigError(f"cannot read the `configs` of {file.name}: {error}. {_WAY_OUT}.") from None
    return found


def read_subset(cards: Iterable[File], reading: Reading) -> Subset | None:
    """Give the subset that `reading` asks for, or None if these files of one folder have no `configs`."""
    found = _read_card(cards)
    if found is None:
        return None
    card, configs, layouts = found
    place = _chosen_place(card, layouts, reading.subset)
    layout = layouts[place]
    description = f"subset {str(layout.config_name)!r} of {card}"
    folder = posixpath.normpath(layout.data_dir or "")
    options = {name: value for name, value in configs[place].items() if name not in _Layout.__struct_fields__}
    declared = _declared(description, options, reading)
    return Subset(description, "" if folder == "." else folder, _patterns(layout, folder), declared)


def _configs_in(file: File) -> Any:
    text = file.store.read_whole(file.path).decode("utf-8-sig", "replace")
    if file.base_name.endswith(".md"):
        front_matter = _FRONT_MATTER.match(text)
        text = front_matter[1] if front_matter else ""
    card = yaml.load(text, yaml.CSafeLoader) if "configs" in text else None
    return card.get("configs") if isinstance(card, dict) else None


def _chosen_place(card: str, layouts: list[_Layout], wanted: str | None) -> int:
    places = {str(layout.config_name): place for place, layout in enumerate(layouts)}
    defaults = [
        name for name, place in places.items() if len(places) == 1 or name == "default" or layouts[place].default
    ]
    if wanted is None and len(defaults) == 1:
        return places[defaults[0]]
    if wanted is not None and wanted in places:
        return places[wanted]
    problem = f"no subset {wanted!r}" if wanted else "several subsets, and no one default"
    more = f" or {len(places) - _NAMED_SUBSETS:,} more" if len(places) > _NAMED_SUBSETS else ""
    raise ConfigError(
        f"{card} has {problem}: set `subset` to one of {list(places)[:_NAMED_SUBSETS]}{more}. {_WAY_OUT}."
    )


def _patterns(layout: _Layout, folder: str) -> dict[str, list[str]]:
    given = layout.data_files or []
    if isinstance(given, dict):
        given = [_SplitFiles(split, paths) for split, paths in given.items()]
    patterns: dict[str, list[str]] = {}
    for entry in [given] if isinstance(given, str) else given:
        split, paths = (naming.TRAIN, entry) if isinstance(entry, str) else (entry.split, entry.path)
        paths = [paths] if isinstance(paths, str) else paths
        patterns.setdefault(split, []).extend(posixpath.normpath(posixpath.join(folder, path)) for path in paths)
    return patterns


def _declared(description: str, options: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Turn a builder's options into our settings. One that could change the records, and has no setting, is refused."""
    declared = {_FOLLOWED[name]: value for name, value in options.items() if name in _FOLLOWED and value is not None}
    if declared.get("document") == "document":
        declared["document"] = "file"
    if declared.get("separator") == r"\t":  # which pandas takes for a regular expression
        declared["separator"] = "\t"
    for name, value in options.items():
        if name == "header":
            is_understood = value == "infer" or value == (None if "columns" in declared or reading.columns else 0)
        elif name == "doublequote" and "escape" in declared:
            is_understood = True
        else:
            is_understood = name in _FOLLOWED or name in _HARMLESS or value in (None, _AS_WE_READ.get(name))
        if not is_understood:
            remedy = "Give the names of its columns as `columns`. " if name == "header" and value is None else ""
            raise ConfigError(
                f"{description} is to be read with {name}={value!r}, which streampack cannot do. {remedy}{_WAY_OUT}."
            )
    try:
        msgspec.convert({name: value for name, value in declared.items() if name != "field"}, Reading)
    except (msgspec.ValidationError, ConfigError) as error:
        raise ConfigError(f"{description} cannot be read with {options}: {error}. {_WAY_OUT}.") from None
    return declared


def with_declared(reading: Reading, declared: dict[str, Any]) -> Reading:
    """Give a card's values to the settings that are at their defaults."""
    defaults = Reading()
    unset = [name for name in declared if name != "field" and getattr(reading, name) == getattr(defaults, name)]
    if not unset:
        return reading
    own = {name: getattr(reading, name) for name in Reading.__struct_fields__}
    return Reading(**own | {name: declared[name] for name in unset})
