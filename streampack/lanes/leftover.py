"""Find what a slice had not yet given when a stage cut it short, so that the new stage can pack that.

The slice is packed once more with numbered tokens, which works whatever the packing does with them.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from streampack.core.tokens import NO_TOKEN, Tokens, distinct
from streampack.corpus import DocumentChunk
from streampack.packing.base import Packed, RowSpec
from streampack.packing.whole import PaddedRows

NUMBER_SHIFT = 32
Rests = dict[int, np.ndarray]  # for each document that has been given in part, the places of its other tokens


class Unpacked(NamedTuple):
    """These documents are still to be packed. Of those in `rests`, only some tokens are."""

    chunk: DocumentChunk
    rests: Rests

    def only(self, is_kept: np.ndarray, counts: Counter[str]) -> Unpacked:
        kept = np.flatnonzero(is_kept)
        documents = [self.chunk.documents[index] for index in kept.tolist()]
        chunk = DocumentChunk(documents, self.chunk.sizes[kept], self.chunk.origins[kept], counts)
        rests = {int(kept.searchsorted(index)): rest for index, rest in self.rests.items() if is_kept[index]}
        return Unpacked(chunk, rests)

    def without(self, rejected: list[np.ndarray]) -> Unpacked:
        """Leave out the documents of these origins, and count their records as filtered."""
        if not rejected:
            return self
        is_rejected = np.isin(self.chunk.origins, np.concatenate(rejected))
        filtered = Counter(filtered_records=len(distinct(self.chunk.origins[is_rejected])))
        return self.only(~is_rejected, self.chunk.counts + filtered)


def numbered(tokens: Tokens, first: int = 1) -> Tokens:
    """Widen tokens to 64 bits, and number them in the upper half. BOS, EOS and padding will have 0 there."""
    numbers = np.arange(first, first + len(tokens.ids), dtype=np.uint64)
    return tokens.only(numbers << NUMBER_SHIFT | tokens.ids, tokens.lengths)


def document_edges(tokens: Tokens, owners: np.ndarray, num_documents: int) -> np.ndarray:
    """Give the offset of each document's tokens, which may be several sequences or none."""
    return np.asarray(tokens.offsets[owners.searchsorted(np.arange(num_documents + 1))])


def without_given(tokens: Tokens, owners: np.ndarray, rests: Rests, spec: RowSpec) -> tuple[Tokens, np.ndarray]:
    """Take out the tokens that have been given. Each stretch that remains becomes a sequence, with its owner."""
    if not rests or not len(owners):
        return tokens, owners
    edges = document_edges(tokens, owners, max(int(owners[-1]), *rests) + 1)
    is_left = np.ones(len(tokens.ids), bool)
    for document, rest in rests.items():
        own = is_left[edges[document] : edges[document + 1]]
        own[:] = np.isin(np.arange(len(own)), rest)
    bounds = distinct(tokens.offsets, np.flatnonzero(is_left[1:] != is_left[:-1]) + 1)
    is_stretch = is_left[bounds[:-1]]
    starts, stops = bounds[:-1][is_stretch], bounds[1:][is_stretch]
    sequences = tokens.offsets.searchsorted(starts, "right") - 1
    left = Tokens(tokens.ids[is_left], np.append(0, np.cumsum(stops - starts)))
    if tokens.labels is not None:
        left.labels = tokens.labels[sequences]
    if tokens.cuts is not None:
        left.cuts = distinct(np.flatnonzero(is_left).searchsorted(tokens.cuts), left.offsets)
    if spec.style == "document":  # a document neither begins nor ends where it was cut
        usual = [NO_TOKEN if token is None else token for token in (spec.bos, spec.eos)]
        frames = np.array(usual) if tokens.frames is None else tokens.frames[sequences]
        is_own_end = np.stack([starts == tokens.offsets[sequences], stops == tokens.offsets[sequences + 1]], axis=1)
        left.frames = np.where(is_own_end, frames, NO_TOKEN)
    elif tokens.frames is not None:
        left.frames = tokens.frames[sequences]
    return left, owners[sequences]


def left_after(num_ticks: int, packed: Packed, unpacked: Unpacked, edges: np.ndarray) -> Unpacked:
    """Give what the first ticks of a slice do not hold. Its tokens are numbered, and `edges` are its documents'.

    A document that has not been begun is left as it was, whatever `overflow` would have done to it.
    """
    ids, cut = (packed.ids, packed.offsets[num_ticks]) if isinstance(packed, PaddedRows) else (packed[:], num_ticks)
    is_given, is_left = np.zeros((2, edges[-1] + 1), bool)  # by number
    is_given[ids[:cut] >> NUMBER_SHIFT] = True
    is_left[ids[cut:] >> NUMBER_SHIFT] = True
    is_begun, has_more = (np.diff(np.flatnonzero(marks[1:]).searchsorted(edges)) > 0 for marks in (is_given, is_left))
    rests = dict(unpacked.rests)
    for document in np.flatnonzero(is_begun & has_more).tolist():
        rests[document] = np.flatnonzero(is_left[1:][edges[document] : edges[document + 1]])
    is_empty = edges[1:] == edges[:-1]
    return Unpacked(unpacked.chunk, rests).only(has_more | ~(is_begun | is_empty), Counter())
