"""Packings that keep documents whole: cut only what is longer than a row, then arrange the pieces.

The price: padding, and a partly filled row at the end of each slice.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from streampack import keyed
from streampack.packing.base import Frame, Overflow, Packed, Packing, Positive, Setting, TooLong, framed, start_padding
from streampack.tokens import CONTEXT, DOCUMENT, SEGMENT, Tokens, gather, offsets_of, ranges

BYTES_PER_TOKEN = 4.5  # of English, to size slices before anything is tokenized


class Pieces(NamedTuple):
    """Spans of a slice's tokens, each of which becomes a segment."""

    starts: np.ndarray
    lengths: np.ndarray
    documents: np.ndarray
    is_first: np.ndarray  # of its document

    def take(self, chosen: np.ndarray) -> "Pieces":
        return Pieces(*(column[chosen] for column in self))


@dataclass
class PaddedRows:
    """Rows kept end to end, and padded only when they are read."""

    ids: np.ndarray
    offsets: np.ndarray
    frame: Frame
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, ticks: slice) -> np.ndarray:
        offsets = self.offsets[ticks.start : ticks.stop + 1]
        lengths = offsets[1:] - offsets[:-1]
        rows = self.frame.padding((len(lengths), self.frame.width), self.ids.dtype)
        longest = lengths.max(initial=0)
        is_token = np.arange(longest, dtype=np.int32) < lengths.astype(np.int32)[:, None]
        rows[:, :longest][is_token] = self.ids[offsets[0] : offsets[-1]]
        start_padding(rows, lengths)
        if self.labels is not None:
            rows[:, -1] = self.labels[ticks]
        return rows


def lay_out(tokens: Tokens, pieces: Pieces, row_offsets: np.ndarray, frame: Frame) -> PaddedRows:
    """Row i holds pieces row_offsets[i] up to row_offsets[i + 1]."""
    offsets = offsets_of(pieces.lengths)
    is_in_place = offsets[-1] == len(tokens.ids) and np.array_equal(pieces.starts, offsets[:-1])
    laid = Tokens(tokens.ids if is_in_place else gather(tokens.ids, pieces.starts, pieces.lengths), offsets)
    if frame.style != "document":
        has_bos = np.full(len(pieces.starts), frame.style == "segment")
        has_bos[row_offsets[:-1]] = True
        laid = framed(laid, frame.bos, frame.eos, has_bos)
    laid.ids[laid.offsets[:-1]] |= np.where(pieces.is_first, DOCUMENT | SEGMENT, SEGMENT).astype(laid.ids.dtype)
    labels = None if tokens.labels is None else tokens.labels[pieces.documents]
    return PaddedRows(laid.ids, laid.offsets[row_offsets], frame, labels)


def cut(offsets: np.ndarray, longest: int) -> Pieces:
    """Cut each sequence into full pieces and a remainder."""
    counts = (offsets[1:] - offsets[:-1] + longest - 1) // longest
    documents, number = np.repeat(np.arange(len(counts)), counts), ranges(0, counts)
    starts = offsets[documents] + number * longest
    return Pieces(starts, np.minimum(longest, offsets[documents + 1] - starts), documents, number == 0)


def overhead(frame: Frame) -> tuple[int, int]:
    """The slots that `lay_out` will add to each piece, and to each row."""
    bos, eos = int(frame.bos is not None), int(frame.eos is not None)
    return {"document": (0, 0), "segment": (bos + eos, 0), "row": (eos, bos)}[frame.style]


def fill_in_order(sizes: np.ndarray, capacity: int, most: int | None = None) -> np.ndarray:
    """The offsets of rows that each take as many of the next pieces as fit."""
    ends = offsets_of(sizes)
    row_offsets = [0]
    while (first := row_offsets[-1]) < len(sizes):
        stop = int(ends.searchsorted(ends[first] + capacity, "right")) - 1
        row_offsets.append(min(stop, first + most) if most else stop)
    return np.array(row_offsets)


class WholeDocuments(Packing, frozen=True):
    keeps_documents_whole: ClassVar[bool] = True
    overflow: Overflow | None = None

    def adapt(self, frame: Frame) -> Frame:
        return replace(frame, overflow=self.overflow or frame.overflow)

    def slice_bytes(self, frame: Frame) -> int:
        return max(super().slice_bytes(frame), int(64 * frame.seq_len * BYTES_PER_TOKEN))

    def arrange(self, pieces: Pieces, extra: int, capacity: int, setting: Setting) -> tuple[Pieces, np.ndarray]:
        """The pieces in row order, and each row's offset among them. Each takes `extra` more slots."""
        raise NotImplementedError

    def pack(self, tokens: Tokens, frame: Frame, setting: Setting) -> Packed:
        tokens = _limit(tokens, frame, setting)
        if frame.style == "document":
            tokens = framed(tokens, frame.bos, frame.eos)
        per_piece, per_row = overhead(frame)
        pieces = cut(tokens.offsets, frame.seq_len - per_row - per_piece)
        return lay_out(tokens, *self.arrange(pieces, per_piece, frame.seq_len - per_row, setting), frame)


def _limit(tokens: Tokens, frame: Frame, setting: Setting) -> Tokens:
    """Apply the overflow rule to the documents that do not fit a row."""
    lengths, counts = tokens.lengths, setting.counts
    too_long = np.flatnonzero(lengths > frame.room)
    if not len(too_long):
        return tokens
    if frame.overflow == "error":
        raise TooLong(int(too_long[0]), int(lengths[too_long[0]]))
    if frame.overflow == "split":
        counts["split_documents"] += len(too_long)
        return tokens
    kept = lengths.copy()
    for document, start in zip(too_long.tolist(), tokens.offsets[too_long].tolist(), strict=True):
        head = tokens.ids[start + 1 : start + frame.room]
        has_nothing_to_learn = len(head) > 0 and (head & CONTEXT).all()
        fate = "dropped" if frame.overflow == "drop" or has_nothing_to_learn else "truncated"
        kept[document] = 0 if fate == "dropped" else frame.room
        counts[f"{fate}_documents"] += 1
        counts[f"{fate}_tokens"] += int(lengths[document] - kept[document])
    return tokens.only(gather(tokens.ids, tokens.offsets[:-1], kept), kept)


class Greedy(WholeDocuments, tag="greedy", frozen=True):
    """Documents in order, as many as fit."""

    max_docs: Positive | None = None

    def identity(self) -> dict[str, object]:
        return {"kind": "greedy", "overflow": self.overflow, "max_docs": self.max_docs}

    def arrange(self, pieces: Pieces, extra: int, capacity: int, setting: Setting) -> tuple[Pieces, np.ndarray]:
        return pieces, fill_in_order(pieces.lengths + extra, capacity, self.max_docs)


class OnePerRow(WholeDocuments, tag="none", frozen=True):
    """One document a row, in batches that are only as wide as they need to be."""

    pad_to: Literal["longest", "seq_len"] | Positive = "longest"
    sort_by_length: bool = False

    def identity(self) -> dict[str, object]:
        return {"kind": "none", "overflow": self.overflow, "sort_by_length": self.sort_by_length}

    @property
    def needs_fixed_batch(self) -> bool:
        return self.sort_by_length

    def adapt(self, frame: Frame) -> Frame:
        multiple = {"longest": 1, "seq_len": frame.seq_len}.get(str(self.pad_to)) or int(self.pad_to)
        return replace(super().adapt(frame), pad_to=multiple)

    def slice_bytes(self, frame: Frame) -> int:
        return max(4 << 20, super().slice_bytes(frame)) if self.sort_by_length else 512 << 10

    def arrange(self, pieces: Pieces, extra: int, capacity: int, setting: Setting) -> tuple[Pieces, np.ndarray]:
        if self.sort_by_length:
            pieces = pieces.take(_by_like_lengths(pieces.lengths, setting))
        return pieces, np.arange(len(pieces.lengths) + 1)


def _by_like_lengths(lengths: np.ndarray, setting: Setting) -> np.ndarray:
    """Give each step neighbours in length order, from a quantile that all lanes draw alike for that step."""
    size = setting.rows_per_step
    turn, taken = divmod(setting.first_tick, size)
    left, order = np.argsort(lengths, kind="stable").tolist(), []
    for quantile in keyed.uniform(setting.key, turn + np.arange(len(left) // size + 2)).tolist():
        start = int(quantile * max(1, len(left) // size)) * size
        order += left[start : start + size - taken]
        del left[start : start + size - taken]
        taken = 0
    return np.array(order, np.int64)
