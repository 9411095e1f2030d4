"""Resolve a dataset's settings into its parts, and make the state at which its stream begins."""

import logging
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from streampack.config import Config, SourceConfig
from streampack.config.schema import MAX_GLOBAL_BATCH_SIZE
from streampack.core import fingerprints, keyed, naming
from streampack.corpus.fingerprint import MOST_CHECKSUM_BYTES
from streampack.corpus.overlap import refuse_overlap
from streampack.errors import ConfigError
from streampack.lanes import count
from streampack.lanes.choice import choose_grid
from streampack.lanes.grid import Grid
from streampack.lanes.kept import check_kept
from streampack.lanes.lane import Lanes
from streampack.lanes.recipe import tokenizer_of
from streampack.lanes.source import Source
from streampack.lanes.unasked import check_defaults
from streampack.schedule import budget, upgrade
from streampack.schedule.named import check_names
from streampack.schedule.stages import Recipes, Stages
from streampack.schedule.state import SourceState, State
from streampack.schedule.steps import Topology
from streampack.schedule.timeline import StepShape, Timeline, filters_of
from streampack.schedule.widths import planned_widths
from streampack.storage import Reader
from streampack.storage.cache import Cache

log = logging.getLogger("streampack")

_KEPT_EPOCHS = 32


class Setup:
    """A setup holds all that is fixed when a dataset is made: its settings, its tokenizer and its opened sources."""

    def __init__(self, config: Config, rank: int, world_size: int, threads: int) -> None:
        self.config = config
        self.topology = Topology(rank, world_size, config.batch_size, threads)
        self._first_shape = StepShape(0, config.global_batch_size or config.batch_size * world_size, config.seq_len)
        sources = config.sources()
        self.weights = {name: source.weight for name, source in sources.items()}
        first = self._first_timeline()
        self.check_batch_sizes(first, first.shapes[-1].step)  # a state may be loaded in which a ramp is over
        self._counts: dict[str, list[count.LaneCount]] = {}
        self._grids: dict[tuple[object, ...], Grid] = {}
        self.tokenizer = tokenizer_of(config)
        self._recipes = Recipes(config, self.tokenizer)
        self.recipe = self._recipes.fit(None, config.packing, config.seq_len)  # the stream's own, before any phase
        self.sources = self._open_sources(sources)
        for start, _ in first.phases:  # so that a stage that cannot work is refused now, not weeks on
            for source in self.sources:
                self.stages(source, first)(start)
        self._doubts = check_names(first.phases, self.sources, isinstance(config.source, Mapping))
        self._check_sources(first)
        self.sizes = budget.Sizes({name: first.filters(0, name) for name in sources})
        self._num_tokens = config.num_tokens
        self.planned_tokens: dict[str, float] = {}  # that an endless stream will take of each source
        if not config.epochs:
            self._plan_budget(first)

    def _first_timeline(self) -> Timeline:
        return Timeline(self.config, self.weights, [self._first_shape], 0, [])

    def _open_sources(self, sources: dict[str, SourceConfig]) -> list[Source]:
        config = self.config
        if len(sources) > 1 and naming.is_for_evaluation(config.split):
            refuse_overlap({name: replace(source, split=naming.TRAIN) for name, source in sources.items()}, sources)
        checksum_bytes = MOST_CHECKSUM_BYTES / len(sources)
        opened = []
        with self.reader() as reader:
            for name, source in sources.items():
                recipe = self._recipes.fit(source, config.packing, config.seq_len)
                later = filters_of(config.phases, name)
                opened.append(Source.open(name, source, recipe, not config.shuffle, checksum_bytes, later, reader))
        return opened

    def _check_sources(self, timeline: Timeline) -> None:
        """Check each source against the recipes and the filters that it has while it is in use."""
        steps = sorted({0, *(step for start, phase in timeline.phases for step in (start, start + phase.ramp_steps))})
        weights = timeline.weights(np.array(steps))
        with self.reader() as reader:
            for source, own in zip(self.sources, weights.T, strict=True):
                stage_at = self.stages(source, timeline)
                used = [stage_at(step) for step, weight in zip(steps, own, strict=True) if weight or self.config.epochs]
                if not used:
                    continue
                label = f"source {source.name!r}" if len(self.sources) > 1 else source.description
                notes = []
                strictest = used[-1].filters  # since each phase adds to those before it
                if source.config.where or strictest.where or strictest.exclude or not own[0]:
                    notes.append(check_kept(source, strictest, label, reader))
                notes.append(check_defaults(source, [stage.recipe for stage in used], used[0].filters, label, reader))
                for note in filter(None, notes if self.topology.rank == 0 else []):
                    log.warning("%s", note)

    def _plan_budget(self, timeline: Timeline) -> None:
        """Settle an endless stream's weights and its end, which may both follow from the sources' sizes."""
        has_end = self.config.steps or self._num_tokens
        num_tokens = timeline.tokens_before(self.end_step(timeline)) if has_end else None
        with self.reader() as reader:
            self.weights = budget.first_weights(self.sources, self.config.temperature, num_tokens, self.sizes, reader)
            if not has_end:
                self._num_tokens = max(1, int(sum(self.weights.values())))
            weighted = self._first_timeline()
            planned = weighted.planned_tokens(self.end_step(weighted))
            self.planned_tokens = dict(zip(self.weights, planned.tolist(), strict=True))
            budget.refuse_excess(self.sources, self.planned_tokens, self.sizes, reader)

    @property
    def isolates_segments(self) -> bool:
        """This is true if, at any step, a row may hold several documents that must be kept apart."""
        packings = [self.config.packing, *(phase.packing for phase in self.config.phases if phase.packing)]
        return self.config.objective.isolates and not all(packing.has_one_document_a_row for packing in packings)

    def end_step(self, timeline: Timeline) -> int:
        """Find the step at which `steps` or `num_tokens` ends an endless stream."""
        return self.config.steps or timeline.step_after(self._num_tokens or 0)

    def reader(self) -> Reader:
        config = self.config
        return Reader(Cache(config.cache_dir, int(config.cache_gb * 2**30)) if config.cache_dir else None)

    def timeline(self, state: State) -> Timeline:
        skips = [*state.skip_steps, *self.config.skip_steps]
        return Timeline(self.config, self.weights, state.shapes, state.step, skips)

    def stages(self, source: Source | None, timeline: Timeline) -> Stages:
        """Return a source's stages. With no source, return the stream's own, whose recipe builds the batches."""
        return Stages(self._recipes, timeline, source.name if source else "", source.config if source else None)

    def lanes(self, state: State) -> list[Lanes]:
        """Make the lanes of each source, for the epoch and the grids that a state has."""
        config, timeline, found = self.config, self.timeline(state), []
        for source in self.sources:
            grid = state.sources[source.name].grid
            key = keyed.key(config.seed, state.epoch, source.units.fingerprint + grid.salt) if config.shuffle else 0
            rows_per_step = max(1, state.shapes[-1].global_batch_size // grid.columns)
            stages = self.stages(source, timeline)
            source = upgrade.as_first_read(source, grid)
            found.append(Lanes(source, grid, key, config.shuffle, config.epochs, rows_per_step, stages))
        return found

    def counted(self, lanes: Lanes) -> list[count.LaneCount]:
        """Count a source's lanes. The latest counts are kept at hand, since not every count can be cached on disk."""
        identity = f"{lanes.source.name} {count.identity(lanes)}"
        if identity not in self._counts:
            if len(self._counts) >= _KEPT_EPOCHS * len(self.sources):
                del self._counts[next(iter(self._counts))]
            with self.reader() as reader:
                self._counts[identity] = count.counted(lanes, self.topology.threads, reader)
        return self._counts[identity]

    def fingerprint(self, timeline: Timeline, step: int, rows: int) -> dict[str, str]:
        """Describe what fixes the stream up to a moment, by the name of the setting to blame for a difference."""
        config = self.config
        found = {fingerprints.SEED: str(config.seed), fingerprints.SHUFFLE: str(config.shuffle)}
        found.update(self.recipe.fingerprint)
        if config.packing.is_contiguous:
            found[fingerprints.KIND_OF_END] = str(bool(config.epochs))
        if config.row_order != "stream":
            found[fingerprints.ROW_ORDER] = config.row_order
        found[fingerprints.PHASES] = timeline.fingerprint(step, rows)
        return found

    def overridden(self, timeline: Timeline, steps_begun: int) -> dict[str, float]:
        """Return the settings whose place has been taken by a phase that has begun."""
        config, begun = self.config, timeline.begun(steps_begun)
        found: dict[str, float] = {}
        if any(phase.weights for phase in begun):
            found.update({f"the weight of {source.name!r}": source.config.weight for source in self.sources})
        for name in ("global_batch_size", "seq_len"):
            if getattr(config, name) and any(getattr(phase, name) for phase in begun):
                found[name] = getattr(config, name)
        return found

    def check_phases(self, state: State) -> None:
        """Raise ConfigError if a phase that has not begun in this state names an unknown source."""
        for start, fault in self._doubts:
            if start >= state.steps_begun:
                raise ConfigError(fault)

    def beginning(self, epoch: int = 0, like: State | None = None) -> State:
        """Make the state at the start of a pass. A pass that follows a resumed one keeps its global batch size."""
        shape = self._first_shape
        if like and not self.config.phases:
            shape = like.shapes[-1]._replace(step=0)
        state = State(epoch=epoch, shapes=[shape], settings={}, sources={})
        timeline = self.timeline(state)
        state = replace(
            state,
            shapes=timeline.shapes_until(0),
            settings=self.fingerprint(timeline, 0, 0),
            sources={source.name: self.unstarted(source, timeline) for source in self.sources},
            skip_steps=timeline.skips,
        )
        return self.with_widths(state)

    def with_widths(self, state: State) -> State:
        """Give a state the widths of the stages that have not begun. A finite pass needs none, since it counts."""
        timeline, widths = self.timeline(state), dict(state.widths)
        with self.reader() as reader:
            for lanes in self.lanes(state):
                name = lanes.source.name
                settled = 0 if state.sources[name].cursors is None else state.steps_settled  # it may join at resume
                widths[name] = [one for one in widths.get(name, []) if one.step < settled]
                if not self.config.epochs:
                    unsettled = range(settled, self.end_step(timeline))
                    widths[name] = planned_widths(lanes, timeline, widths[name], unsettled, reader)
        return replace(state, widths={name: own for name, own in widths.items() if own})

    def unstarted(self, source: Source, timeline: Timeline) -> SourceState:
        """Make the state of a source that has given nothing yet."""
        key = (source.name, *(shape.global_batch_size for shape in timeline.shapes))
        if key not in self._grids:
            self._grids[key] = self._grid(source, timeline)
        return SourceState(list(source.fingerprint.values()), self._grids[key], None, source.extent)

    def _grid(self, source: Source, timeline: Timeline) -> Grid:
        """Choose a source's grid. No later weight counts, nor any source that has none at first."""
        weights = [1.0] * len(self.sources) if self.config.epochs else timeline.opening_weights().tolist()
        others = [other for other, weight in zip(self.sources, weights, strict=True) if weight and other is not source]
        own_weight = weights[timeline.source_names.index(source.name)]
        sizes = [shape.global_batch_size for shape in timeline.shapes]
        with self.reader() as reader:
            grid = choose_grid(self.config, source, sizes, own_weight or 1 / (len(others) + 1), len(others) + 1, reader)
        has_twin = any(other.units.fingerprint == source.units.fingerprint for other in others)
        return replace(grid, salt=source.name) if has_twin or not own_weight else grid

    def check_batch_sizes(self, timeline: Timeline, step: int) -> None:
        """Raise ConfigError if the ranks cannot share out some global batch from this step on."""
        batch_size, world_size = self.topology.batch_size, self.topology.world_size
        for shape in timeline.shapes_from(step):
            size = shape.global_batch_size
            if size > MAX_GLOBAL_BATCH_SIZE:
                raise ConfigError(
                    f"global_batch_size={size} is over the limit of {MAX_GLOBAL_BATCH_SIZE:,}. "
                    "It counts rows, not tokens: divide it by `seq_len`."
                )
            if size % (batch_size * world_size):
                raise ConfigError(
                    f"global_batch_size={size} is not a multiple of batch_size x world size "
                    f"({batch_size} x {world_size}), so ranks would get unequal shares. Change one of them."
                )
