"""Records to documents: take the split's share, filter, transform, and deal with bad and empty ones."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streampack import fingerprints, keyed, records
from streampack.config import Reading
from streampack.corpus.units import Units
from streampack.errors import DataError
from streampack.formats import Chunk, Wanted
from streampack.records import MISSING, BadRecord, Record, Texts
from streampack.storage import Reader
from streampack.tokens import lengths_of

log = logging.getLogger("streampack")

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}
_LOGGED_BAD_RECORDS = 10


class Kept(NamedTuple):
    documents: list[bytes]
    sizes: np.ndarray
    origins: np.ndarray  # each one's unit << 32 | its index there
    counts: Counter[str]

    @staticmethod
    def join(chunks: list["Kept"]) -> "Kept":
        """Empties `chunks`, so that nothing else holds their documents."""
        none = np.empty(0, np.int64)
        sizes, origins = (np.concatenate([none, *(chunk[column] for chunk in chunks)]) for column in (1, 2))
        joined = Kept([], sizes, origins, Counter())
        for chunk in chunks:
            joined.documents.extend(chunk.documents)
            joined.counts.update(chunk.counts)
        chunks.clear()
        return joined


@dataclass
class Documents:
    units: Units
    reading: Reading
    fields: tuple[str, ...] | None  # those that `to_document` looks at; None for all
    is_text: bool  # whether `to_document` gives a record's text as it is
    to_document: Callable[[Record], bytes]
    _num_logged: int = 0

    def __post_init__(self) -> None:
        reading = self.reading
        filtered = tuple(field for field, _, _ in reading.where or [])
        fields = None if reading.transform else self.fields
        is_plain = self.is_text and not (filtered or reading.transform)
        self._wanted = Wanted(fields, filtered, reading.text_field if is_plain else None)

    def open(self, unit: int, reader: Reader) -> Iterator[Kept]:
        """Starts any remote read at once."""
        source, part = self.units.find(unit)
        return self._read(unit, source.open(part, reader, self._wanted), reader)

    def locate(self, origin: int, reader: Reader) -> tuple[str, str]:
        """A document's file, and its place there."""
        unit, index = divmod(origin, 1 << 32)
        source, part = self.units.find(unit)
        return source.name, source.locate(part, index, reader)

    def _read(self, unit: int, chunks: Iterator[Chunk], reader: Reader) -> Iterator[Kept]:
        num_read = 0
        for chunk in chunks:
            reader.check()
            indices = np.arange(num_read, num_read + len(chunk))
            num_read += len(chunk)
            if (is_in_split := self.units.share(unit, indices)) is not None:
                chunk = type(chunk)(chunk[index] for index in is_in_split.nonzero()[0].tolist())  # type: ignore[misc]
                indices = indices[is_in_split]
            origins, counts = indices + (unit << 32), Counter[str]()
            documents = self._texts(chunk)
            if documents is None or not (sizes := lengths_of(documents)).all():
                documents, origins = self._one_by_one(documents or chunk, origins, counts, reader)
                sizes = lengths_of(documents)
            counts["records"] += len(documents)
            if sizes.max(initial=0) > records.MAX_DOCUMENT_BYTES:
                raise records.too_large(", ".join(self.locate(int(origins[sizes.argmax()]), reader)))
            yield Kept(documents, sizes, origins, counts)

    def _texts(self, chunk: Chunk) -> list[bytes] | None:
        """The quick way, for a chunk in which every record simply has its text."""
        if isinstance(chunk, Texts):
            return chunk
        if field := self._wanted.text_field:
            try:
                return [record[field].encode() for record in chunk]  # type: ignore[index]
            except (KeyError, TypeError, AttributeError, UnicodeError):
                pass
        return None

    def _one_by_one(
        self, items: list[Any], origins: np.ndarray, counts: Counter[str], reader: Reader
    ) -> tuple[list[bytes], np.ndarray]:
        documents, kept = [], []
        for item, origin in zip(items, origins.tolist(), strict=True):
            if item is None:
                continue
            try:
                document = item if isinstance(item, bytes) else self._document(item)
                fate = "filtered_records" if document is None else "empty_records"
            except BadRecord as error:
                self._report(error, origin, reader)
                document, fate = None, "bad_records"
            except Exception as error:
                error.add_note(f"while streampack read {', '.join(self.locate(origin, reader))}")
                raise
            if document:
                documents.append(document)
                kept.append(origin)
            else:
                counts[fate] += 1
                counts["records"] += 1
        return documents, np.array(kept, np.int64)

    def _document(self, record: Record | BadRecord) -> bytes | None:
        if isinstance(record, BadRecord):
            raise record
        for condition in self.reading.where or ():
            if not _holds(record, *condition):
                return None
        if self.reading.transform:
            record = self.reading.transform(record)
            if record is None:
                return None
            if not isinstance(record, Mapping):
                raise DataError(f"`transform` returned a {type(record).__name__}; return a record (a dict) or None")
        return self.to_document(record)

    def _report(self, error: BadRecord, origin: int, reader: Reader) -> None:
        if self.reading.on_error == "raise":
            where = ", ".join(self.locate(origin, reader))
            raise DataError(f'{where}: {error}. To pass over bad records, set on_error="skip".') from None
        if self._num_logged < _LOGGED_BAD_RECORDS:
            self._num_logged += 1
            log.warning("passing over %s: %s", ", ".join(self.locate(origin, reader)), error)


def _holds(record: Record, field: str, name: str, operand: Any) -> bool:
    """As in SQL, a missing or null field meets no condition, other than being equal to null."""
    value = records.lookup(record, field)
    if value is MISSING or value is None:
        return operand is None and name == "=="
    example = next(iter(operand), None) if name in ("in", "not in") else operand
    try:
        if isinstance(value, str) and isinstance(example, int | float):  # a table's cells are all text
            if not value.strip():
                return False
            value = float({"true": "1", "false": "0"}.get(value.strip().lower(), value))
        return bool(_OPERATORS[name](value, operand))
    except (TypeError, ValueError):
        raise BadRecord(f"`where` cannot tell whether {field} {name} {operand!r}, for it is {value!r:.80}") from None


def reading_fingerprint(units: Units, reading: Reading) -> dict[str, str]:
    """What fixes the documents, by the name of the settings to blame."""
    where = [
        (field, name, sorted(map(repr, operand)) if name in ("in", "not in") else repr(operand))
        for field, name, operand in reading.where or []
    ]
    parsing = (reading.text_field, reading.document, reading.encoding, reading.separator)
    return {
        fingerprints.DATA: units.fingerprint,
        fingerprints.PARSING: keyed.digest(parsing)[:8],
        fingerprints.FILTERS: keyed.digest(where, reading.transform is not None)[:8],
        fingerprints.SHARE: keyed.digest([float(edge) for edge in units.interval])[:8],
    }


def check_mostly_good(counts: Counter[str], least_bad: int, where: str) -> None:
    """Skipping is for the odd record. If most are bad, the settings or the files are wrong."""
    if counts["bad_records"] >= least_bad and 2 * counts["bad_records"] > counts["records"]:
        raise DataError(
            f"{counts['bad_records']:,} of {counts['records']:,} records read from {where} are bad, "
            'which is too many to skip. Set on_error="raise" to see the first.'
        )


def nothing_kept(counts: Counter[str], where: str) -> DataError:
    fates = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
    return DataError(
        f"{where} gave nothing to train on ({fates or 'no records'}). "
        "Check `where`, `transform`, `text_field`, `holdout`, `subsample` and `overflow`."
    )
