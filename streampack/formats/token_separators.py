"""Find from a sample of a token file which ids separate its documents, and so what it may be given."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampack.core.tokenized import Framing
from streampack.formats.base import Vocabulary

_MANY_ENTRIES = 32
_STRAY = 4  # a token that is this many times rarer than the index's entries is only mentioned by a text


class Sample(NamedTuple):
    """A sample is the start of a token file."""

    ids: np.ndarray
    edges: np.ndarray | None  # of the index's entries, which cover the ids
    has_loss: np.ndarray | None
    last: int  # the whole file's last id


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

    def are_missed_in(self, edges: np.ndarray) -> bool:
        """Tell whether these entries, among which there is no separator, are whole documents that should have one."""
        return len(edges) > _MANY_ENTRIES and not self.framing.keeps_lone_ends and not _are_cut_to_length(edges)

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
    ids, edges, eos = sample.ids, sample.edges, vocabulary.eos
    has_turns = _has_turns(sample, vocabulary)
    ends, start = _possible_ends(sample, vocabulary, has_turns), vocabulary.bos
    if has_turns:
        between = tuple(end for end in ends if end != eos), vocabulary.usual_bos
        if (edges is None or _are_cut_to_length(edges)) and _marks(ids, *between).any():
            ends, start = between
        elif edges is not None:
            return Separators(Framing(ends), are_seen=True)
    if edges is not None and not _are_meant(_marks(ids, ends, start), edges):
        return Separators(Framing(tail=eos))
    if start in ends and start == eos:
        return _with_one_separator(sample, vocabulary, ends)
    num_ends, num_starts = np.count_nonzero(np.isin(ids, ends)), np.count_nonzero(ids == start)
    tail = eos if _STRAY * num_ends < num_starts else None
    return _after_ends(sample, Framing(ends, tail, adds_bos=bool(_STRAY * num_starts <= num_ends)), start)


def _with_one_separator(sample: Sample, vocabulary: Vocabulary, ends: tuple[int, ...]) -> Separators:
    """Find the separators where BOS is EOS too. A file may put it before its documents, after them, or both."""
    edges, is_end = sample.edges, np.isin(sample.ids, ends)
    starts_entries = edges is not None and is_end[edges[:-1]].all()
    if edges is not None and starts_entries and is_end[edges[1:] - 1].all():
        return Separators(Framing(ends), are_seen=True)
    if not vocabulary.adds_eos and (vocabulary.adds_bos or starts_entries):
        framing = Framing(adds_bos=sample.last == vocabulary.eos or not is_end.any())  # which moves the last one first
        return Separators(framing, start=vocabulary.eos, are_seen=bool(is_end.any()))
    is_doubled = _STRAY * np.count_nonzero(is_end[1:] & is_end[:-1]) >= np.count_nonzero(is_end)
    return _after_ends(sample, Framing(ends, adds_bos=bool(is_doubled)), None)


def _after_ends(sample: Sample, framing: Framing, start: int | None) -> Separators:
    ids, edges, ends = sample.ids, sample.edges, framing.ends
    is_separator = _marks(ids, ends, start)
    leading = int(ids[0]) if len(ids) and ids[0] in ends else None
    if edges is not None and not (is_separator[edges[1:-1] - 1] | is_separator[edges[1:-1]]).all():
        # The index cuts documents, so a separator with nothing before it ends one whose text lies elsewhere.
        framing, leading = framing._replace(keeps_lone_ends=True), None
    return Separators(framing, ends, None if start in ends else start, bool(is_separator.any()), leading)


def _marks(ids: np.ndarray, ends: tuple[int, ...], start: int | None) -> np.ndarray:
    return np.isin(ids, ends if start is None else (*ends, start))


def _possible_ends(sample: Sample, vocabulary: Vocabulary, has_turns: bool) -> tuple[int, ...]:
    """Give EOS, and any other special token that seems to end the file's documents."""
    ids, edges = sample.ids, sample.edges
    ends = {vocabulary.eos}
    num_usual = np.count_nonzero(ids == vocabulary.usual_eos)
    if num_usual > np.count_nonzero(ids == vocabulary.eos) or has_turns:
        ends.add(vocabulary.usual_eos)
    if edges is not None:
        lasts = ids[edges[1:] - 1]
        for control, count in zip(*np.unique_counts(lasts[np.isin(lasts, vocabulary.controls)]), strict=True):
            if control != vocabulary.bos and 2 * count > min(len(lasts), int(np.count_nonzero(ids == control))):
                ends.add(int(control))
    return tuple(sorted(end for end in ends if end is not None))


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
    firsts, lasts = edges[:-1], edges[1:] - 1
    num_at_edges = np.count_nonzero(is_separator[firsts] | is_separator[lasts])
    is_common = _STRAY * count >= len(edges) - 1
    return bool(is_common or (count > 1 and 2 * num_at_edges > count) or _are_cut_to_length(edges))


def _are_cut_to_length(edges: np.ndarray) -> bool:
    """Tell whether most entries have one length, as packed rows do."""
    _, counts = np.unique_counts(np.diff(edges))
    return bool(counts.max(initial=0) >= max(2, len(edges) // 2))
