"""Find the inputs of an MDS or LitData folder, by its index.json."""

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from streampack.config import Reading
from streampack.corpus import unreadable
from streampack.errors import DataError, Missing
from streampack.formats import SAMPLE_FORMATS, Format
from streampack.formats.sample_file import Copy, Description
from streampack.storage import File, Reader, Store

_MOST_INDEX_BYTES = 1 << 30
_THREADS = 16
# A parent, a root, a drive or a protocol, and what a URL would read as a query or an escape.
_LEADS_OUTSIDE = re.compile(r"(^|/)\.\.(/|$)|^/|^[a-zA-Z]:|://|::|[\\?#\x00-\x1f]|%(2e|2f|5c)", re.IGNORECASE)


class Listed(NamedTuple):
    """This holds what an index.json lists, by the paths below its folder."""

    inputs: dict[str, Format]
    copies: set[str]  # every name of every file, compressed or not


def listed_by(index: File, reading: Reading, find: Callable[[str], File | None]) -> Listed | None:
    """Give what a file lists, or None if it is no index.json of theirs. `find` looks up a path below its folder."""
    files = _read(index)
    if files is None:
        return None
    for path in (copy.path for copies in files for copy in copies):
        if _LEADS_OUTSIDE.search(path):
            raise DataError(f"{index.name} names {path!r}, which may lie outside its folder. Restore it.")

    def input_of(copies: list[Copy]) -> tuple[str, Format]:
        for path, sizes, description in copies:
            if file := find(posixpath.normpath(path)):
                if sizes and file.size not in sizes:
                    unreadable.refuse_pointers([file])
                    raise DataError(
                        f"{file.name} is cut or damaged: it has {file.size:,} bytes, and {index.name} says "
                        f"{sizes[0]:,}. Restore it."
                    )
                return posixpath.normpath(path), described_input(file, reading, description)
        raise Missing(f"{' or '.join(copy.path for copy in copies)} is missing, though {index.name} lists it")

    with Reader() as reader:
        filled = [copies for copies in files if copies[0].description.count]
        inputs = dict(reader.map(input_of, filled, _THREADS))
    return Listed(inputs, {posixpath.normpath(copy.path) for copies in files for copy in copies})


def described_input(file: File, reading: Reading, description: Description) -> Format:
    if description.format not in SAMPLE_FORMATS:
        raise DataError(f"{file.name} is listed as {description.format!r}; upgrade streampack to read it")
    return SAMPLE_FORMATS[description.format](file, reading, description)


def look_up(store: Store, path: str) -> File | None:
    try:
        return store.stat(path)
    except Missing:
        return None


def _read(index: File) -> list[list[Copy]] | None:
    if index.size > _MOST_INDEX_BYTES:
        return None
    try:
        content = msgspec.json.decode(index.store.read_whole(index.path).removeprefix(b"\xef\xbb\xbf"), type=dict)
    except ValueError, RecursionError:
        return None  # if it was theirs, the files beside it are refused
    try:
        for kind in SAMPLE_FORMATS.values():
            if files := kind.listed_in(content, index.name):
                return [[_checked(copy) for copy in copies] for copies in files]
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"{index.name} is damaged: {type(error).__name__}: {error}. Restore it.") from None
    return None


def _checked(copy: Copy) -> Copy:
    """Check the types of what was taken from an index.json."""
    return msgspec.convert(msgspec.to_builtins(copy), Copy)
