"""Where a stream starts: at the beginning, or from a state, if that is a state of this stream."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from streampack import keyed
from streampack.config import Config
from streampack.errors import ConfigError, StateError
from streampack.recipe import Recipe
from streampack.storage import Reader
from streampack.storage.cache import Cache
from streampack.stream import count
from streampack.stream.grid import Layout, choose_layout
from streampack.stream.lane import Lanes
from streampack.stream.source import Source
from streampack.stream.state import SourceState, State
from streampack.stream.timeline import Span, Timeline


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
        self._check_batch_sizes(self.timeline(State(spans=[self._first_span], settings={}, sources={})), 0)
        self._counts: dict[str, tuple[str, list[count.LaneCount]]] = {}
        self.recipe = Recipe.from_config(config)
        with self.reader() as reader:
            self.sources = [
                Source.open(name, source, self.recipe, not config.shuffle, reader)
                for name, source in config.sources().items()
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
        """Each source's latest count is kept at hand, since not every count can be cached on disk."""
        name, identity = lanes.source.name, count.identity(lanes)
        if self._counts.get(name, ("",))[0] != identity:
            with self.reader() as reader:
                self._counts[name] = identity, count.counted(lanes, self.threads, reader)
        return self._counts[name][1]

    def timeline(self, state: State) -> Timeline:
        return Timeline(self.config, state.spans, state.step, [*state.skip_steps, *self.config.skip_steps])

    @cached_property
    def _settings(self) -> dict[str, str]:
        config = self.config
        settings = {"seed": str(config.seed), "shuffle": str(config.shuffle), **self.recipe.fingerprint}
        if getattr(config.packing, "contiguous", False):
            settings["kind of end (epochs or steps)"] = str(bool(config.epochs))
        return settings

    def settings(self, timeline: Timeline, step: int, rows: int) -> dict[str, str]:
        return {**self._settings, "phases": timeline.fingerprint(step + bool(rows))}

    def weights(self, timeline: Timeline, step: int) -> str:
        return keyed.digest([source.name for source in self.sources], timeline.weights(np.array([step])).tolist())

    def beginning(self, epoch: int = 0, like: State | None = None) -> State:
        """The start of a pass. A pass that follows a resumed one keeps its global batch size."""
        span = like.spans[-1]._replace(step=0) if like and not self.config.phases else self._first_span
        state = State(epoch=epoch, spans=[span], settings={}, sources={})
        timeline = self.timeline(state)
        sources = {source.name: self._unstarted(source, timeline, 0) for source in self.sources}
        settings = self.settings(timeline, 0, 0)
        return replace(state, spans=timeline.spans[:1], settings=settings, sources=sources, skip_steps=timeline.skips)

    def _unstarted(self, source: Source, timeline: Timeline, step: int) -> SourceState:
        return SourceState(list(source.fingerprint.values()), self._layout(source, timeline, step), None)

    def _layout(self, source: Source, timeline: Timeline, step: int) -> Layout:
        weight = 1.0 if self.config.epochs else float(timeline.largest_weights()[self.sources.index(source)])
        sizes = [span.global_batch_size for span in timeline.spans if span >= timeline.span(step)]
        return choose_layout(self.config, self.recipe, source.units, sizes, weight, len(self.sources))

    def _check_batch_sizes(self, timeline: Timeline, step: int) -> None:
        batch_size = self.config.batch_size
        for span in timeline.spans:
            if span >= timeline.span(step) and span.global_batch_size % (batch_size * self.world_size):
                raise ConfigError(
                    f"global_batch_size={span.global_batch_size} is not a multiple of batch_size x world size "
                    f"({batch_size} x {self.world_size}), so ranks would get unequal shares. Change one of them."
                )

    def resumed(self, state: State) -> State:
        """The state as this dataset will run it. Raises StateError if it would not go on exactly."""
        timeline, step = self.timeline(state), state.step
        ours = self.settings(timeline, step, state.rows)
        _require_same({name: (state.settings.get(name), ours.get(name)) for name in {**state.settings, **ours}})
        try:
            self._check_batch_sizes(timeline, step)
        except ConfigError as error:
            raise StateError(f"with this state, {error}") from None
        self._check_position(state, timeline)
        sources = dict(state.sources)  # a source that has left the mix keeps its cursors, in case it returns
        for source in self.sources:
            sources[source.name] = self._resumed_source(source, sources, timeline, step)
        num_added, num_left = len(sources) - len(state.sources), len(sources) - len(self.sources)
        if num_added == len(self.sources) or (self.config.epochs and (num_added or num_left)):
            raise StateError(f"the state was saved with other data: its sources are {list(state.sources)}")
        spans = [span for span in timeline.spans if span.step <= step]
        return replace(state, spans=spans, sources=sources, skip_steps=timeline.skips)

    def _check_position(self, state: State, timeline: Timeline) -> None:
        config, was, now = self.config, state.spans[-1], timeline.span(state.step)
        if state.bound_epochs not in (None, config.epochs):
            raise StateError(
                f"the state is from the last steps of a pass with epochs={state.bound_epochs}, whose order is "
                "its own. Resume with that setting; for another pass, call `set_epoch`."
            )
        if config.packing.needs_fixed_batch and was.global_batch_size != now.global_batch_size:
            raise StateError(f"this packing needs the state's global_batch_size, {was.global_batch_size}")
        is_same_step = (state.world_size, state.weights) == (self.world_size, self.weights(timeline, state.step))
        if state.rows and not (is_same_step and was[1:] == now[1:] and state.rows % config.batch_size == 0):
            raise StateError(
                f"the state was taken within a step, after {state.rows} rows on each of {state.world_size} ranks. "
                "It needs that world size, the same global_batch_size, seq_len and weights, and a batch_size "
                "that divides those rows. To change them, take a state at the end of a step."
            )

    def _resumed_source(
        self, source: Source, saved: dict[str, SourceState], timeline: Timeline, step: int
    ) -> SourceState:
        ours, names = list(source.fingerprint.values()), {other.name for other in self.sources}
        renamed = [name for name in saved.keys() - names if saved[name].fingerprint == ours]
        found = saved.get(source.name) or (saved.pop(min(renamed)) if renamed else None)
        if found is None:
            return self._unstarted(source, timeline, step)
        label = f" for source {source.name!r}" if len(self.sources) > 1 else ""
        pairs = zip(found.fingerprint, ours, strict=True)
        _require_same({name + label: pair for name, pair in zip(source.fingerprint, pairs, strict=True)})
        layout, config = found.layout, self.config
        if config.lanes not in (None, (layout.columns, layout.turns)):
            raise StateError(f"the state has lanes={(layout.columns, layout.turns)}{label}; leave `lanes` out")
        for span in timeline.spans:
            if span.global_batch_size % layout.columns and span >= timeline.span(step):
                raise StateError(
                    f"global_batch_size={span.global_batch_size} is not a multiple of {layout.columns}, the number "
                    f"of columns in the state's grid{label}. Choose one that is."
                )
        return found


def _require_same(pairs: dict[str, tuple[str | None, str | None]]) -> None:
    differing = [name for name, (theirs, ours) in pairs.items() if theirs != ours]
    if differing:
        values = [
            f"{name} ({pairs[name][0]}, not {pairs[name][1]})" if name in ("seed", "shuffle", "seq_len") else name
            for name in differing
        ]
        raise StateError(
            f"the state was saved with other {'; '.join(values)}. It would not resume the same stream: "
            "go back to what it was saved with, or start anew without it."
        )
