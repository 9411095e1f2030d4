"""Find the inputs among the files that a folder holds or a glob matches."""

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from streampack.config import Reading
from streampack.core import naming
from streampack.corpus import card, leftovers, sample_folder, splits, unreadable
from streampack.corpus.leftovers import PassedOver
from streampack.corpus.listing import natural_order
from streampack.corpus.manifests import as_part, listed_in, unfinished
from streampack.errors import ConfigError, DataError, Missing
from streampack.formats import BY_EXTENSION, Format, format_for
from streampack.formats.sample_file import INDEX_NAME
from streampack.formats.text import PlainText
from streampack.formats.tokens import TokenFile
from streampack.shards.frames import SEEKABLE_MAGIC
from streampack.shards.manifest import MANIFEST_NAME, PART_NAME, WORK_FOLDER
from streampack.storage import File, Reader, Store

OTHER_SPLITS = "of other splits"
NOT_IN_SUBSET = "that the card does not list for this subset and split"
_SHARD_NAME = re.compile(r"shard-\d{6}\.tar(\.zst)?")


@dataclass
class Found:
    """This holds the inputs that one path or pattern gives."""

    inputs: list[Format]
    is_own_split: bool = False  # their names chose them
    is_saved: bool = False  # the path is that of a data set that was saved with its splits
    has_subset: bool = False  # a card chose them


def as_input(file: File, reading: Reading, declared: dict[str, Any] | None = None) -> Format:
    kind = format_for(file.base_name, reading)
    if kind in (None, TokenFile):
        unreadable.refuse_unlisted(file.name, [file.base_name])
    if kind is None:
        unreadable.refuse_other_compression(file)
        raise ConfigError(f"cannot tell the format of {file.name}; set `format` to one of {list(BY_EXTENSION)}")
    found = kind(file, card.with_declared(reading, declared) if declared else reading)
    if declared:
        found.declared = declared
    return as_part(found) if isinstance(found, TokenFile) and PART_NAME.fullmatch(file.base_name) else found


class Folder:
    """A folder knows its files by their paths below `root`, since only those names count."""

    def __init__(
        self,
        store: Store,
        root: str,
        files: dict[str, File],
        reading: Reading,
        passed_over: PassedOver,
        declared: dict[str, Any] | None = None,
    ):
        self._store = store
        self._root = root
        self._name = store.name(root)
        start = len(store.join(root, "")) if root else 0
        self._files = {path[start:]: files[path] for path in sorted(files, key=natural_order)}
        self._reading = reading
        self._passed_over = passed_over
        self._declared = declared

    def find(self, pattern: str | None = None) -> Found:
        """Find the inputs of the chosen split. `pattern` is the part of a glob below the root."""
        parts = []
        rest = dict(self._files)
        for folder, cards in self._cards().items():
            if cards[0] in rest and (subset := card.read_subset(map(rest.__getitem__, cards), self._reading)):
                parts.append(self._of_subset(subset, _take_below(folder, rest)))
        if not parts:
            by_names = self.by_names(self._inputs(pattern), pattern)
            self._refuse_mixed(by_names.inputs, pattern)
            return by_names
        others = self._part(rest)
        if inputs := others._inputs(pattern):
            parts.append(others.by_names(inputs, pattern))
        places = {file.name: place for place, file in enumerate(self._files.values())}
        found = sorted((one for part in parts for one in part.inputs), key=lambda one: places.get(one.name, 0))
        return Found(found, all(part.is_own_split for part in parts), has_subset=True)

    def _refuse_mixed(self, inputs: list[Format], pattern: str | None) -> None:
        """A card that the source does not reach chooses nothing, but it still knows what does not belong together."""
        if len(inputs) < 2 or self._reading.subset or not (above := card.card_above(self._store, self._root)):
            return
        start = self._store.join(above[0], "")
        paths = [one.file.path.removeprefix(start) for one in inputs if one.file]
        above[1].refuse_mixed(posixpath.join(self._name, pattern or ""), paths, self._reading)

    def _cards(self) -> dict[str, list[str]]:
        """List the files that may be cards by their folders, the outermost first."""
        if self._reading.subset == card.WHOLE_FOLDER:
            return {}
        is_text_corpus = format_for("", self._reading) is PlainText  # whose inner READMEs are many, and no cards
        cards: dict[str, list[str]] = {}
        for name in card.CARD_NAMES:
            for path in [path for path in self._files if path.rpartition("/")[2] == name]:
                folder = posixpath.dirname(path)
                if not (naming.is_hidden(f"{folder}/") or (folder and is_text_corpus)):
                    cards.setdefault(folder, []).append(path)
        return dict(sorted(cards.items()))

    def _of_subset(self, subset: card.Subset, files: dict[str, File]) -> Found:
        """Find a subset's inputs among the files of its card's folder."""
        for name in card.CARD_NAMES:
            files.pop(name, None)
        if subset.patterns:
            paths = subset.chosen_paths(files, self._reading)
            named = [files.pop(path) for path in filter(subset.names_outright, paths)]
            matched = self._part({path: files.pop(path) for path in paths if path in files}, subset.declared)
            inputs = [*(as_input(file, self._reading, subset.declared) for file in named), *matched._inputs().values()]
            if not inputs:
                raise self._no_data()
            found = Found(inputs, is_own_split=self._reading.split != naming.ALL)
        else:
            inner = self._part(_take_below(subset.folder, files), subset.declared)
            found = inner.by_names(inner._inputs())
        for path in files:
            if not naming.is_hidden(path):
                self._passed_over.add(NOT_IN_SUBSET, path)
        return found

    def _part(self, files: dict[str, File], declared: dict[str, Any] | None = None) -> Folder:
        """Make a folder of some of these files, which are given by their paths below one of its folders."""
        root = next((file.path.removesuffix(path).rstrip("/") for path, file in files.items()), self._root)
        by_path = {file.path: file for file in files.values()}
        return Folder(self._store, root, by_path, self._reading, self._passed_over, declared)

    def _inputs(self, pattern: str | None = None) -> dict[str, Format]:
        unreadable.refuse_other_tools(self._name, self._files)
        inputs, loose = self._described()
        unreadable.refuse_unlisted(self._name, loose)
        self._refuse_unfinished(loose, is_glob=pattern is not None)
        sizes = {path: item.text_bytes for path, item in inputs.items()}
        for path, file in leftovers.data_files(loose, sizes, self._reading, self._passed_over).items():
            inputs[path] = as_input(file, self._reading, self._declared)
        return inputs

    def _no_data(self) -> ConfigError:
        others = f", only {self._passed_over}. If they are data, set `format`" if self._passed_over.names else ""
        return ConfigError(f"{self._name} holds no data files{others}")

    def by_names(self, inputs: dict[str, Format], pattern: str | None = None) -> Found:
        if not inputs:
            raise self._no_data()
        if self._reading.split == naming.ALL or (pattern and splits.names_a_split(pattern)):
            return Found(list(inputs.values()))
        return self._of_split(inputs)

    def _of_split(self, inputs: dict[str, Format]) -> Found:
        names = self._without_aliases(splits.split_names(inputs, self._saved_splits()), inputs)
        chosen = splits.chosen_split(self._name, names, self._reading)
        for path in names:
            if names[path] != chosen:
                self._passed_over.add(OTHER_SPLITS, path)
        kept = [inputs[path] for path in names if names[path] == chosen]
        return Found(kept, is_own_split=chosen is not None, is_saved="dataset_dict.json" in self._files)

    def _without_aliases(self, names: dict[str, str | None], inputs: dict[str, Format]) -> dict[str, str | None]:
        """A link to a split's file, such as `latest.jsonl`, is not a file of no split."""
        owners: dict[object, str] = {}
        for path in filter(names.get, names):
            owner = owners.setdefault(inputs[path].identity, path)
            if names[owner] != names[path]:
                raise ConfigError(f"in {self._name}, {owner} and {path} are one file, named for two splits: remove one")
        return {path: name for path, name in names.items() if name or not owners or inputs[path].identity not in owners}

    def _saved_splits(self) -> dict[str, str]:
        """Map the folder of each split that `datasets` saved to that split's name."""
        found = {}
        for path in self._named("dataset_dict.json"):
            for name in self._listed_in(path, "splits"):
                found[posixpath.join(posixpath.dirname(path), name)] = name
        return found

    def _described(self) -> tuple[dict[str, Format], dict[str, File]]:
        """Return the inputs of the folders that list their own files, and the files that are in no such folder."""
        inputs: dict[str, Format] = {}
        described = set()
        for path in self._named(MANIFEST_NAME, "state.json"):
            folder, name = posixpath.split(path)
            listed = self._shards(folder) if name == MANIFEST_NAME else self._saved_files(folder)
            if listed:
                inputs.update(listed)
                described.add(folder)
        copies: set[str] = set()
        for path in sorted(self._named(INDEX_NAME), key=lambda path: path.count("/")):
            folder = posixpath.dirname(path)
            is_merged = not described.isdisjoint(_folders_above(path))  # an outer index speaks for this folder
            if not is_merged and (samples := self._samples(folder)):
                inputs.update({posixpath.join(folder, name): one for name, one in samples.inputs.items()})
                copies.update(posixpath.join(folder, name) for name in samples.copies)
                described.add(folder)
        prefixes = tuple(posixpath.join(folder, "") for folder in described)
        loose = {}
        for path, file in self._files.items():
            if not path.startswith(prefixes):
                loose[path] = file
                continue
            is_listed = re.sub(r"\.idx$", ".bin", path) in inputs or path in copies
            if not is_listed and not naming.is_description(file.base_name):
                self._passed_over.add("that their folder's own list leaves out", path)
        return inputs, loose

    def _named(self, *names: str) -> list[str]:
        return [path for path, file in self._files.items() if file.base_name in names and not naming.is_hidden(path)]

    def _shards(self, folder: str) -> dict[str, Format]:
        shards = listed_in(self._store, self._store.join(self._root, folder).rstrip("/"), self._reading)
        return {posixpath.join(folder, shard.name.partition("::")[0].rpartition("/")[2]): shard for shard in shards}

    def _samples(self, folder: str) -> sample_folder.Listed | None:
        def find(name: str) -> File | None:
            path = posixpath.join(folder, name)  # a glob may match the index.json alone
            return self._files.get(path) or sample_folder.look_up(self._store, self._store.join(self._root, path))

        return sample_folder.listed_by(self._files[posixpath.join(folder, INDEX_NAME)], self._reading, find)

    def _saved_files(self, folder: str) -> dict[str, Format]:
        """Return the inputs of a data set that `datasets` saved in this folder, if there is one."""
        if posixpath.join(folder, "dataset_info.json") not in self._files:
            return {}
        found = {}
        for entry in self._listed_in(posixpath.join(folder, "state.json"), "_data_files"):
            path = posixpath.join(folder, entry["filename"])
            if path not in self._files:
                raise Missing(f"{self._name}: {path} is missing, though state.json lists it")
            found[path] = as_input(self._files[path], self._reading)
        return found

    def _listed_in(self, path: str, key: str) -> list:
        file = self._files[path]
        try:
            return list(json.loads(self._store.read_whole(file.path))[key])
        except ValueError, KeyError, TypeError:
            raise DataError(f"{file.name} is damaged: it does not list its {key}. Restore it.") from None

    def _refuse_unfinished(self, files: dict[str, File], is_glob: bool) -> None:
        for path, file in files.items():
            is_shard = not is_glob and _SHARD_NAME.fullmatch(file.base_name) and _has_seek_table(file)
            is_part = not is_glob and PART_NAME.fullmatch(file.base_name)
            if is_shard or is_part or WORK_FOLDER in path.split("/"):
                raise unfinished(self._name)


def _folders_above(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts))]


def _take_below(folder: str, files: dict[str, File]) -> dict[str, File]:
    """Remove the files that lie in a folder, and give them by their paths below it."""
    prefix = posixpath.join(folder, "")
    return {path.removeprefix(prefix): files.pop(path) for path in list(files) if path.startswith(prefix)}


def _has_seek_table(file: File) -> bool:
    with Reader() as reader:
        return reader.read(file, max(0, file.size - len(SEEKABLE_MAGIC)), file.size) == SEEKABLE_MAGIC
