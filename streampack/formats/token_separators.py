"""Find from a sample of a token file which ids separate its documents, and so what it may be given."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampack.core.tokenized import Framing
from streampack.formats.base import Vocabulary

_STRAY = 4  # a token that is this many times rarer than the index's entries is only mentioned by a text


class Sample(NamedTuple):
    """A sample is the start of a token file."""

    ids: np.ndarray
    edges: np.ndarray | None  # of the index's entries, which cover the ids
    has_loss: np.ndarray | None


@dataclass(frozen=True)
class Separators:
    """A document starts after each of `ends`, and at each `start`. With neither, the index says where."""

    framing: Framing
    ends: tuple[int, ...] = ()
    start: int | None = None
    are_seen: bool = False  # whether the sample had any
    leading: int | None = None  # the one of `ends` that the file starts with, and that is moved to its end

    @property
    def are_used(self) -> bool:
        return bool(self.ends) or self.start is not None

    def starts_in(self, ids: np.ndarray) -> np.ndarray:
        """Tell for each token but the first whether a document starts there."""
        marks = [ids[:-1] == end for end in self.ends]
        if self.start is not None:
            marks.append(ids[1:] == self.start)
        is_start: np.ndarray = marks.pop() if marks else np.zeros(max(0, len(ids) - 1), bool)
        for mark in marks:
            is_start |= mark
        return is_start


def find_separators(sample: Sample, vocabulary: Vocabulary) -> Separators:
    ids, edges, _ = sample
    bos, eos = vocabulary.bos, vocabulary.eos
    ends, start = _candidates(sample, vocabulary)
    has_turns = _has_turns(sample, vocabulary)
    if has_turns:
        between = tuple(end for end in ends if end != eos), vocabulary.usual_bos
        is_packed = edges is None or _are_cut_to_length(edges)
        if is_packed and _marks(ids, *between).any():
            ends, start = between
        elif edges is not None:
            return Separators(Framing(ends, tail=None), are_seen=True)

    is_separator = _marks(ids, ends, start)
    if edges is not None and not _are_meant(is_separator, edges):
        return Separators(Framing(tail=eos))

    is_end = np.isin(ids, ends)
    num_ends = np.count_nonzero(is_end)
    are_seen = bool(is_separator.any())
    is_shared = bos == eos and eos in ends
    if is_shared and not vocabulary.adds_eos and (vocabulary.adds_bos or _starts_each_entry(is_end, edges)):
        return Separators(Framing(), start=eos, are_seen=are_seen)
    if is_shared:  # a file that has it once between documents gets no second
        adds_bos = _STRAY * np.count_nonzero(is_end[1:] & is_end[:-1]) >= num_ends - 2
        adds_bos &= bool(num_ends and is_end[0] and (num_ends > 2 or is_end[-1]))
        has_ends = True
    else:
        num_starts = np.count_nonzero(ids == start)
        adds_bos = _STRAY * num_starts <= num_ends
        has_ends = _STRAY * num_ends >= num_starts
    framing = Framing(ends, tail=None if has_ends else eos, adds_bos=bool(adds_bos))
    leading = int(ids[0]) if num_ends and is_end[0] else None
    return Separators(framing, ends, None if start in ends else start, are_seen, leading)


def _marks(ids: np.ndarray, ends: tuple[int, ...], start: int | None) -> np.ndarray:
    return np.isin(ids, ends if start is None else (*ends, start))


def _candidates(sample: Sample, vocabulary: Vocabulary) -> tuple[tuple[int, ...], int | None]:
    """Give the ids that may end a document, and the one that may start it."""
    ids, edges, _ = sample
    ends = {vocabulary.eos}
    num_usual = np.count_nonzero(ids == vocabulary.usual_eos)
    if num_usual > np.count_nonzero(ids == vocabulary.eos) or _has_turns(sample, vocabulary):
        ends.add(vocabulary.usual_eos)
    if edges is not None:
        lasts = ids[edges[1:] - 1]
        for control, count in zip(*np.unique_counts(lasts[np.isin(lasts, vocabulary.controls)]), strict=True):
            if control != vocabulary.bos and 2 * count > min(len(lasts), np.count_nonzero(ids == control)):
                ends.add(int(control))
    return tuple(sorted(end for end in ends if end is not None)), vocabulary.bos


def _has_turns(sample: Sample, vocabulary: Vocabulary) -> bool:
    """Tell whether the file holds conversations, in which EOS ends a turn and not a document."""
    is_eos = sample.ids == vocabulary.eos
    num_eos = np.count_nonzero(is_eos)
    if sample.has_loss is not None and _STRAY * np.count_nonzero(is_eos & ~sample.has_loss) > num_eos:
        return True  # those of the user's turns
    if not num_eos or vocabulary.usual_eos in (None, vocabulary.eos):
        return False
    headers = list(set(vocabulary.controls) - {vocabulary.eos, vocabulary.usual_eos, vocabulary.usual_bos})
    return bool(2 * np.count_nonzero(np.isin(sample.ids, headers)) > num_eos)


def _are_meant(is_separator: np.ndarray, edges: np.ndarray) -> bool:
    """Tell whether an indexed file has separators, and not only a text that mentions one."""
    count = np.count_nonzero(is_separator)
    if not count:
        return False
    num_at_edges = np.count_nonzero(is_separator[edges[1:] - 1] | is_separator[edges[:-1]])
    is_common = _STRAY * count >= len(edges) - 1
    return bool(is_common or (count > 1 and 2 * num_at_edges > count) or _are_cut_to_length(edges))


def _are_cut_to_length(edges: np.ndarray) -> bool:
    """Tell whether most entries have one length, as packed rows do."""
    _, counts = np.unique_counts(np.diff(edges))
    return bool(counts.max(initial=0) >= max(2, len(edges) // 2))


def _starts_each_entry(is_end: np.ndarray, edges: np.ndarray | None) -> bool:
    return edges is not None and bool(is_end[edges[:-1]].all() and not is_end[edges[1:] - 1].all())
