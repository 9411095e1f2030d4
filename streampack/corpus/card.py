"""Read a data set's card: the YAML at the top of its README.md, whose `configs` say which files are what."""

import glob
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml

from streampack.config import Reading
from streampack.core import naming
from streampack.corpus.splits import chosen_split
from streampack.errors import ConfigError, NoSuchSplit
from streampack.storage import File

CARD_NAMES = ("README.md", ".huggingface.yaml")  # the second outweighs the first
WHOLE_FOLDER = "*"

_WAY_OUT = f'To read the folder without its card, set `subset` to "{WHOLE_FOLDER}"'
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?)[\r\n]---[ \t]*(?:[\r\n]|\Z)", re.DOTALL)
_NAMED_SUBSETS = 40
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
    config_name: str | int | float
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
        # Cards also write `**.parquet` and `data**`, which cross folders.
        parts = re.sub(r"(?<=[^/])\*\*", "*/**", re.sub(r"\*\*(?=[^/])", "**/*", pattern))
        matches = re.compile(glob.translate(parts, recursive=True, include_hidden=True, seps="/")).match
        found.update(filter(matches, paths))
    return found


def read_subset(cards: Iterable[File], reading: Reading) -> Subset | None:
    """Give the subset that `reading` asks for, or None if these files of one folder have no `configs`."""
    found = None
    for file in cards:
        try:
            if configs := _configs_in(file):
                found = file.name, configs, msgspec.convert(configs, list[_Layout])
        except (yaml.YAMLError, msgspec.ValidationError) as error:
            raise ConfigError(f"cannot read the `configs` of {file.name}: {error}. {_WAY_OUT}.") from None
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
