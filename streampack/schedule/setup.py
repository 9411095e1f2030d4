"""What a dataset is made of, and the state at which its stream begins."""

from functools import cached_property

from msgspec.structs import replace

from streampack.config import Config
from streampack.config.schema import MAX_GLOBAL_BATCH_SIZE
from streampack.core import fingerprints, keyed, naming
from streampack.corpus.fingerprint import MOST_CHECKSUM_BYTES
from streampack.corpus.overlap import refuse_overlap
from streampack.errors import ConfigError
from streampack.lanes import count
from streampack.lanes.grid import choose_grid
from streampack.lanes.lane import Lanes
from streampack.lanes.recipe import Recipe, tokenizer_of
from streampack.lanes.source import Source
from streampack.schedule.state import SourceState, State
from streampack.schedule.steps import Topology
from streampack.schedule.timeline import StepShape, Timeline
from streampack.storage import Reader
from streampack.storage.cache import Cache

_KEPT_EPOCHS = 32


class Setup:
    """All that is fixed when a dataset is constructed: its settings, its tokenizer and its opened sources."""

    def __init__(self, config: Config, rank: int, world_size: int, threads: int) -> None:
        self.config = config
        self.topology = Topology(rank, world_size, config.batch_size, threads)
        self._first_shape = StepShape(0, config.global_batch_size or config.batch_size * world_size, config.seq_len)
        self.check_batch_sizes(Timeline(config, [self._first_shape], 0, []), 0)
        self._counts: dict[str, list[count.LaneCount]] = {}
        self.tokenizer = tokenizer_of(config)
        self.recipe = Recipe.fit(config, self.tokenizer)  # the stream's own, which builds the batches
        self.sources = self._open_sources()

    def _open_sources(self) -> list[Source]:
        config, sources = self.config, self.config.sources()
        if len(sources) > 1 and naming.is_for_evaluation(config.split):
            refuse_overlap(config.training_sources(), sources)
        checksum_bytes = MOST_CHECKSUM_BYTES / len(sources)
        with self.reader() as reader:
            return [
                Source.open(name, source, self.recipe, not config.shuffle, checksum_bytes, reader)
                for name, source in sources.items()
            ]

    def reader(self) -> Reader:
        config = self.config
        return Reader(Cache(config.cache_dir, int(config.cache_gb * 2**30)) if config.cache_dir else None)

    def timeline(self, state: State) -> Timeline:
        return Timeline(self.config, state.shapes, state.step, [*state.skip_steps, *self.config.skip_steps])

    def lanes(self, state: State) -> list[Lanes]:
        """Of each source."""
        config, found = self.config, []
        for source in self.sources:
            grid = state.sources[source.name].grid
            key = keyed.key(config.seed, state.epoch, source.units.fingerprint) if config.shuffle else 0
            rows_per_step = state.shapes[-1].global_batch_size // grid.columns
            found.append(Lanes(source, grid, key, config.shuffle, config.epochs, rows_per_step))
        return found

    def counted(self, lanes: Lanes) -> list[count.LaneCount]:
        """The latest counts are kept at hand, since not every count can be cached on disk."""
        identity = f"{lanes.source.name} {count.identity(lanes)}"
        if identity not in self._counts:
            if len(self._counts) >= _KEPT_EPOCHS * len(self.sources):
                del self._counts[next(iter(self._counts))]
            with self.reader() as reader:
                self._counts[identity] = count.counted(lanes, self.topology.threads, reader)
        return self._counts[identity]

    @cached_property
    def _fingerprint(self) -> dict[str, str]:
        config = self.config
        found = {fingerprints.SEED: str(config.seed), fingerprints.SHUFFLE: str(config.shuffle)}
        found.update(self.recipe.fingerprint)
        if config.packing.is_contiguous:
            found[fingerprints.KIND_OF_END] = str(bool(config.epochs))
        return found

    def fingerprint(self, timeline: Timeline, step: int, rows: int) -> dict[str, str]:
        """What fixes the stream up to that moment, by the name of the setting to blame."""
        return {**self._fingerprint, fingerprints.PHASES: timeline.fingerprint(step, rows)}

    def beginning(self, epoch: int = 0, like: State | None = None) -> State:
        """The start of a pass. A pass that follows a resumed one keeps its global batch size."""
        shape = self._first_shape
        if like and not self.config.phases:
            shape = like.shapes[-1]._replace(step=0)
        state = State(epoch=epoch, shapes=[shape], settings={}, sources={})
        timeline = self.timeline(state)
        return replace(
            state,
            shapes=timeline.shapes_until(0),
            settings=self.fingerprint(timeline, 0, 0),
            sources={source.name: self.unstarted(source, timeline, 0) for source in self.sources},
            skip_steps=timeline.skips,
        )

    def unstarted(self, source: Source, timeline: Timeline, step: int) -> SourceState:
        """Of a source that joins the stream at this step."""
        weight = 1.0
        if not self.config.epochs:
            weight = float(timeline.largest_weights()[timeline.source_names.index(source.name)])
        sizes = [shape.global_batch_size for shape in timeline.shapes_from(step)]
        grid = choose_grid(self.config, source, sizes, weight, len(self.sources))
        return SourceState(list(source.fingerprint.values()), grid, None)

    def check_batch_sizes(self, timeline: Timeline, step: int) -> None:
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
