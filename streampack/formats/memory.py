"""These records are in no file: they are a sequence that the user holds, or seeded random documents."""

import json
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import numpy as np

from streampack.config.convert import convert
from streampack.config.schema import Natural
from streampack.core import keyed
from streampack.core.records import Record, null_keys
from streampack.core.tokens import Tokens, offsets_of, ranges
from streampack.errors import ConfigError
from streampack.formats.base import CHUNK_BYTES, Chunk, Format, Wanted
from streampack.packing.base import Positive
from streampack.storage import Reader

SYNTHETIC = "synthetic://"
_SAMPLED = 1024


class _Indexed(Format):
    """A subclass has records that can be had by their index, in units of even size."""

    has_even_units = True

    def __init__(self, num_records: int, text_bytes: int) -> None:
        self.num_records, self.text_bytes = num_records, text_bytes
        self.num_units = int(np.clip(round(text_bytes / CHUNK_BYTES), 1, num_records))

    def span(self, unit: int) -> range:
        return range(self.num_records * unit // self.num_units, self.num_records * (unit + 1) // self.num_units)

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        return f"index {self.span(unit)[index]}"


class InMemory(_Indexed):
    """This input holds texts, lists of ids or dicts, in a sequence or a `datasets.Dataset`."""

    name = "the records"

    def __init__(self, items: Sequence[Any], text_field: str = "text") -> None:
        self._struct_columns = _struct_columns(items)
        items = _by_position(items)
        is_sequence = hasattr(items, "__getitem__") and hasattr(items, "__len__")
        if isinstance(items, str | bytes | Mapping) or not is_sequence or not len(items):
            raise ConfigError(
                "`from_records` needs a non-empty sequence of texts, id lists or dicts. "
                "For an iterable, use `streampack.integrations.webdataset.Pack`."
            )
        self._items, self._text_field = items, text_field
        places = np.unique(np.linspace(0, len(items) - 1, _SAMPLED).astype(int)).tolist()
        sample = [_encoded(items[i]) for i in places]
        self._fingerprint = keyed.digest(len(items), sample)
        super().__init__(len(items), sum(map(len, sample)) * len(items) // len(sample))

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        yield Chunk(self._records(unit))

    def _records(self, unit: int) -> list[Record]:
        span = self.span(unit)
        if hasattr(self._items, "column_names"):  # a Dataset is fast only by slices, which come as columns
            columns: Any = self._items[span.start : span.stop]
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [self._record(self._items[index]) for index in span]

    def _record(self, item: Any) -> Record:
        return dict(item) if isinstance(item, Mapping) else {self._text_field: item}

    def filled_nulls(self, record: Record) -> set[Any]:
        return null_keys(map(record.get, self._struct_columns))

    def fingerprint(self, reader: Reader | None) -> object:
        return self._fingerprint

    @property
    def identity(self) -> Hashable:
        return id(self._items)

    @property
    def checksum_bytes(self) -> int | None:
        # Any other sequence may fetch or compute each item that it is asked for.
        is_at_hand = isinstance(self._items, list | tuple | np.ndarray) or hasattr(self._items, "column_names")
        return self.text_bytes if is_at_hand else None

    def checksum(self, reader: Reader) -> int:
        found = 0
        for unit in range(self.num_units):
            found = zlib.crc32(_encoded(self._records(unit)), found)
        return found


def _struct_columns(items: Any) -> list[str]:
    """Name the columns whose objects Arrow has stored, and so given the same keys."""
    if hasattr(items, "features"):  # a Dataset's Json feature keeps each object as it was
        return [name for name, feature in (items.features or {}).items() if "Json(" not in repr(feature)]
    if hasattr(items, "column_names"):
        return list(items.column_names)
    if hasattr(items, "iloc") and items.ndim == 2 and any(_is_from_arrow(cells) for _, cells in items.items()):
        return list(items.columns)
    return []


def _is_from_arrow(column: Any) -> bool:
    """Tell whether a pandas column of lists came from Arrow, which leaves its own type on it, or arrays in it."""
    return "list<" in str(column.dtype) or np.ndarray in map(type, column)


def _by_position(items: Any) -> Any:
    """Make a collection indexable by position, since pandas and pyarrow index by label or by column."""
    if hasattr(items, "iloc"):
        return items.to_dict("records") if items.ndim == 2 else items.tolist()
    return items.to_pylist() if hasattr(items, "to_pylist") else items


def _encoded(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(value, enc_hook=_plain, order="sorted")
    except UnicodeError:  # half of a surrogate pair, which JSON can escape
        return json.dumps(value, default=_plain, sort_keys=True).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class SyntheticOptions(msgspec.Struct, forbid_unknown_fields=True):
    documents: Positive = 10_000
    length: Positive = 512  # the mean; lengths are spread evenly from 1 to twice this
    seed: Natural = 0
    device: str | None = None

    @classmethod
    def parse(cls, url: str) -> SyntheticOptions:
        return convert(dict(parse_qsl(url.removeprefix(SYNTHETIC).lstrip("?"))), cls, "synthetic://: ")


class Synthetic(_Indexed):
    """This input makes random documents out of the given ids."""

    name = SYNTHETIC

    def __init__(self, url: str, vocabulary: np.ndarray) -> None:
        self.options, self._vocabulary = SyntheticOptions.parse(url), vocabulary
        self.device = self.options.device
        super().__init__(self.options.documents, 4 * self.options.documents * self.options.length)

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        span, length, seed = self.span(unit), self.options.length, self.options.seed
        numbers = np.arange(span.start, span.stop)
        lengths = 1 + (keyed.uniform(keyed.key(seed, "lengths"), numbers) * (2 * length - 1)).astype(np.int64)
        bits = keyed.hashes(keyed.key(seed, "tokens"), ranges(numbers * 2 * length, lengths))
        ids = self._vocabulary[((bits >> 32) * len(self._vocabulary) >> 32).astype(np.int64)]
        yield Chunk([{"input_ids": document} for document in Tokens(ids, offsets_of(lengths)).split()])

    def fingerprint(self, reader: Reader | None) -> object:
        return self.version

    @property
    def version(self) -> object:
        return self.options.documents, self.options.length, self.options.seed
