"""What a dataset is made of, and the state at which its stream begins."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from streampack import fingerprints, keyed, naming
from streampack.config import MAX_GLOBAL_BATCH_SIZE, Config
from streampack.corpus.fingerprint import MOST_CHECKSUM_BYTES
from streampack.corpus.overlap import refuse_overlap
from streampack.errors import ConfigError
from streampack.recipe import Recipe
from streampack.storage import Reader
from streampack.storage.cache import Cache
from streampack.stream import count
from streampack.stream.grid import Layout, choose_layout
from streampack.stream.lane import Lanes
from streampack.stream.source import Source
from streampack.stream.state import SourceState, State
from streampack.stream.timeline import Span, Timeline

_KEPT_EPOCHS = 32


@dataclass
class Setup:
    """All that is fixed when a dataset is constructed."""

    config: Config
    rank: int
    world_size: int
    threads: int

    def __post_init__(self) -> None:
        config = self.config
        self._first_span = Span(0, config.global_batch_size or config.batch_size * self.world_size, config.seq_len)
        self.check_batch_sizes(self.timeline(State(spans=[self._first_span], settings={}, sources={})), 0)
        self._counts: dict[str, list[count.LaneCount]] = {}
        self.recipe = Recipe.from_config(config)
        sources = config.sources()
        if len(sources) > 1 and naming.is_for_evaluation(config.split):
            refuse_overlap(config.training_sources(), sources)
        with self.reader() as reader:
            self.sources = [
                Source.open(name, source, self.recipe, not config.shuffle, MOST_CHECKSUM_BYTES / len(sources), reader)
                for name, source in sources.items()
            ]

    def reader(self) -> Reader:
        config = self.config
        return Reader(Cache(config.cache_dir, int(config.cache_gb * 2**30)) if config.cache_dir else None)

    def lanes(self, state: State) -> list[Lanes]:
        config, size, found = self.config, state.spans[-1].global_batch_size, []
        for source in self.sources:
            layout = state.sources[source.name].layout
            key = keyed.key(config.seed, state.epoch, source.units.fingerprint) if config.shuffle else 0
            found.append(Lanes(source, self.recipe, layout, key, config.shuffle, config.epochs, size // layout.columns))
        return found

    def counted(self, lanes: Lanes) -> list[count.LaneCount]:
        """The latest counts are kept at hand, since not every count can be cached on disk."""
        identity = f"{lanes.source.name} {count.identity(lanes)}"
        if identity not in self._counts:
            if len(self._counts) >= _KEPT_EPOCHS * len(self.sources):
                del self._counts[next(iter(self._counts))]
            with self.reader() as reader:
                self._counts[identity] = count.counted(lanes, self.threads, reader)
        return self._counts[identity]

    def timeline(self, state: State) -> Timeline:
        return Timeline(self.config, state.spans, state.step, [*state.skip_steps, *self.config.skip_steps])

    @cached_property
    def _settings(self) -> dict[str, str]:
        config = self.config
        settings = {fingerprints.SEED: str(config.seed), fingerprints.SHUFFLE: str(config.shuffle)}
        settings.update(self.recipe.fingerprint)
        if config.packing.is_contiguous:
            settings[fingerprints.KIND_OF_END] = str(bool(config.epochs))
        return settings

    def settings(self, timeline: Timeline, step: int, rows: int) -> dict[str, str]:
        return {**self._settings, fingerprints.PHASES: timeline.fingerprint(step + bool(rows))}

    def weights(self, timeline: Timeline, step: int) -> str:
        return keyed.digest([source.name for source in self.sources], timeline.weights(np.array([step])).tolist())

    def beginning(self, epoch: int = 0, like: State | None = None) -> State:
        """The start of a pass. A pass that follows a resumed one keeps its global batch size."""
        span = like.spans[-1]._replace(step=0) if like and not self.config.phases else self._first_span
        state = State(epoch=epoch, spans=[span], settings={}, sources={})
        timeline = self.timeline(state)
        sources = {source.name: self.unstarted(source, timeline, 0) for source in self.sources}
        settings = self.settings(timeline, 0, 0)
        return replace(state, spans=timeline.spans[:1], settings=settings, sources=sources, skip_steps=timeline.skips)

    def unstarted(self, source: Source, timeline: Timeline, step: int) -> SourceState:
        return SourceState(list(source.fingerprint.values()), self._layout(source, timeline, step), None)

    def _layout(self, source: Source, timeline: Timeline, step: int) -> Layout:
        weight = 1.0 if self.config.epochs else float(timeline.largest_weights()[self.sources.index(source)])
        sizes = [span.global_batch_size for span in timeline.spans if span >= timeline.span(step)]
        return choose_layout(self.config, self.recipe, source.units, sizes, weight, len(self.sources))

    def check_batch_sizes(self, timeline: Timeline, step: int) -> None:
        batch_size = self.config.batch_size
        for span in timeline.spans:
            if span.global_batch_size > MAX_GLOBAL_BATCH_SIZE:
                raise ConfigError(
                    f"global_batch_size={span.global_batch_size} is over the limit of {MAX_GLOBAL_BATCH_SIZE:,}. "
                    "It counts rows, not tokens: divide it by `seq_len`."
                )
            if span >= timeline.span(step) and span.global_batch_size % (batch_size * self.world_size):
                raise ConfigError(
                    f"global_batch_size={span.global_batch_size} is not a multiple of batch_size x world size "
                    f"({batch_size} x {self.world_size}), so ranks would get unequal shares. Change one of them."
                )
