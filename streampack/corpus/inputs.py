"""Turn folders, files, globs and brace patterns into a list of inputs, in a fixed order."""

import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from glob import has_magic
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from streampack.config import Reading
from streampack.errors import ConfigError, DataError
from streampack.formats import BY_EXTENSION, Format, format_of
from streampack.formats.shard import Shard
from streampack.shards.frames import SEEKABLE_MAGIC
from streampack.shards.manifest import MANIFEST_NAME, WORK_FOLDER, decode_manifest
from streampack.storage import File, Reader, Store
from streampack.storage.failures import redact
from streampack.storage.store import Missing

log = logging.getLogger("streampack")

_MOST_PATHS = 1_000_000
_NOT_DATA = re.compile(
    r"((readme|license|licence|notice|changelog|citation|copying|(md5|sha\d+)sums?|checksums?)(\.\w+)?"
    r"|.*\.(md5|sha\d*|crc|lock)|_success|_metadata|_common_metadata|thumbs\.db|desktop\.ini"
    r"|(manifest|dataset_infos?|dataset_dict|state)\.json)",
    re.IGNORECASE,
)
_SHARD_NAME = re.compile(r".*/shard-\d{6}\.tar(\.zst)?")


def find_inputs(source: Any, reading: Reading) -> tuple[list[Format], bool]:
    """The inputs, and whether they are a data set's own split of the name that `reading` asks for."""
    if reading.format and not format_of(f".{reading.format}"):
        raise ConfigError(f"format={reading.format!r} is unknown; use one of {list(BY_EXTENSION)}")
    patterns = list(source) if isinstance(source, list | tuple) else [source]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise ConfigError(
            "a source is a path, a URL, a pattern or a list of them; for data in memory, use `from_records`"
        )
    search = _Search(reading)
    found = [item for pattern in patterns for item in search.pattern(os.fspath(pattern))]
    unique = list({item.name: item for item in found}.values()) if len(patterns) > 1 else found
    if len(unique) < len(found):
        log.warning("%d files are named more than once, and are read once", len(found) - len(unique))
    return unique, search.found_split


class _Search:
    def __init__(self, reading: Reading) -> None:
        self._reading, self.found_split = reading, False
        self._stores: dict[str, Store] = {}

    def pattern(self, pattern: str) -> list[Format]:
        reading = self._reading
        origin = "/".join(pattern.split("/")[:3]) if "://" in pattern else ""
        store = Store(pattern, reading.storage_options, reading.timeout_seconds, reading.retry_seconds)
        store = store if "::" in pattern else self._stores.setdefault(origin, store)
        has_braces = re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", pattern)
        if not has_braces or (store.is_local and os.path.exists(store.path(pattern))):
            return self._path(store, store.path(pattern))
        paths = [store.path(url) for url in islice(braceexpand(pattern, escape=False), _MOST_PATHS + 1)]
        if len(paths) > _MOST_PATHS:
            raise ConfigError(f"{redact(pattern)} names over {_MOST_PATHS:,} files; give their folder")
        with ThreadPoolExecutor(1 if store.is_local else 32) as pool:
            return [item for items in pool.map(partial(self._path, store), paths) for item in items]

    def _path(self, store: Store, path: str) -> list[Format]:
        path = store.pinned(path)
        may_be_glob = not store.is_http and has_magic(path)
        # A folder of shards is opened by its manifest alone: listing a large one is slow and dear.
        if not (may_be_glob or self._kind(store.name(path))) and (shards := self._shards(store, path)):
            return shards
        try:
            file = None if "*" in path and not (store.is_local or store.is_http) else store.stat(path)
        except Missing:
            if not may_be_glob:
                raise
        else:
            if file:
                return [self._file(file)]
            if store.is_local or "*" not in path:
                return self._folder(store, path)
        matches = store.retry(path, lambda: store.fs.glob(path, detail=True))
        if not matches:
            raise ConfigError(f"{store.name(path)} matches no file")
        root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        return self._data_files(store, path, root, self._listing(store, matches, "**" not in path))

    def _shards(self, store: Store, folder: str) -> list[Format]:
        path = store.join(folder, MANIFEST_NAME)
        try:
            manifest = decode_manifest(store.read_whole(path), store.name(path))
        except Missing:
            return []
        return [Shard(store, folder, entry, manifest.text_field) for entry in manifest.shards] if manifest else []

    def _folder(self, store: Store, folder: str) -> list[Format]:
        files = self._listing(store, {folder: {"type": "directory"}}, True)
        if splits := files.get(store.join(folder, "dataset_dict.json")):
            names = json.loads(store.read_whole(splits.path))["splits"]
            wanted = "train" if self._reading.holdout else self._reading.split
            if wanted not in (*names, "all"):
                raise ConfigError(f"{store.name(folder)} has no split {wanted!r}; set `split` to one of {names}")
            self.found_split = not self._reading.holdout
            files = {
                p: f for p, f in files.items() if wanted == "all" or p.startswith(store.join(folder, f"{wanted}/"))
            }
        return self._data_files(store, folder, folder, files)

    def _listing(self, store: Store, entries: dict[str, dict[str, Any]], descend: bool) -> dict[str, File]:
        files = {}
        for path, info in entries.items():
            if file := store.file(info, path):
                files[path] = file
            elif descend and not _leads_back(store, path, info):
                inside = store.retry(path, partial(store.fs.find, store.join(path, ""), detail=True))
                files.update(self._listing(store, {p: i for p, i in inside.items() if p.rstrip("/") != path}, True))
        return files

    def _data_files(self, store: Store, source: str, root: str, files: dict[str, File]) -> list[Format]:
        found, claimed = self._described(store, files)
        unread = []
        for path in sorted(files.keys() - claimed, key=_natural_order):
            *folders, name = path[len(root) :].strip("/").split("/")
            if WORK_FOLDER in folders or (_SHARD_NAME.fullmatch(path) and source == root and _is_shard(files[path])):
                raise DataError(
                    f"{store.name(source)} holds shards without a {MANIFEST_NAME}, so sharding did not finish. "
                    "Run the same `streampack shard` command again."
                )
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in (*folders, name))
            if is_hidden or _NOT_DATA.fullmatch(name):
                continue
            if self._kind(name):
                found.append(self._file(files[path]))
            else:
                unread.append(path[len(root) :].strip("/"))
        if not found:
            listed = f", only {unread[:5]}; if they are data, set `format`" if unread else ""
            raise ConfigError(f"{store.name(source)} holds no data files{listed}")
        if unread:
            log.warning("%s: %d files of no known format are not read: %s", store.name(source), len(unread), unread[:5])
        return found

    def _described(self, store: Store, files: dict[str, File]) -> tuple[list[Format], set[str]]:
        """The inputs of the folders that list their own files, and all the paths inside those folders."""
        found: list[Format] = []
        claimed = set()
        for path in sorted(files, key=_natural_order):
            folder, _, name = path.rpartition("/")
            listed = self._shards(store, folder) if name == MANIFEST_NAME else []
            if name == "state.json" and store.join(folder, "dataset_info.json") in files:
                # Saved by `datasets`, whose folders also collect caches of the same rows.
                paths = [store.join(folder, e["filename"]) for e in json.loads(store.read_whole(path))["_data_files"]]
                for absent in set(paths) - files.keys():
                    raise Missing(f"{store.name(absent)} is missing, though {name} lists it")
                listed = [self._file(files[path]) for path in paths]
            if listed:
                found += listed
                claimed |= {inner for inner in files if inner.startswith(folder + "/")}
        return found, claimed

    def _kind(self, name: str) -> Any:
        return format_of(f".{self._reading.format}" if self._reading.format else name)

    def _file(self, file: File) -> Format:
        kind = self._kind(file.name)
        if kind is None:
            raise ConfigError(f"cannot tell the format of {file.name}; set `format` to one of {list(BY_EXTENSION)}")
        return kind(file, self._reading)


def _leads_back(store: Store, path: str, info: dict[str, Any]) -> bool:
    """Whether it is a link to a folder that it lies in."""
    if not (store.is_local and info.get("islink")):
        return False
    return any(os.path.samefile(path, folder) for folder in Path(path).parents)


def _is_shard(file: File) -> bool:
    with Reader() as reader:
        return reader.read(file, max(0, file.size - 4), file.size) == SEEKABLE_MAGIC


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """part-2 before part-10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"([0-9]+)", path))], path
