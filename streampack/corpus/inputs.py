"""Turn folders, files, globs and brace patterns into a list of inputs, in a fixed order."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from glob import has_magic
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from streampack.config import Reading
from streampack.core.failures import redact
from streampack.corpus import index, listing, sample_folder, unreadable
from streampack.corpus.card import WHOLE_FOLDER
from streampack.corpus.folder import NOT_IN_SUBSET, OTHER_SPLITS, Folder, Found, as_input
from streampack.corpus.leftovers import PassedOver
from streampack.corpus.manifests import listed_in
from streampack.corpus.splits import Interval, split_interval
from streampack.errors import ConfigError, Missing
from streampack.formats import BY_EXTENSION, FileFormat, Format, format_for, format_of
from streampack.formats.compression import COMPRESSIONS, named_compression, without_compression
from streampack.formats.sample_file import INDEX_NAME
from streampack.formats.token_neighbours import is_cache
from streampack.storage import File, Store
from streampack.storage.reader import SMALL_SOURCE_BYTES
from streampack.storage.store import is_chained

log = logging.getLogger("streampack")

_MOST_PATHS = 1_000_000
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")


def find_inputs(source: Any, reading: Reading, quietly: bool = False) -> tuple[list[Format], Interval]:
    """Return the inputs that hold the split which `reading` asks for, and its share of them."""
    found = search_for(source, reading, quietly)
    return found.inputs, split_interval(reading, found.is_own_split, found.is_saved)


def search_for(source: Any, reading: Reading, quietly: bool = False) -> Found:
    if reading.extension and not format_for("", reading):
        raise ConfigError(f"format={reading.format!r} is unknown; use one of {list(BY_EXTENSION)}")
    patterns = list(source) if isinstance(source, list | tuple) else [source]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise ConfigError(
            "a source is a path, a URL, a pattern or a list of them; for data in memory, use `from_records`"
        )
    search = _Search(reading)
    found = [one for pattern in patterns for one in search.pattern(os.fspath(pattern))]
    if reading.subset not in (None, WHOLE_FOLDER) and not any(one.has_subset for one in found):
        raise ConfigError(
            f"subset={reading.subset!r}, but {redact(os.fspath(patterns[0]))} is no folder whose README.md has "
            "`configs`, nor an index of that subset. Give the data set's own folder, or leave `subset` out."
        )
    inputs = _each_once([item for one in found for item in one.inputs], search.passed_over)
    files = [item.file for item in inputs if isinstance(item, FileFormat) and not item.pin]
    _refuse_compressed_copies(files)
    unreadable.refuse_pointers(files)
    stored = [item.file for item in inputs if item.file]
    if sum(file.size for file in stored) <= SMALL_SOURCE_BYTES:
        for file in stored:
            file.store.is_small = True
    if search.passed_over.names and not quietly:
        level = logging.INFO if search.passed_over.names.keys() <= {OTHER_SPLITS, NOT_IN_SUBSET} else logging.WARNING
        log.log(level, "%s: passing over files: %s", redact(os.fspath(patterns[0])), search.passed_over)
    return Found(inputs, all(one.is_own_split for one in found), all(one.is_saved for one in found))


def _each_once(inputs: list[Format], passed_over: PassedOver) -> list[Format]:
    unique: dict[object, Format] = {}
    for item in inputs:
        if unique.setdefault(item.identity, item) is not item:
            passed_over.add("that another path reaches too", item.name)
    return list(unique.values())


def _refuse_compressed_copies(files: list[File]) -> None:
    by_plain_name: dict[tuple[Store, str, str], File] = {}
    for file in files:
        folder = file.path.partition("?")[0].rpartition("/")[0]
        other = by_plain_name.setdefault((file.store, folder, without_compression(file.base_name)), file)
        if other.base_name != file.base_name:
            raise ConfigError(
                f"{other.name} lies beside {file.name}, which may be a copy of it. "
                "Remove one, or choose with a glob. If they differ, rename one."
            )


def _megatron_index(store: Store, prefix: str) -> File | None:
    """Megatron names a data set by what its two files' names share."""
    try:
        return None if store.is_http and "?" in prefix else store.stat(f"{prefix}.idx")
    except Missing:
        return None


def _folder_of(file: File) -> str:
    path, mark, query = file.path.partition("?") if file.store.is_http else (file.path, "", "")
    return path.removesuffix(file.base_name).rstrip("/") + mark + query


class _Search:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._stores: dict[str, Store] = {}
        self.passed_over = PassedOver()

    def pattern(self, pattern: str) -> list[Found]:
        if not _BRACES.search(pattern) or os.path.exists(pattern.removeprefix("file://")):
            return [self._url(pattern, may_be_index=True)]
        urls = list(islice(braceexpand(pattern, escape=False), _MOST_PATHS + 1))
        if len(urls) > _MOST_PATHS:
            raise ConfigError(f"{redact(pattern)} names over {_MOST_PATHS:,} files; give their folder")
        with ThreadPoolExecutor(32 if "://" in pattern else 1) as pool:
            return [self._url(urls[0]), *pool.map(self._url, urls[1:])]

    def _store(self, url: str) -> Store:
        """Return the store of a URL, which all URLs of one host or one archive share."""
        origin = "/".join(url.split("/")[:3]) if "://" in url else ""
        origin = url if is_chained(url) else origin
        if origin not in self._stores:
            reading = self._reading
            store = Store(url, reading.storage_options, reading.timeout_seconds, reading.retry_seconds)
            store.holds_gzip = named_compression(reading.extension) is COMPRESSIONS["gz"]
            self._stores[origin] = store
        return self._stores[origin]

    def _url(self, url: str, may_be_index: bool = False) -> Found:
        store = self._store(url)
        path = store.pinned(store.path(url))
        may_be_glob = not store.is_http and has_magic(path)
        may_be_file = self._reading.format or format_of(path.partition("?")[0] if store.is_http else path)
        # A folder of shards is opened by its manifest alone: listing a large one is slow and dear.
        if not (may_be_glob or may_be_file) and (shards := listed_in(store, path, self._reading)):
            return Found(shards)
        # A web server cannot be listed, so it is asked for the index.json of MDS and LitData.
        if store.is_http and not may_be_file and (found := self._samples(store, path)):
            return found
        if may_be_glob and "*" in path and not store.is_local:
            return self._glob(store, path)
        try:
            file = store.stat(path)
        except Missing:
            if may_be_glob:
                return self._glob(store, path)
            file = _megatron_index(store, path)
            if file is None:
                raise
        if file and may_be_index and (pinned := index.read_index(file)):
            return index.found_in(pinned, file, self._reading, self._store)
        if file and file.base_name == INDEX_NAME and (found := self._samples(store, _folder_of(file))):
            return found
        if file:
            return Found([as_input(file, self._reading)])
        files = listing.files_under(store, path)
        if all(map(is_cache, files)) and (file := _megatron_index(store, path)):
            return Found([as_input(file, self._reading)])  # Megatron names its cache's folder after the prefix
        return Folder(store, path, files, self._reading, self.passed_over).find()

    def _samples(self, store: Store, folder: str) -> Found | None:
        """Find the inputs of an MDS or LitData folder without listing it."""

        def find(name: str) -> File | None:
            return sample_folder.look_up(store, store.join(folder, name))

        file = find(INDEX_NAME)
        listed = file and sample_folder.listed_by(file, self._reading, find)
        return Folder(store, folder, {}, self._reading, self.passed_over).by_names(listed.inputs) if listed else None

    def _glob(self, store: Store, pattern: str) -> Found:
        root, rest = listing.split_glob(store, pattern)
        files = listing.files_matching(store, root, rest)
        if any(path.endswith(".parquet") for path in files):
            delta_log = store.join(root, unreadable.DELTA_LOG)
            if store.retry(delta_log, lambda: store.fs.exists(delta_log)):
                unreadable.refuse_other_tools(store.name(root), [f"{unreadable.DELTA_LOG}/"])
        return Folder(store, root, files, self._reading, self.passed_over).find(rest)
