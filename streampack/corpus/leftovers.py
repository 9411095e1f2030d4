"""Decide which of a folder's files are data, by these rules in turn, which the manual repeats.

1. Hidden files, notes, checksums and files of no known format are no data.
2. Nor is JSON that holds no records.
3. Token files are the data if nothing but a little plain text lies beside them, or if `dtype` is set.
4. Plain text in or above a folder of record files is no data. If there is much of it, the folder is refused.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from streampack.config import Reading
from streampack.core import naming, records
from streampack.corpus.unreadable import refuse_other_compression
from streampack.errors import ConfigError, DataError
from streampack.formats import format_for, format_of
from streampack.formats.text import PlainText
from streampack.formats.token_neighbours import companions_among
from streampack.formats.tokens import TokenFile
from streampack.storage import File

_CACHED_BY_DATASETS = re.compile(r"cache-[0-9a-f]{16}\w*\.arrow")
_MOST_DESCRIPTION_BYTES = 16 << 20
_FEW_JSON_FILES = 16  # to look into each
_MOST_NOTE_BYTES = 1 << 20  # unless the records are over ten times as large
_MOST_NAME_CHARACTERS = 150
_NAMED_FILES = 5


@dataclass
class PassedOver:
    """This gathers the files of a source that are not read, by the reason."""

    names: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reason: str, name: str) -> None:
        self.names[reason].append(name)

    def __str__(self) -> str:
        return "; ".join(f"{len(names):,} {reason}: {names[:_NAMED_FILES]}" for reason, names in self.names.items())


def data_files(
    files: dict[str, File], other_data: dict[str, int], reading: Reading, passed_over: PassedOver
) -> dict[str, File]:
    """Return the data among files, by their paths below the source. `other_data` has the sizes of known records."""
    kept = _without_companions(files, reading)

    def pass_over(reason: str, paths: Iterable[str]) -> None:
        for path in list(paths):
            passed_over.add(reason, path)
            del kept[path]

    for path in list(kept):
        if reason := _reason_by_name(path, kept[path], reading):
            pass_over(reason, [path])

    descriptions = _descriptions(kept, reading)
    if len(descriptions) == len(kept) and not other_data:  # with nothing else, a `transform` may have a use for them
        descriptions = [path for path in descriptions if naming.is_description(kept[path].base_name)]
    pass_over("that describe data", descriptions)

    token_files = {path: file for path, file in kept.items() if format_for(file.base_name, reading) is TokenFile}
    others = {path: file for path, file in kept.items() if path not in token_files}
    if token_files and not other_data and (reading.dtype or _are_notes_on(others, token_files)):
        pass_over("beside token files", others)
        return kept
    pass_over("of binary data beside records", token_files)

    if not reading.format:
        pass_over("of plain text beside records", _notes_beside_records(kept, other_data))
    return kept


def _without_companions(files: dict[str, File], reading: Reading) -> dict[str, File]:
    """Leave out the indexes, masks, caches and notes that belong to a token file."""
    paths = [path for path, file in files.items() if format_for(file.base_name, reading) is TokenFile]
    companions = companions_among(files, paths)
    return {path: file for path, file in files.items() if path not in companions}


def _reason_by_name(path: str, file: File, reading: Reading) -> str | None:
    name = file.base_name
    if naming.is_hidden(path) or _CACHED_BY_DATASETS.fullmatch(name):
        return "hidden or temporary"
    if format_of(name) in (None, PlainText) and naming.is_note(name):
        return "notes or checksums"
    if name.lower().endswith(".ds.index"):
        raise DataError(f"{file.name} has no .ds beside it. Restore that, or remove this.")
    if format_for(name, reading) is None:
        refuse_other_compression(file)
        return "of no known format"
    return None


def _are_notes_on(others: dict[str, File], token_files: dict[str, File]) -> bool:
    """Tell whether the others are only notes, such as a log. If not, a `.bin` or `.npy` may as well be weights."""
    most_bytes = min(_MOST_NOTE_BYTES, sum(file.size for file in token_files.values()) / 10)
    is_plain = all(format_of(file.base_name) is PlainText for file in others.values())
    return is_plain and sum(file.size for file in others.values()) <= most_bytes


def _descriptions(files: dict[str, File], reading: Reading) -> list[str]:
    """List the JSON files that hold no records."""
    candidates = [path for path, file in files.items() if file.base_name.lower().endswith(".json")]
    if len(candidates) > _FEW_JSON_FILES:
        candidates = [path for path in candidates if naming.is_description(files[path].base_name)]
    return [path for path in candidates if _is_description(files[path], reading.text_field)]


def _is_description(file: File, text_field: str) -> bool:
    has_usual_name = naming.is_description(file.base_name)
    if file.size > _MOST_DESCRIPTION_BYTES or (file.size > _MOST_NOTE_BYTES and not has_usual_name):
        return False
    text = file.store.read_whole(file.path).decode("utf-8-sig", "replace").strip()
    try:
        value, stop = json.JSONDecoder().raw_decode(text)
    except ValueError, RecursionError:
        return has_usual_name and f'"{text_field}"' not in text
    lists = [value] if isinstance(value, list) else list(value.values()) if isinstance(value, dict) else []
    first_objects = [found[0] for found in lists if isinstance(found, list) and found and isinstance(found[0], dict)]
    if any(records.has_content(record, text_field) for record in (value, *first_objects)):
        return False
    is_lookup = isinstance(value, dict) or (isinstance(value, list) and all(map(_is_name, value)))
    return has_usual_name or (is_lookup and stop == len(text) and not first_objects)


def _is_name(value: object) -> bool:
    """Tell whether a list's element could name a class, and is too short to be a document."""
    return not isinstance(value, dict) and len(str(value)) <= _MOST_NAME_CHARACTERS


def _notes_beside_records(files: dict[str, File], other_data: dict[str, int]) -> list[str]:
    """List the plain text in or above a folder that has record files."""
    texts = [path for path, file in files.items() if format_of(file.base_name) is PlainText]
    record_sizes = {path: files[path].size for path in files.keys() - texts} | other_data
    folders = {""} if record_sizes else set()
    for folder in set(map(posixpath.dirname, record_sizes)):
        while folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    notes = [path for path in texts if posixpath.dirname(path) in folders]
    if sum(files[path].size for path in notes) > max(_MOST_NOTE_BYTES, sum(record_sizes.values()) / 10):
        described = sorted(record_sizes)[:_NAMED_FILES]
        raise ConfigError(
            f"the plain text in {notes[:_NAMED_FILES]} is too much to be notes on {described}. "
            "Say which is the data with a glob such as `*.txt`, or with a list of globs for both."
        )
    return notes
