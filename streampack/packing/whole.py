"""These packings keep documents whole: they cut only what is longer than a row, then arrange the pieces.

The price: padding, and a partly filled row at the end of each slice.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import CONTEXT, DOCUMENT, SEGMENT, Tokens, divide_up, gather, offsets_of, ranges
from streampack.packing import pairs
from streampack.packing.base import (
    SLICE_BYTES,
    Overflow,
    PackContext,
    Packed,
    Packing,
    Positive,
    RowSpec,
    TooLong,
    start_padding,
    with_bos_and_eos,
)

BYTES_PER_TOKEN = 4.5  # of English, to size slices before anything is tokenized
_LEAST_ROWS_PER_SLICE = 64  # of which the last is partly empty
_SORTED_SLICE_BYTES = 4 << 20


class Pieces(NamedTuple):
    """Pieces are spans of a slice's tokens, each of which becomes a segment."""

    starts: np.ndarray
    lengths: np.ndarray
    documents: np.ndarray
    is_first: np.ndarray  # of its document

    def take(self, chosen: np.ndarray) -> Pieces:
        return Pieces(*(column[chosen] for column in self))


@dataclass
class PaddedRows:
    """These rows are kept end to end, and padded only when they are read."""

    ids: np.ndarray
    offsets: np.ndarray
    spec: RowSpec
    labels: np.ndarray | None  # of each piece
    row_offsets: np.ndarray  # among the pieces

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, ticks: slice) -> np.ndarray:
        offsets = self.offsets[ticks.start : ticks.stop + 1]
        lengths = offsets[1:] - offsets[:-1]
        rows = self.spec.padding((len(lengths), self.spec.width), self.ids.dtype)
        for row, (start, stop) in zip(rows, pairwise(offsets.tolist()), strict=True):
            row[: stop - start] = self.ids[start:stop]
        start_padding(rows, lengths)
        if self.labels is not None and self.spec.holds_pairs:
            numbers, columns = np.nonzero(rows & DOCUMENT)
            values = self.labels[self.row_offsets[ticks.start] :][: len(numbers)]
            rows[numbers[:, None], self.spec.seq_len + columns[:, None] + np.arange(values.shape[1])] = values
        elif self.labels is not None:
            rows[:, -1] = self.labels[ticks]
        return rows


def lay_out(tokens: Tokens, pieces: Pieces, row_offsets: np.ndarray, spec: RowSpec) -> PaddedRows:
    """Lay pieces out in rows. Row i holds pieces row_offsets[i] up to row_offsets[i + 1]."""
    offsets = offsets_of(pieces.lengths)
    is_in_place = offsets[-1] == len(tokens.ids) and np.array_equal(pieces.starts, offsets[:-1])
    laid = Tokens(tokens.ids if is_in_place else gather(tokens.ids, pieces.starts, pieces.lengths), offsets)
    if spec.style != "document":
        has_bos = np.full(len(pieces.starts), spec.style == "segment")
        has_bos[row_offsets[:-1]] = True
        laid = with_bos_and_eos(laid, spec.bos, spec.eos, has_bos)
    starts, flags = laid.offsets[:-1], np.where(pieces.is_first, DOCUMENT | SEGMENT, SEGMENT)
    laid.ids[starts] |= flags.astype(laid.ids.dtype)
    labels = None if tokens.labels is None else tokens.labels[pieces.documents]
    return PaddedRows(laid.ids, laid.offsets[row_offsets], spec, labels, row_offsets)


def cut(offsets: np.ndarray, longest: int) -> Pieces:
    """Cut each sequence into full pieces and a remainder."""
    counts = divide_up(np.diff(offsets), longest)
    documents, number = np.repeat(np.arange(len(counts)), counts), ranges(0, counts)
    starts = offsets[documents] + number * longest
    return Pieces(starts, np.minimum(longest, offsets[documents + 1] - starts), documents, number == 0)


def overhead(spec: RowSpec) -> tuple[int, int]:
    """Count the tokens that `lay_out` will add to each piece, and to each row."""
    if spec.style == "segment":
        return spec.num_bos + spec.num_eos, 0
    if spec.style == "row":
        return spec.num_eos, spec.num_bos
    return 0, 0


def fill_in_order(sizes: np.ndarray, capacity: int, most: int | None = None) -> np.ndarray:
    """Give the offsets of rows that each take as many of the next pieces as fit."""
    ends = offsets_of(sizes)
    row_offsets = [0]
    while (first := row_offsets[-1]) < len(sizes):
        stop = int(ends.searchsorted(ends[first] + capacity, "right")) - 1
        row_offsets.append(min(stop, first + most) if most else stop)
    return np.array(row_offsets)


class WholeDocuments(Packing, frozen=True):
    """A subclass says which pieces share a row."""

    keeps_documents_whole: ClassVar[bool] = True
    overflow: Overflow | None = None

    @property
    def is_asked_to_split(self) -> bool:
        return self.overflow == "split"

    def adapt(self, spec: RowSpec) -> RowSpec:
        return replace(spec, overflow=self.overflow or spec.overflow)

    def slice_bytes(self, spec: RowSpec) -> int:
        return max(SLICE_BYTES, int(_LEAST_ROWS_PER_SLICE * spec.seq_len * BYTES_PER_TOKEN))

    def arrange(self, pieces: Pieces, extra: int, capacity: int, context: PackContext) -> tuple[Pieces, np.ndarray]:
        """Give the pieces in row order, and each row's offset among them. Each piece takes `extra` more tokens."""
        raise NotImplementedError

    def pack(self, tokens: Tokens, spec: RowSpec, context: PackContext) -> Packed:
        tokens = _limit(tokens, spec, context)
        if spec.style == "document" and not spec.holds_pairs:  # whose template has placed them
            tokens = with_bos_and_eos(tokens, spec.bos, spec.eos)
        per_piece, per_row = overhead(spec)
        pieces = cut(tokens.offsets, spec.seq_len - per_row - per_piece)
        return lay_out(tokens, *self.arrange(pieces, per_piece, spec.seq_len - per_row, context), spec)


def _limit(tokens: Tokens, spec: RowSpec, context: PackContext) -> Tokens:
    """Apply the overflow rule to the documents that do not fit a row."""
    lengths, counts = tokens.lengths, context.counts
    too_long = np.flatnonzero(lengths > spec.room)
    if not len(too_long):
        return tokens
    if spec.overflow == "error":
        raise TooLong(int(too_long[0]), int(lengths[too_long[0]]))
    if spec.overflow == "split":
        counts["split_documents"] += len(too_long)
        return tokens
    if spec.holds_pairs and spec.overflow == "truncate":
        is_kept = ~pairs.cut_off(tokens, spec.room)
        kept = np.add.reduceat(is_kept, tokens.offsets[:-1], dtype=np.int64)
        _count_losses(lengths[too_long], kept[too_long], counts)
        return tokens.only(tokens.ids[is_kept], kept)
    kept = lengths.copy()
    for document, start in zip(too_long.tolist(), tokens.offsets[too_long].tolist(), strict=True):
        head = tokens.ids[start + 1 : start + spec.room]
        has_nothing_to_learn = len(head) > 0 and (head & CONTEXT).all()
        kept[document] = 0 if spec.overflow == "drop" or has_nothing_to_learn else spec.room
    _count_losses(lengths[too_long], kept[too_long], counts)
    starts = np.append(0, tokens.offsets[too_long + 1])  # of the stretches between what is cut off
    stops = np.append(tokens.offsets[too_long] + kept[too_long], tokens.offsets[-1])
    return tokens.only(gather(tokens.ids, starts, stops - starts), kept)


def _count_losses(lengths: np.ndarray, kept: np.ndarray, counts: Counter[str]) -> None:
    for length, num_kept in zip(lengths.tolist(), kept.tolist(), strict=True):
        fate = "truncated" if num_kept else "dropped"
        counts[f"{fate}_documents"] += 1
        counts[f"{fate}_tokens"] += length - num_kept


class Greedy(WholeDocuments, tag="greedy", frozen=True):
    """This packing puts documents in a row in order, as many as fit."""

    max_docs: Positive | None = None

    def identity(self) -> dict[str, object]:
        return {"kind": "greedy", "overflow": self.overflow, "max_docs": self.max_docs}

    def arrange(self, pieces: Pieces, extra: int, capacity: int, context: PackContext) -> tuple[Pieces, np.ndarray]:
        return pieces, fill_in_order(pieces.lengths + extra, capacity, self.max_docs)


class OnePerRow(WholeDocuments, tag="none", frozen=True):
    """This packing puts one document a row, in batches that are only as wide as they need to be."""

    has_one_document_a_row: ClassVar[bool] = True
    pad_to: Literal["longest", "seq_len"] | Positive = "longest"
    sort_by_length: bool = False

    def identity(self) -> dict[str, object]:
        return {"kind": "none", "overflow": self.overflow, "sort_by_length": self.sort_by_length}

    @property
    def needs_fixed_batch(self) -> bool:
        return self.sort_by_length

    @property
    def needs_whole_slice(self) -> bool:
        return self.sort_by_length

    def adapt(self, spec: RowSpec) -> RowSpec:
        named = {"longest": 1, "seq_len": spec.seq_len}
        return replace(super().adapt(spec), pad_to=named[self.pad_to] if isinstance(self.pad_to, str) else self.pad_to)

    def slice_bytes(self, spec: RowSpec) -> int:
        return max(_SORTED_SLICE_BYTES, super().slice_bytes(spec)) if self.sort_by_length else SLICE_BYTES

    def arrange(self, pieces: Pieces, extra: int, capacity: int, context: PackContext) -> tuple[Pieces, np.ndarray]:
        if self.sort_by_length:
            pieces = pieces.take(_by_like_lengths(pieces.lengths, context))
        return pieces, np.arange(len(pieces.lengths) + 1)


def _by_like_lengths(lengths: np.ndarray, context: PackContext) -> np.ndarray:
    """Give each step neighbours in length order, from a quantile that all lanes draw alike for that step."""
    size = context.rows_per_step
    first_step, taken = divmod(context.first_tick, size)
    left, order = np.argsort(lengths, kind="stable").tolist(), []
    for quantile in keyed.uniform(context.key, first_step + np.arange(len(left) // size + 2)).tolist():
        start = int(quantile * max(1, len(left) // size)) * size
        order += left[start : start + size - taken]
        del left[start : start + size - taken]
        taken = 0
    return np.array(order, np.int64)
