"""Read files of token ids, end to end. A unit is a range, and has the documents that start in it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streampack.config import Reading
from streampack.core import keyed, records
from streampack.core.tokenized import FileIds, Framing
from streampack.core.tokens import distinct
from streampack.errors import ConfigError, DataError
from streampack.formats.base import CHUNK_BYTES, Chunk, FileFormat, Vocabulary, Wanted
from streampack.formats.token_layout import Layout, Mask, find_layout
from streampack.formats.token_neighbours import beside
from streampack.formats.token_separators import Sample, Separators, find_separators
from streampack.storage import File, Reader

_UNIT_BYTES = 2 * CHUNK_BYTES
_OVERHANG_TOKENS = 8 << 10  # read past a unit's end with it, where its last document mostly ends
_PROBED_TOKENS = 16 << 20  # among which a file without an index must have an EOS
_INDEX_SAMPLE_BYTES = 4 << 10
_SAMPLED_TOKENS = (16 << 10, 1 << 20)  # the second, if the first have no separator
_MOST_BYTE_IDS = 512  # of a tokenizer that has one id for each byte, and its special ones


class _Documents(NamedTuple):
    ids: np.ndarray  # of all of them, end to end
    edges: np.ndarray  # in the file's tokens


class TokenFile(FileFormat):
    """This format reads Megatron's, datatrove's and NumPy's files, and flat ones as nanoGPT, llm.c and OLMo write."""

    extensions = ("bin", "idx", "ds", "npy")
    stored_name = "TokenFile"
    gains_from_sharding = False

    def __init__(self, file: File, reading: Reading) -> None:
        super().__init__(_indexed_by(file), reading)
        if self.compression:
            raise ConfigError(f"{self.name} is compressed, and token files are read in ranges: decompress it")
        self.num_units = max(1, round(self.file.size / _UNIT_BYTES))
        self.has_even_units = self.file.size >= _UNIT_BYTES
        self._vocabulary: Vocabulary | None = None
        self._separators: dict[Vocabulary, Separators] = {}

    def _layout(self, reader: Reader) -> Layout:
        return reader.memo.get(self, lambda: find_layout(self.file, self.reading.dtype, reader))

    def fingerprint(self, reader: Reader | None) -> object:
        if reader is None:
            return super().fingerprint(None)
        layout = self._layout(reader)
        samples = []
        for other in layout.companions:
            if layout.mask and other is layout.mask.file and not self._hides_any(layout, layout.mask, reader):
                continue
            samples.append((other.size, reader.read(other, 0, min(other.size, _INDEX_SAMPLE_BYTES))))
        return keyed.digest(super().fingerprint(reader), layout.dtype.str, samples)

    def _hides_any(self, layout: Layout, mask: Mask, reader: Reader) -> bool:
        """Tell whether a mask counts for a state. One that starts with a loss everywhere may be added or removed."""
        stop = min(self.file.size, layout.offset + _SAMPLED_TOKENS[0] * layout.dtype.itemsize)
        ids = np.frombuffer(reader.read(self.file, layout.offset, stop), layout.dtype)
        return mask.file.base_name.lower().endswith(".loss") or not mask.has_loss(ids, 0, reader).all()

    @property
    def version(self) -> object | None:
        with Reader() as reader:
            layout = self._layout(reader)
        versions = [file.version for file in (self.file, *layout.companions)]
        return (self.name, layout.dtype.str, versions) if all(versions) else None

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        if wanted.vocabulary is None:
            raise ConfigError(f"{self.name} is already tokenized, and is read where it lies: it needs no sharding")
        vocabulary = self._vocabulary = wanted.vocabulary
        return self._read(reader.ahead(self.file, lambda: self._fetch(unit, reader, vocabulary)), reader, wanted)

    def _read(self, fetch: Callable[[], _Documents], reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        ids, edges = fetch()
        assert wanted.vocabulary
        spans = list(self._spans(ids, edges - edges[0], wanted.vocabulary))
        mask = self._layout(reader).mask
        has_loss = mask.has_loss(ids, int(edges[0]), reader) if mask else None
        if has_loss is not None and not has_loss.all():
            yield Chunk([{"input_ids": ids[start:stop], "loss_mask": has_loss[start:stop]} for start, stop in spans])
        else:
            yield wanted.chunk(partial(self._chunk, ids, spans))

    def _chunk(self, ids: np.ndarray, spans: list[tuple[int, int]], wanted: Wanted) -> Chunk:
        if wanted.text_field == "text" or (wanted.fields == ("input_ids",) and not wanted.filtered):
            view = ids.data  # which is sliced far sooner than an array
            return Chunk([view[start:stop] for start, stop in spans], "ids")
        return Chunk([{"input_ids": ids[start:stop]} for start, stop in spans])

    def _spans(self, ids: np.ndarray, edges: np.ndarray, vocabulary: Vocabulary) -> Iterable[tuple[int, int]]:
        return pairwise(edges.tolist())

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        assert self._vocabulary
        return f"the document at token {self._fetch(unit, reader, self._vocabulary).edges[index]:,}"

    def _fetch(self, unit: int, reader: Reader, vocabulary: Vocabulary) -> _Documents:
        tokens = _Tokens(self.file, self._layout(reader), self.num_units, vocabulary, self._separators, reader)
        if tokens.layout.dtype.itemsize == 1 and self.reading.dtype and vocabulary.size > _MOST_BYTE_IDS:
            raise ConfigError(
                f"{self.name}: one byte cannot hold the tokenizer's {vocabulary.size:,} ids. Change `dtype`."
            )
        found = tokens.documents(unit)
        ids = found.ids
        if len(ids) and (ids.max() >= vocabulary.size or (ids.dtype.kind == "i" and ids.min() < 0)):
            at = int(np.argmax((ids < 0) | (ids >= vocabulary.size)))
            raise DataError(
                f"{self.name}: token {found.edges[0] + at:,} is {ids[at]}, outside the tokenizer's "
                f"{vocabulary.size:,} ids. Use the tokenizer that made the file, and check any `dtype`."
            )
        return found._replace(ids=FileIds.of(ids, tokens.framing_until(int(found.edges[-1]))))


class _Tokens:
    """This stands for a token file while one of its units is read."""

    def __init__(
        self,
        file: File,
        layout: Layout,
        num_units: int,
        vocabulary: Vocabulary,
        known: dict[Vocabulary, Separators],
        reader: Reader,
    ) -> None:
        self.layout = layout
        self._file = file
        self._num_units = num_units
        self._vocabulary = vocabulary
        self._reader = reader
        self._count = (file.size - layout.offset) // layout.dtype.itemsize
        if vocabulary not in known:
            known[vocabulary] = self._find_separators()
        self._separators = known[vocabulary]
        # With no EOS to add, a cut changes no token. So a flat file's unit in which nothing starts is a document.
        self._may_cut = not (vocabulary.adds_eos or layout.index)

    def _find_separators(self) -> Separators:
        for count in _SAMPLED_TOKENS:
            found = find_separators(self._sample(min(count, self._count)), self._vocabulary)
            if found.are_seen or count >= self._count:
                break
        return found

    def _sample(self, count: int) -> Sample:
        index, mask = self.layout.index, self.layout.mask
        edges = distinct(index.edges(0, count)) if index and count else None
        ids = self._between(0, count if edges is None else int(edges[-1]))
        last = int(self._between(self._count - 1, self._count)[0]) if count else -1
        return Sample(ids, edges, mask.has_loss(ids, 0, self._reader) if mask else None, last)

    def framing_until(self, stop: int) -> Framing:
        """Say what the documents of a unit that ends at this token may be given."""
        framing, leading = self._separators.framing, self._separators.leading
        return framing._replace(tail=leading) if leading is not None and stop == self._count else framing

    def documents(self, unit: int) -> _Documents:
        if not self._count:
            return _Documents(self._between(0, 0), np.zeros(1, np.int64))
        if not self.layout.index:
            return self._by_separators(unit)
        # The index is checked even where the separators overrule it.
        edges = distinct(self.layout.index.edges(self._start_of(unit), self._start_of(unit + 1)))
        if not self._separators.are_used:
            return _Documents(self._between(int(edges[0]), int(edges[-1])), edges)
        found = self._by_separators(unit)
        if len(found.edges) <= 2 and self._separators.are_missed_in(edges):
            raise DataError(
                f"{self._file.name} starts with documents that have separators, and those near token {edges[0]:,} "
                "have none. If it was merged from files of both kinds, give those instead."
            )
        return found

    def _start_of(self, unit: int) -> int:
        return min(self._count, self._count * unit // self._num_units)

    def _between(self, start: int, stop: int) -> np.ndarray:
        offset, dtype = self.layout.offset, self.layout.dtype
        first, last = (offset + min(token, self._count) * dtype.itemsize for token in (start, stop))
        if last - first > records.MAX_DOCUMENT_BYTES + 2 * _UNIT_BYTES:
            raise self._too_large(start)
        return np.frombuffer(self._reader.read(self._file, first, last, self.layout.sha256), dtype)

    def _too_large(self, token: int) -> DataError:
        limit = records.MAX_DOCUMENT_BYTES >> 20
        return DataError(f"{self._file.name}: a document after token {token:,} is over the limit of {limit} MB")

    def _starts_in(self, ids: np.ndarray, first: int) -> np.ndarray:
        """Find where documents start: by the file's separators.

        `ids` begin at token `first`, which is looked at only to tell about the one after it.
        """
        return self._separators.starts_in(ids).nonzero()[0] + (first + 1)

    def _by_separators(self, unit: int) -> _Documents:
        start, stop = self._start_of(unit), self._start_of(unit + 1)
        first = max(0, start - 1)
        ids = self._between(first, stop + _OVERHANG_TOKENS)
        starts = self._starts_in(ids, first)
        num_own = int(starts.searchsorted(stop))
        edges = starts[: num_own + 1]
        if not num_own and not self._separators.are_seen:
            self._require_some_eos()
        if start == 0 or (self._may_cut and not num_own):
            edges = np.append(start, edges)
        elif not num_own:
            return _Documents(ids[:0], np.array([start]))
        end = self._end_of_last(unit, edges[-1] if edges[-1] >= stop else None)
        edges = np.append(edges[edges < stop], end)
        if end > first + len(ids):
            ids = np.concatenate([ids, self._between(first + len(ids), end)])
        return _Documents(ids[edges[0] - first : end - first], edges)

    def _end_of_last(self, unit: int, found: int | None) -> int:
        """Find where a unit's last document ends. `found` is the next document's start, if that has been seen."""
        stop = self._start_of(unit + 1)
        if not self._may_cut:
            return self._next_start(stop, self._count) if found is None else int(found)
        next_stop = self._start_of(unit + 2)
        end = self._next_start(stop, next_stop) if found is None else int(found)
        return end if end < next_stop else stop

    def _next_start(self, token: int, limit: int) -> int:
        """Find the first start of a document from `token` on, or give `limit` if there is none before it."""
        at, size = max(0, token - 1), 8 * _OVERHANG_TOKENS
        while at + 1 < limit:
            if (at - token) * self.layout.dtype.itemsize > records.MAX_DOCUMENT_BYTES:
                raise self._too_large(token)
            starts = self._starts_in(self._between(at, min(limit, at + size + 1)), at)
            if len(starts):
                return int(starts[0])
            at += size
            size = min(2 * size, _UNIT_BYTES)
        return limit

    def _require_some_eos(self) -> None:
        """Refuse a file that was made with another EOS, which would be one endless document."""

        def has_some() -> bool:
            limit = min(self._count, _PROBED_TOKENS)
            return self._next_start(1, limit) < limit or self._between(limit - 1, limit)[0] == eos

        eos = self._vocabulary.eos
        if self._vocabulary.adds_eos and not self._reader.memo.get((self._file, "has an EOS"), has_some):
            raise DataError(
                f"{self._file.name} has no index, and no EOS ({eos}) among its first tokens. Set `eos` to the id "
                "that ends its documents, or to false if it has none. Check the tokenizer and `dtype` too."
            )


def _indexed_by(file: File) -> File:
    """Give the `.bin` of a Megatron `.idx`, and any other file as it is."""
    if not file.base_name.lower().endswith(".idx"):
        return file
    data = beside(file, ".bin", instead_of=".idx")
    if data is None:
        raise DataError(f"{file.name} has no .bin beside it. Restore that, or leave this out.")
    return data
