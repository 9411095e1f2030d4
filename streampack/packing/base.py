"""This module says what a packing is.

A lane's packed slices, end to end, are one long array, and a *tick* is a position in it. For packings
that cut a stream a tick is a token, and for the others it is a row. Either way a row is read from a
range of ticks, so one lane, one cursor and one count serve them all.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Protocol

import msgspec
import numpy as np

from streampack.core.tokens import (
    CONTEXT,
    CONTEXT_NEXT,
    NO_TOKEN,
    PADDING,
    SEGMENT,
    SPECIAL,
    SpacedTokens,
    Tokens,
    offsets_of,
)

Positive = Annotated[int, msgspec.Meta(ge=1)]
SLICE_BYTES = 512 << 10
Overflow = Literal["split", "truncate", "drop", "error"]


@dataclass(frozen=True)
class RowSpec:
    """This gives the shape of a row, and where BOS and EOS go, as the objective needs them."""

    seq_len: int
    bos: int | None
    eos: int | None
    pad: int
    # Around each document, around each segment, or BOS at the row's head and EOS after each segment.
    style: Literal["document", "segment", "row"] = "document"
    extra_column: Literal[None, "next token", "label", "pair values"] = None
    overflow: Overflow = "split"  # unless the packing says otherwise
    pad_to: int | None = None  # narrow each batch to a multiple of this, and give it an attention mask

    @property
    def holds_pairs(self) -> bool:
        return self.extra_column == "pair values"

    @property
    def width(self) -> int:
        if self.holds_pairs:
            return 2 * self.seq_len
        return self.seq_len + 1 if self.extra_column else self.seq_len

    @property
    def room(self) -> int:
        """This is how many of a row's tokens BOS and EOS leave free."""
        return self.seq_len - self.num_bos - self.num_eos

    @property
    def num_bos(self) -> int:
        return 0 if self.bos is None else 1

    @property
    def num_eos(self) -> int:
        return 0 if self.eos is None else 1

    def padding(self, shape: int | tuple[int, int], dtype: np.dtype | type = np.uint32) -> np.ndarray:
        return np.full(shape, self.pad | PADDING, dtype)

    def padding_segment(self, length: int, dtype: np.dtype | type = np.uint32) -> np.ndarray:
        """Make the padding for the end of a lane's last row, or for a whole empty row."""
        segment = self.padding(length, dtype)
        segment[0] |= SEGMENT
        return segment


class Packed(Protocol):
    """A packed slice acts as an array whose first axis is ticks."""

    def __len__(self) -> int: ...

    def __getitem__(self, ticks: slice, /) -> np.ndarray: ...


@dataclass
class PackContext:
    """This is what a lane tells a packing about the slice at hand."""

    counts: Counter[str]
    first_tick: int = 0
    rows_per_step: int = 1  # that the lane gives to each of its steps
    key: int = 0  # the same in every lane


class TooLong(Exception):
    """A slice's document does not fit a row, and `overflow` is "error"."""

    def __init__(self, index: int, length: int) -> None:
        self.index = index
        self.length = length


class Packing(msgspec.Struct, tag_field="kind", forbid_unknown_fields=True, frozen=True):
    """`pack` turns a slice's tokens into ticks, and `rows` turns a range of ticks into rows."""

    keeps_documents_whole: ClassVar[bool] = False
    has_one_document_a_row: ClassVar[bool] = False
    cuts_text: ClassVar[bool] = False  # whether it tokenizes a document in pieces
    rows_overlap: ClassVar[bool] = False
    suits_any_seq_len: ClassVar[bool] = False  # whether its ticks are the same whatever the rows' length

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def is_contiguous(self) -> bool:
        """This is true if row j of each step continues row j of the step before."""
        return False

    @property
    def is_asked_to_split(self) -> bool:
        """This is true if `overflow` says to cut a document that is longer than a row."""
        return False

    @property
    def needs_whole_slice(self) -> bool:
        """This is true if the packing chooses among a slice's documents, so that a short slice would cost padding."""
        return False

    @property
    def needs_fixed_batch(self) -> bool:
        """This is true if the packing's rows make sense only at the global batch size that they started with."""
        return self.is_contiguous

    def identity(self) -> dict[str, object]:
        """Give the packing's options that change the ticks, under the names that saved states know them by.

        A new option goes in only where it is not at its default, or it would void every saved state.
        """
        raise NotImplementedError

    def adapt(self, spec: RowSpec) -> RowSpec:
        """Apply this packing's options to the rows, or raise ConfigError."""
        return spec

    def slice_bytes(self, spec: RowSpec) -> int:
        """Say how much text to tokenize and pack at once."""
        return SLICE_BYTES

    def tokenize(self, documents: list[bytes], encode: Callable[[list[bytes]], Tokens]) -> Tokens:
        return encode(documents)

    def pack(self, tokens: Tokens, spec: RowSpec, context: PackContext) -> Packed:
        raise NotImplementedError

    def ticks_per_row(self, spec: RowSpec) -> int:
        return 1

    def lookahead(self, spec: RowSpec) -> int:
        """Count the ticks that a row reads beyond those it consumes."""
        return 0

    def usable_ticks(self, num_ticks: int, spec: RowSpec) -> int:
        """Give the tick below which rows may start, in a lane that has `num_ticks`."""
        return num_ticks

    def rows(self, ticks: np.ndarray, num_rows: int, spec: RowSpec, starts_lane: bool) -> np.ndarray:
        return ticks


def with_bos_and_eos(tokens: Tokens, bos: int | None, eos: int | None, has_bos: np.ndarray | None = None) -> Tokens:
    """Put BOS before each sequence, or each that `has_bos`, and EOS after each. Uses `tokens` up."""
    if bos is None and eos is None:
        return Tokens(tokens.ids, tokens.offsets)
    frames_all = eos is not None and has_bos is None
    if isinstance(tokens, SpacedTokens) and frames_all and tokens.has_heads == (bos is not None):
        return _in_spare_places(tokens, bos, eos)
    gets_bos = np.full(len(tokens.lengths), bos is not None)
    gets_eos = np.full(len(tokens.lengths), eos is not None)
    if has_bos is not None:
        gets_bos &= has_bos
    if tokens.frames is not None:
        gets_bos &= tokens.frames[:, 0] != NO_TOKEN
        gets_eos &= tokens.frames[:, 1] != NO_TOKEN
    offsets = tokens.offsets + offsets_of(gets_bos.astype(np.int64) + gets_eos)
    heads, tails = offsets[:-1][gets_bos], offsets[1:][gets_eos] - 1
    ids = np.empty(offsets[-1], tokens.ids.dtype)
    is_text = np.ones(len(ids), bool)
    is_text[heads] = False
    is_text[tails] = False
    ids[is_text] = tokens.ids
    # They have a loss only where the token beside them says so.
    if bos is not None:
        ids[heads] = ids[heads + 1] & CONTEXT | bos | SPECIAL
    if eos is not None:
        ends = eos if tokens.frames is None else tokens.frames[gets_eos, 1]
        ids[tails] = np.where(ids[tails - 1] & CONTEXT_NEXT, ends | SPECIAL | CONTEXT, ends | SPECIAL)
    return Tokens(ids, offsets)


def _in_spare_places(tokens: SpacedTokens, bos: int | None, eos: int | None) -> Tokens:
    ends = eos if tokens.frames is None else tokens.frames[:, 1]
    for places, token in ((tokens.edges[:-1], bos), (tokens.spares, ends)):
        if token is not None:
            tokens.spaced[places] = token | SPECIAL
    return Tokens(tokens.spaced, tokens.edges)


def start_padding(rows: np.ndarray, lengths: np.ndarray) -> None:
    """Make each row's padding a segment of its own."""
    short = np.flatnonzero(lengths < rows.shape[1])
    rows[short, lengths[short]] |= SEGMENT
