"""A lane is a virtual worker: units -> buffer -> slices -> tokens -> ticks, as one deterministic stream.

Nothing that it holds is ever saved. It rebuilds its buffer from a `SliceStart`, which is the price of
resuming: one buffer a lane.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import msgspec
import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import nothing_kept
from streampack.errors import DataError
from streampack.lanes.choice import LEAST_SLICE_ROWS, rows_bytes
from streampack.lanes.cursor import REST, Change, SliceStart
from streampack.lanes.feed import Feed, Shuffled
from streampack.lanes.grid import Grid
from streampack.lanes.leftover import Rests, Unpacked, document_edges, left_after, numbered, without_given
from streampack.lanes.recipe import Recipe
from streampack.lanes.sieve import Sieve
from streampack.lanes.source import Source
from streampack.lanes.stages import Course, StageAt
from streampack.lanes.unasked import check_first_slice
from streampack.packing.base import PackContext, Packed, TooLong
from streampack.storage import Reader

_MOST_FRUITLESS_RECORDS = 10_000_000


class Slice(NamedTuple):
    """A slice holds documents that were tokenized and packed together."""

    start: SliceStart
    packed: Packed
    counts: Counter[str]
    num_bytes: int

    @property
    def stop(self) -> int:
        """This is the lane's first tick after the slice."""
        return self.start.tick + len(self.packed)


@dataclass
class Lanes:
    """The lanes of one source share this object, which tokenizes and packs what their feed gives."""

    source: Source
    grid: Grid
    key: int
    shuffle: bool
    epochs: int | None  # None for endless lanes
    rows_per_step: int  # that one lane gives to each of its steps
    stage_at: StageAt

    @classmethod
    def like(cls, lanes: Lanes) -> Self:
        """Make the same lanes again, as a subclass that watches them."""
        return cls(**{own.name: getattr(lanes, own.name) for own in fields(Lanes)})

    @property
    def recipe(self) -> Recipe:
        """This is the recipe that the run starts with; a phase may bring another."""
        return self.stage_at(0).recipe

    @cached_property
    def feed(self) -> Feed:
        return Feed(self.source, self.grid, self.key if self.shuffle else None, self.epochs, self.stage_at)

    def slices(
        self, lane: int, start: SliceStart, reader: Reader, changes: Sequence[Change] = (), tick: int = 0
    ) -> Iterator[Slice]:
        """Give the packed slices of a lane that stands at `tick`, from `start` on. Remote reads begin at once."""
        course = Course(self.stage_at, start, changes, tick)
        slices = self._packed(self.feed.slices(lane, start, course, reader), start, tick, course, reader)
        return slices if self.epochs else self._never_idle(slices, course, reader)

    def _least_slice_bytes(self, recipe: Recipe) -> int:
        """Say how much text a recipe must pack at once. If a phase brings longer rows, several slices are joined."""
        if recipe.packing.suits_any_seq_len or recipe.fingerprint == self.source.recipe.fingerprint:
            return 0
        return min(recipe.packing.slice_bytes(recipe.spec), rows_bytes(recipe, LEAST_SLICE_ROWS))

    def _packed(
        self, shuffled: Iterator[Shuffled], first: SliceStart, standing: int, course: Course, reader: Reader
    ) -> Iterator[Slice]:
        tick, sifted_in = course.first_tick, first.sifted_in
        passed_over = Counter[str]()  # which the next slice carries
        waiting = deque[Shuffled]()
        while True:
            reader.check()
            recipe = self.stage_at(course.now).recipe
            parts = _at_least(shuffled, waiting, self._least_slice_bytes(recipe))
            if not parts:
                return
            start = parts[0].start._replace(tick=tick, packed_in=course.now)
            if parts[1:]:  # a layout describes one slice
                start = start._replace(layout=start.layout if start.slice == REST else None)
            if not start.earlier:
                start = start._replace(sifted_in=sifted_in)
            if any(part.is_lost for part in parts):
                for part in parts:
                    passed_over.update(self._as_passed_over(part, recipe))
                tick = max(tick, standing)
            else:
                sieves = [sieve for part in parts for sieve in part.sieves]
                unpacked = self._sifted(parts, sieves, max(sifted_in, start.filled_in))
                chunk = unpacked.chunk
                packed = self.pack(chunk, start, recipe, reader, unpacked.rests)
                length = course.cut(tick, tick + len(packed)) - tick
                if length < len(packed):
                    packed = packed[0:length]
                    left = self._left_after(length, unpacked, start, recipe)
                    again = start._replace(earlier=(*start.earlier, Change(course.now, tick)))
                    waiting.appendleft(Shuffled(again, left.chunk, sieves, left.rests))
                chunk.counts.update(passed_over)
                passed_over.clear()
                chunk.documents.clear()
                tick += length
                yield Slice(start, packed, chunk.counts, int(chunk.sizes.sum()))
            course.now = sifted_in = course.number_at(tick)

    def _as_passed_over(self, part: Shuffled, recipe: Recipe) -> Counter[str]:
        documents = part.documents.documents
        num_tokens = int(recipe.tokenize(documents, Counter())[0].offsets[-1]) if documents else 0
        return Counter(passed_over_documents=len(documents), passed_over_tokens=num_tokens)

    def _sifted(self, parts: list[Shuffled], sieves: list[Sieve], stage: int) -> Unpacked:
        """Join slices, less what a stage filters out. This empties `parts`, so that nothing else holds their text."""
        chunk = DocumentChunk.join([part.documents for part in parts]) if parts[1:] else parts[0].documents
        joined = Unpacked(chunk, parts[0].rests)  # what is left over comes first
        parts.clear()
        filters = self.stage_at(stage).filters
        return joined.without([origins for sieve in sieves for origins in sieve.rejected(filters)])

    def _left_after(self, num_ticks: int, unpacked: Unpacked, start: SliceStart, recipe: Recipe) -> Unpacked:
        chunk = unpacked.chunk._replace(counts=Counter())
        tokens, owners = Lanes.tokenize(self, chunk, recipe, start.epoch)  # which no subclass is to watch
        edges = document_edges(tokens, owners, len(chunk.documents))
        tokens, _ = without_given(numbered(tokens), owners, unpacked.rests, recipe.spec)
        packed = recipe.packing.pack(tokens, recipe.spec, self._context(chunk, start))
        return left_after(num_ticks, packed, unpacked, edges)

    def _context(self, chunk: DocumentChunk, start: SliceStart) -> PackContext:
        return PackContext(chunk.counts, start.tick, self.rows_per_step, self.key)

    def tokenize(self, chunk: DocumentChunk, recipe: Recipe, epoch: int) -> tuple[Tokens, np.ndarray]:
        return recipe.tokenize(chunk.documents, chunk.counts, keyed.key(self.key, epoch), chunk.origins)

    def pack(self, chunk: DocumentChunk, start: SliceStart, recipe: Recipe, reader: Reader, rests: Rests) -> Packed:
        if not chunk.documents:
            return np.empty(0)
        if start.tick == 0:
            check_first_slice(self.source, chunk.documents)
        tokens, owners = reader.timed("tokenize", self.tokenize, chunk, recipe, start.epoch)
        tokens, owners = without_given(tokens, owners, rests, recipe.spec)
        try:
            return reader.timed("pack", recipe.packing.pack, tokens, recipe.spec, self._context(chunk, start))
        except TooLong as error:
            where = ", ".join(self.source.documents.locate(int(chunk.origins[owners[error.index]]), reader))
            raise DataError(
                f"{where}: it has {error.length:,} tokens, and a row has room for {recipe.spec.room:,}. "
                "Raise `seq_len`, or choose another `overflow`."
            ) from None

    def _never_idle(self, slices: Iterator[Slice], course: Course, reader: Reader) -> Iterator[Slice]:
        """An endless lane must not wait for ever on a corpus that gives nothing."""
        fruitless = Counter[str]()
        first_epoch = None  # of the present run of empty slices
        vouched_stage = None
        for found in slices:
            yield found
            if len(found.packed):
                fruitless.clear()
                first_epoch = None
                if found.start.filled_in == course.now:
                    vouched_stage = course.now
            elif vouched_stage != course.now:
                fruitless.update(found.counts)
                if fruitless["records"] > _MOST_FRUITLESS_RECORDS:
                    raise nothing_kept(fruitless, self.source.description)
                if first_epoch not in (None, found.start.epoch):
                    self._require_any(course.now, reader)
                    vouched_stage = course.now
                first_epoch = found.start.epoch

    def _require_any(self, stage: int, reader: Reader) -> None:
        counts = Counter[str]()
        grid = msgspec.structs.replace(self.grid, columns=1, depth=1, stripes=1)
        once = replace(self, grid=grid, epochs=1)
        for found in once.slices(0, SliceStart(filled_in=stage, packed_in=stage), reader):
            if len(found.packed):
                return
            counts.update(found.counts)
        raise nothing_kept(counts, self.source.description)


def _at_least(shuffled: Iterator[Shuffled], waiting: deque[Shuffled], num_bytes: int) -> list[Shuffled]:
    """Take slices, first of those that are waiting, until they hold `num_bytes` of text or the epoch ends."""
    parts: list[Shuffled] = []
    while not parts or num_bytes > 0:
        if not waiting:
            waiting.extend(islice(shuffled, 1))
        if not waiting or (parts and waiting[0].start.epoch > parts[0].start.epoch):
            break
        parts.append(waiting.popleft())
        num_bytes -= int(parts[-1].documents.sizes.sum())
    return parts
