"""Make rows of whole consecutive sentences or lines, with BOS at the head and EOS after each document's share.

Texts are cut before they are tokenized, since most tokenizers drop the line ends that mark a cut.
A cut goes before white space, where tokenizers split anyway.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar, Literal

import numpy as np

from streampack.core import tokenized
from streampack.core.tokens import Tokens, distinct, lengths_of, offsets_of
from streampack.errors import ConfigError
from streampack.packing.base import PackContext, Packed, Packing, RowSpec
from streampack.packing.whole import Pieces, cut, lay_out

_ENDS_BEFORE_SPACE = ".!?…।॥؟۔"
_ENDS = "。！？"  # in scripts that leave no space after them
_CLOSERS = "\"')]”’»」』）》"
_MARGIN = 16  # bytes after the text, so that a look ahead stays inside the array
_LOWER_CASE_BIT = 0x20
_FIRST_OTHER_END = 0xD8  # the lowest byte that starts a sentence end outside ASCII
_MOST_CLOSERS = 3


class Sentences(Packing, tag="sentences", frozen=True):
    """A row ends where a sentence does."""

    cuts_text: ClassVar[bool] = True
    unit: Literal["sentence", "line"] = "sentence"
    across_documents: bool = True

    def identity(self) -> dict[str, object]:
        return {"kind": "sentences", "unit": self.unit, "across_documents": self.across_documents}

    def adapt(self, spec: RowSpec) -> RowSpec:
        if spec.style == "segment":
            raise ConfigError(
                "`sentences` puts one BOS in a row, and mlm's `isolate` one in each document: use `greedy`"
            )
        return replace(spec, style="row")

    def tokenize(self, documents: list[bytes], encode: Callable[[list[bytes]], Tokens]) -> Tokens:
        if tokenized.are_among(set(map(type, documents))):
            raise ConfigError("`sentences` needs text, and this corpus is already tokenized: use another packing")
        text = b"".join([*documents, bytes(_MARGIN)])
        starts = offsets_of(lengths_of(documents))
        cuts = _cuts(text, starts, self.unit)
        edges = cuts.tolist()
        tokens = encode([text[start:stop] for start, stop in pairwise(edges)])
        joined = Tokens(tokens.ids, tokens.offsets[cuts.searchsorted(starts)])
        joined.cuts = tokens.offsets
        return joined

    def pack(self, tokens: Tokens, spec: RowSpec, context: PackContext) -> Packed:
        assert tokens.cuts is not None
        edges = distinct(tokens.cuts)
        if (edges[1:] - edges[:-1]).max(initial=0) > spec.room:  # only such a sentence is cut inside
            edges = np.append(cut(edges, spec.room).starts, len(tokens.ids))
        # Counted in a row's tokens, a document costs one more for the EOS that closes its share of a row.
        per_document = spec.num_eos if self.across_documents else spec.seq_len
        opening = edges.searchsorted(tokens.offsets)
        opens = edges + np.repeat(per_document * np.arange(len(opening)), np.diff(opening, append=len(edges)))
        closes = opens.copy()
        closes[opening] -= per_document
        firsts, limits, ends = [0], (opens + spec.room).data, closes.data
        while firsts[-1] < len(edges) - 1:
            firsts.append(bisect_right(ends, limits[firsts[-1]]) - 1)

        bounds = distinct(edges[firsts], tokens.offsets)
        documents = tokens.offsets.searchsorted(bounds[:-1], "right") - 1
        pieces = Pieces(bounds[:-1], np.diff(bounds), documents, tokens.offsets[documents] == bounds[:-1])
        return lay_out(tokens, pieces, bounds.searchsorted(edges[firsts]), spec)


def _cuts(text: bytes, document_starts: np.ndarray, unit: str) -> np.ndarray:
    """Find the byte offsets at which to cut. A regular expression would be slower than the tokenizer."""
    data = np.frombuffer(text, np.uint8)
    is_mark = data == ord("\n")
    if unit == "sentence":
        is_mark |= data >= _FIRST_OTHER_END
        for end in b".!?":
            is_mark |= data == end
    marks = is_mark.nonzero()[0]
    is_line_end = data[marks] == ord("\n")
    line_ends = _before_white_space(text, data, marks[is_line_end])
    if unit == "sentence":
        found = [line_ends[~_is_wrapped(data, line_ends)], *_sentence_ends(data, marks[~is_line_end])]
    else:
        found = [line_ends]
    return distinct(np.minimum(np.concatenate([document_starts, *found]), document_starts[-1]))


def _before_white_space(text: bytes, data: np.ndarray, line_ends: np.ndarray) -> np.ndarray:
    line_ends = line_ends[data[line_ends - 1] != ord("\n")]
    for at in np.flatnonzero(data[line_ends - 1] <= ord(" ")).tolist():
        start = int(line_ends[at - 1]) if at else 0
        line_ends[at] = start + len(text[start : line_ends[at]].rstrip())
    return line_ends


def _is_wrapped(data: np.ndarray, line_ends: np.ndarray) -> np.ndarray:
    """Tell whether each line ends inside a sentence."""
    before = data[line_ends - 1]
    is_open = _is_lower_case(before | _LOWER_CASE_BIT) | (before == ord(","))
    next_lines = line_ends + np.where(data[line_ends] == ord("\r"), 2, 1)
    return is_open & _is_lower_case(data[next_lines])


def _sentence_ends(data: np.ndarray, may_end: np.ndarray) -> Iterator[np.ndarray]:
    for ends, needs_space in ((_ENDS_BEFORE_SPACE, True), (_ENDS, False)):
        found, sizes = _starting_with(ends, data, may_end)
        stops = may_end[found] + sizes
        for _ in range(_MOST_CLOSERS):
            found, sizes = _starting_with(_CLOSERS + _ENDS, data, stops)
            if not len(found):
                break
            stops[found] += sizes
        goes_on = _is_lower_case(data[stops + 1])  # as after "e.g."
        yield stops[(data[stops] <= ord(" ")) & ~goes_on] if needs_space else stops


def _is_lower_case(data: np.ndarray) -> np.ndarray:
    return data - np.uint8(ord("a")) < 26


def _starting_with(characters: str, data: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find at which of these places one of the characters starts, and how long it is."""
    words = np.ndarray(len(data) - 3, "<u4", data, strides=1)[places]  # the four bytes at each place
    sizes = np.zeros(len(places), np.int64)
    for encoded in map(str.encode, characters):
        mask = (1 << 8 * len(encoded)) - 1
        sizes[words & mask == int.from_bytes(encoded, "little")] = len(encoded)
    found = sizes.nonzero()[0]
    return found, sizes[found]
