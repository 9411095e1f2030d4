"""An index pins raw files where they lie, and is itself a source. docs/internals/formats.md specifies it."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from streampack.config import Reading
from streampack.core import keyed, naming
from streampack.core.failures import redact
from streampack.core.retry import Attempts
from streampack.corpus.fingerprint import MOST_CHECKSUM_BYTES
from streampack.corpus.folder import Found, as_input
from streampack.corpus.sample_folder import described_input
from streampack.corpus.units import FEW_FILES, sampled
from streampack.errors import ConfigError, DataError, Missing, NoSuchSplit
from streampack.formats import FileFormat, Format, format_of
from streampack.formats.base import Pin
from streampack.formats.sample_file import Description, SampleFile
from streampack.formats.tokens import TokenFile
from streampack.storage import File, Reader, Store

VERSION = 1
_START = b'{"format":"streampack-index"'
_MOST_BYTES = 256 << 20
_THREADS = 16
_NO_VERSION = "gone"  # which no file has, so that every read fails


class Seal(msgspec.Struct, array_like=True, gc=False):
    """A seal tells a local file that has been replaced from a copy, which has only another time."""

    time: str | None
    is_whole: bool  # whether the digest is of every byte, or of samples
    digest: str


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    url: str  # a local path is relative to a local index
    size: int
    version: str | None
    fingerprint: str | None = None  # of its samples, for local files and the few remote ones that are sampled
    declared: dict[str, Any] | None = None  # how a card says that it is read
    outline: list[int] | None = None
    seal: Seal | None = None
    description: Description | None = None  # of a file of MDS or LitData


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
    for one in found.inputs:
        if not isinstance(one, FileFormat):
            raise ConfigError(f"{one.name} is a shard, which its manifest pins already")
    refuse_changed(found.inputs)
    files = [one for one in found.inputs if isinstance(one, FileFormat)]
    urls = {one: _url_of(one.file, folder) for one in files}
    fingerprinted = set(sampled(found.inputs))
    is_small = sum(one.file.size for one in files) <= MOST_CHECKSUM_BYTES

    def entry_of(one: FileFormat) -> Entry:
        file, is_local = one.file, one.file.store.is_local
        return Entry(
            url=urls[one],
            size=file.size,
            version=None if is_local else file.version,
            fingerprint=str(one.fingerprint(reader)) if is_local or one in fingerprinted else None,
            declared=dict(one.declared) or None,
            outline=one.outline(reader) if len(files) <= FEW_FILES else None,
            seal=Seal(file.version, is_small, _digest(one, is_small, reader)) if is_local else None,
            description=one.description if isinstance(one, SampleFile) else None,
        )

    with Reader() as reader:
        return Listing(found.is_own_split, found.is_saved, reader.map(entry_of, files, _THREADS))


def _url_of(file: File, folder: str | None) -> str:
    store = file.store
    if store.is_archive or (store.is_http and redact(file.path) != file.path):
        raise ConfigError(f"{file.name} is in an archive or behind a credential, so an index cannot name it")
    if store.is_local:
        return os.path.relpath(file.path, folder) if folder else file.path
    return file.path if store.is_http else f"{store.protocol}://{file.path}"


def _digest(one: FileFormat, is_whole: bool, reader: Reader) -> str:
    return keyed.digest(one.checksum(reader) if is_whole else one.samples(reader))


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
    with Reader() as reader:
        for entry in listing.files:
            url = entry.url
            if "://" not in url:
                if not file.store.is_local:
                    raise ConfigError(f"{file.name} is remote, and may not name local files: copy it to this machine")
                url = os.path.normpath(os.path.join(os.path.dirname(file.path), url))
            store = store_of(url)
            listed = File(store, store.path(url), entry.size, entry.version)
            if entry.description:
                one = described_input(listed, reading, entry.description)
            else:
                one = as_input(listed, reading, entry.declared)
            one.pin = Pin(entry.fingerprint, entry.outline)
            if store.is_local and isinstance(one, FileFormat):
                _compare(one, entry, reader)
            inputs.append(one)
    return Found(inputs, listing.is_own_split, listing.is_saved, has_subset=reading.subset == index.subset)


def _compare(one: FileFormat, entry: Entry, reader: Reader) -> None:
    """Compare a local file with its entry. If they agree, it is from now on as a file that a folder has listed."""
    listed = one.file
    try:
        found = listed.store.stat(listed.path)
    except Missing:
        found = None
    if found and found.size == entry.size:
        one.file = found
        if _has_same_content(one, entry, reader):
            one.pin = Pin(None, entry.outline)
            return
    one.file = replace(listed, version=_NO_VERSION)
    one.pin = Pin(entry.fingerprint, entry.outline, "was cut or replaced" if found else "is gone")


def _has_same_content(one: FileFormat, entry: Entry, reader: Reader) -> bool:
    if seal := entry.seal:
        is_untouched = seal.time == one.file.version and not seal.is_whole
        return is_untouched or _digest(one, seal.is_whole, reader) == seal.digest
    depends_on_settings = one.reading.format or isinstance(one, TokenFile)
    return bool(depends_on_settings) or entry.fingerprint is None or entry.fingerprint == one.fingerprint(reader)


def refuse_changed(inputs: list[Format]) -> None:
    """Raise DataError if a local file is not the one that its index lists, unless a phase excludes it."""
    for one in inputs:
        if one.pin and one.pin.fault and not one.is_excluded:
            raise DataError(
                f"{one.name} {one.pin.fault}, and an index lists it. Restore it, or write the index again and start "
                f'anew. To go on without it, add a phase at the current step with "exclude": {json.dumps([one.name])}.'
            )
