"""An index pins raw files where they lie, and is itself a source. docs/internals/formats.md specifies it."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from streampack.config import Reading
from streampack.core import naming
from streampack.core.failures import redact
from streampack.core.retry import Attempts
from streampack.corpus.folder import Found, as_input
from streampack.corpus.units import sampled
from streampack.errors import ConfigError, DataError, NoSuchSplit
from streampack.formats import FileFormat, format_of
from streampack.storage import File, Reader, Store

VERSION = 1
_START = b'{"format":"streampack-index"'
_MOST_BYTES = 256 << 20


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    url: str  # a local path is relative to a local index
    size: int
    version: str | None
    fingerprint: str | None = None  # of its samples, for the few files that are sampled
    declared: dict[str, Any] | None = None  # how a card says that it is read


class Listing(msgspec.Struct):
    """A listing names the files of one split."""

    is_own_split: bool
    is_saved: bool
    files: list[Entry]


class Index(msgspec.Struct, kw_only=True):
    format: str = "streampack-index"
    version: int = VERSION
    splits: dict[str, Listing]
    subset: str | None = None


def listing_of(found: Found, folder: str | None) -> Listing:
    """List the files that were found, for an index. Local paths are made relative to the index's `folder`."""
    with Reader() as reader:
        samples = {one: str(one.fingerprint(reader)) for one in sampled(found.inputs)}
    entries = []
    for one in found.inputs:
        if not isinstance(one, FileFormat):
            raise ConfigError(f"{one.name} is a shard, which its manifest pins already")
        file, store = one.file, one.file.store
        if store.is_archive or (store.is_http and redact(file.path) != file.path):
            raise ConfigError(f"{file.name} is in an archive or behind a credential, so an index cannot name it")
        if store.is_local:
            url = os.path.relpath(file.path, folder) if folder else file.path
        else:
            url = file.path if store.is_http else f"{store.protocol}://{file.path}"
        version = None if store.is_local else file.version  # a copy of a local file has another time
        entries.append(Entry(url, file.size, version, samples.get(one), dict(one.declared) or None))
    return Listing(found.is_own_split, found.is_saved, entries)


def read_index(file: File) -> Index | None:
    """Read a file as an index, or give None if it is not one."""
    kind = format_of(file.base_name)
    if (kind and not file.base_name.lower().endswith(".json")) or not len(_START) < file.size <= _MOST_BYTES:
        return None
    is_likely = "index" in file.base_name.lower()
    if not is_likely and file.store.read(file, 0, len(_START), Attempts()) != _START:
        return None
    data = file.store.read(file, 0, file.size, Attempts())
    if b'"streampack-index"' not in data[:100]:
        return None
    try:
        index = msgspec.json.decode(data, type=Index)
    except (ValueError, UnicodeError) as error:
        raise DataError(f"{file.name} is damaged: {error}. Restore it.") from None
    if index.version != VERSION:
        raise DataError(f"{file.name} has format version {index.version}; upgrade streampack to read it")
    return index


def found_in(index: Index, file: File, reading: Reading, store_of: Callable[[str], Store]) -> Found:
    first = next(iter(index.splits.values()))
    split = naming.usual_split(reading.split)
    if reading.holdout:
        split = naming.TRAIN
    listing = index.splits.get(split, None if first.is_own_split else first)
    if listing is None:
        raise NoSuchSplit(f"{file.name} has no split {reading.split!r}, only {list(index.splits)}")
    inputs = []
    for entry in listing.files:
        url = entry.url
        if "://" not in url:
            if not file.store.is_local:
                raise ConfigError(f"{file.name} is remote, and may not name local files: copy it to this machine")
            url = os.path.normpath(os.path.join(os.path.dirname(file.path), url))
        store = store_of(url)
        one = as_input(File(store, store.path(url), entry.size, entry.version), reading, entry.declared)
        one.is_indexed = True
        one.known_fingerprint = None if store.is_local and os.path.exists(url) else entry.fingerprint
        inputs.append(one)
    return Found(inputs, listing.is_own_split, listing.is_saved, has_subset=reading.subset == index.subset)
