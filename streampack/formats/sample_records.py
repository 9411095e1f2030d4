"""Turn the samples of MDS and LitData into chunks, with only the columns that are wanted."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streampack.config import Reading
from streampack.core import tokenized
from streampack.core.records import OTHER_CONTENT, BadRecord
from streampack.core.tokenized import FileIds
from streampack.core.tokens import distinct, lengths_of, offsets_of
from streampack.errors import ConfigError, DataError
from streampack.formats.base import Chunk, Vocabulary, Wanted
from streampack.formats.sample_columns import Samples, decoded, fault_among
from streampack.formats.token_layout import refuse_wider
from streampack.formats.token_separators import Sample, Separators, find_separators
from streampack.storage import File

_SAMPLED_BYTES = 16 << 10


def _undecodable(name: str, reason: str) -> str:
    return f"the column `{name}` is needed, but it is {reason}. Write it again as text, JSON or an array."


class _PartialRecord(dict[str, Any]):
    """This record lacks the columns that cannot be decoded, and says why to a `transform` that asks for one."""

    undecodable: dict[str, str]

    def __missing__(self, name: str) -> Any:
        if name in self.undecodable:
            raise DataError(_undecodable(name, self.undecodable[name]))
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.undecodable else super().get(name, default)


def _matching(names: list[str], fields: Iterable[str]) -> list[str]:
    asked = {name for field in fields for name in (field.lower(), field.lower().partition(".")[0])}
    return [name for name in names if name.lower() in asked]


def content_column(names: list[str], text_field: str) -> str:
    """Name the column that is trained on. By default that is `text`, or else `input_ids`, or llm-foundry's `tokens`."""
    if text_field != "text" or _matching(names, ["text"]):
        return text_field
    return next((name for usual in (*OTHER_CONTENT, "tokens") for name in _matching(names, [usual])), text_field)


@dataclass
class Chunker:
    """A chunker makes the chunks of one file."""

    file: File
    reading: Reading
    wanted: Wanted
    separators: Callable[[Vocabulary], Separators]

    def chunk(self, samples: Samples) -> Chunk:
        return self.wanted.chunk(lambda wanted: replace(self, wanted=wanted)._chunk(samples))

    def _chunk(self, samples: Samples) -> Chunk:
        wanted, content = self.wanted, content_column(samples.names, self.reading.text_field)
        names = self._columns(samples, content)
        if names == [wanted.text_field] and (texts := samples.texts(content)) is not None:
            return Chunk(texts, "texts")
        columns = {name: self._values(samples, name, content) for name in names}
        if wanted.vocabulary and self._wants_only_ids(names, content) and _are_ids(columns.get(content, [])):
            ids = np.concatenate(columns[content])
            if len(ids) and 0 <= ids.min() <= ids.max() < wanted.vocabulary.size:  # else each record is judged
                return self._documents(ids, columns, content, self.separators(wanted.vocabulary))
        rows = zip(*columns.values(), strict=True) if columns else [()] * samples.count
        return Chunk([fault_among(row) or self._record(names, row, samples) for row in rows])

    def _columns(self, samples: Samples, content: str) -> list[str]:
        """Choose the columns to decode, and refuse any that is needed and cannot be."""
        wanted, names = self.wanted, samples.names
        fields = [content, *(wanted.fields or ()), *wanted.filtered]
        masks = list(filter(tokenized.mask_named, names))
        has_text = content == "text" and bool(_matching(names, ["text"]))
        if has_text and not ("input_ids" in names and tokenized.has_marks(masks)):
            fields = [field for field in fields if field != "input_ids" or field in wanted.filtered]
        elif has_text or tokenized.names_ids(content):
            fields += masks
        needed = _matching(names, wanted.filtered if self.reading.transform else fields)
        for name in needed:
            if name in samples.undecodable:
                raise DataError(f"{self.file.name}: {_undecodable(name, samples.undecodable[name])}")
        # With none of its fields a record is refused, and the message should list all that there are.
        if wanted.fields is None or not _matching(names, [content, *wanted.fields]):
            return [name for name in names if name not in samples.undecodable]
        return needed

    def _record(self, names: list[str], row: tuple[Any, ...], samples: Samples) -> dict[str, Any]:
        if not (samples.undecodable and self.reading.transform):
            return dict(zip(names, row, strict=True))
        record = _PartialRecord(zip(names, row, strict=True))
        record.undecodable = samples.undecodable
        return record

    def _values(self, samples: Samples, name: str, content: str) -> list[Any]:
        """Decode a column. Where it holds the bare bytes of ids or of their masks, they become arrays."""
        values = samples.values(name)
        is_numbers = tokenized.names_ids(content) and (name == content or tokenized.mask_named(name))
        if not (is_numbers and set(map(type, values)) == {bytes}):
            return values
        if self.reading.dtype is None:
            raise ConfigError(
                f"{self.file.name}: the column `{name}` holds bytes, which do not say how wide a token is. "
                'Set `dtype`: llm-foundry writes "int64".'
            )
        dtype = np.dtype(self.reading.dtype).newbyteorder("<")
        if name == content:
            head = values[0][:_SAMPLED_BYTES]
            refuse_wider(replace(self.file, size=len(head)), head, dtype)
        return [decoded(partial(np.frombuffer, dtype=dtype), value, name) for value in values]

    def _wants_only_ids(self, names: list[str], content: str) -> bool:
        fields = self.wanted.fields
        is_all = fields is not None and {*fields} <= {"text", "input_ids", content}
        return is_all and not any(map(tokenized.mask_named, names))

    def _documents(self, ids: np.ndarray, columns: dict[str, list[Any]], content: str, found: Separators) -> Chunk:
        """Give a record for each document of samples that may be packed rows. No document spans two samples."""
        sample_edges = offsets_of(lengths_of(columns[content]))
        edges = distinct(sample_edges, found.starts_in(ids).nonzero()[0] + 1)
        framed = FileIds.of(ids, found.framing)
        spans = pairwise(edges.tolist())
        if not self.wanted.filtered and (self.wanted.text_field or self.wanted.fields == (content,)):
            view = framed.data
            return Chunk([view[start:stop] for start, stop in spans], "ids")
        rows = list(zip(*columns.values(), strict=True))
        owners = (sample_edges.searchsorted(edges[:-1], "right") - 1).tolist()
        records: list[dict[str, Any] | BadRecord] = [
            fault_among(rows[owner]) or {**dict(zip(columns, rows[owner], strict=True)), content: framed[start:stop]}
            for owner, (start, stop) in zip(owners, spans, strict=True)
        ]
        return Chunk(records)

    def separators_in(self, samples: Samples, vocabulary: Vocabulary) -> Separators:
        """Judge from a file's first samples what separates its documents, as for a token file with an index."""
        content = content_column(samples.names, self.reading.text_field)
        arrays = [value for value in self._values(samples, content, content) if _are_ids([value])]
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.int64)
        edges = distinct(offsets_of(lengths_of(arrays))) if len(ids) else None
        return find_separators(Sample(ids, edges, None, int(ids[-1]) if len(ids) else -1), vocabulary)


def _are_ids(values: list[Any]) -> bool:
    if not values or not all(isinstance(value, np.ndarray) and value.ndim == 1 for value in values):
        return False
    dtypes = {value.dtype for value in values}
    return len(dtypes) == 1 and dtypes.pop().kind in "iu"
