"""This module serves every trainer that counts its own batches and epochs.

The dataset's position is the truth. A trainer's counters are set from it, never the other way round,
so update n sees the stream's n-th step whatever stopped or resumed the run.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from streampack.batch import Batch
from streampack.dataset import PackedDataset, playhead_of
from streampack.errors import ConfigError, StateError
from streampack.integrations.data_log import DataLog
from streampack.integrations.updates import Updates
from streampack.objectives.custom import Custom
from streampack.runtime.loader import Loader
from streampack.schedule.state import State
from streampack.schedule.stream import Stream


class Batches:
    """This wrapper leaves a loader nothing that a framework could take apart, or restore from rank 0."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._loader


def needs_isolation(dataset: PackedDataset) -> bool:
    """Tell whether a dataset's rows hold several documents, with the boundaries that keep them apart."""
    setup = playhead_of(dataset).setup
    objective = setup.recipe.objective
    makes_own_batches = isinstance(objective, Custom) and objective._overrides("batch")
    return setup.isolates_segments and not makes_own_batches


def require_position(dataset: PackedDataset, rank: int, world_size: int) -> None:
    """Raise ConfigError unless the dataset has the trainer's data-parallel rank and world size."""
    topology = playhead_of(dataset).setup.topology
    if (topology.rank, topology.world_size) != (rank, world_size):
        raise ConfigError(
            f"the dataset was made as rank {topology.rank} of {topology.world_size}, and the trainer's "
            f"data-parallel rank is {rank} of {world_size}, so ranks would get the wrong batches. Make it with "
            f"the data-parallel position, which in this process is rank={rank}, world_size={world_size}."
        )


class TrainingRun:
    """A run keeps a dataset in step with a trainer. `accumulation` is the one that the user gave the trainer."""

    def __init__(self, dataset: PackedDataset, accumulation: int) -> None:
        self.dataset = dataset
        self._asked_accumulation = accumulation
        self.playhead = playhead_of(dataset)
        self._beginning = self.playhead.stream
        self._update: tuple[int, State] | None = None  # the one under way: its number, and the state before it
        config, topology = self.playhead.setup.config, self.playhead.setup.topology
        self.batch_size = topology.batch_size
        self._rows_per_batch = topology.batch_size * topology.world_size
        self._epochs = config.epochs
        self.has_ramp = any(phase.global_batch_size for phase in config.phases)
        self.begin()

    def is_trained_on_once(self, asks_for_epochs: bool) -> bool:
        """Tell whether the dataset's own settings, and not the trainer's epochs, say how long the run is."""
        return self._epochs is None or (self._epochs > 1 and not asks_for_epochs)

    def begin(self) -> None:
        """Start the run from where the dataset stood when the trainer got it."""
        self.playhead.start_at(self._beginning)
        self._check_accumulation()
        self._set_size(max(self._asked_accumulation, self.dataset.batches_per_step))
        self.data_log = DataLog(self.playhead)

    def _check_accumulation(self) -> None:
        asked = self._asked_accumulation
        if self.has_ramp:
            sizes = [shape.global_batch_size // self._rows_per_batch for shape in self.playhead.stream.timeline.shapes]
            is_possible = asked in sizes
        else:
            sizes = [self.dataset.batches_per_step]
            is_possible = asked % sizes[0] == 0
        if asked > 1 and not is_possible:
            raise ConfigError(
                f"the trainer accumulates {asked} batches, and a global batch is {', then '.join(map(str, sizes))} on "
                "each rank. Leave the trainer's accumulation out: `global_batch_size` sets it."
            )

    def _set_size(self, num_batches: int) -> None:
        self._size = None if self.has_ramp else num_batches  # on a ramp, each update is one step
        self._updates = Updates(self.playhead.stream, self._size)
        self._update = None

    def refuse_ramp(self, cause: str) -> None:
        """Raise ConfigError if there is a ramp, which the trainer cannot follow because of `cause`."""
        if self.has_ramp:
            raise ConfigError(
                f"a phase changes `global_batch_size`, but {cause}. Take that out of `phases`, or use a loop of your "
                "own that accumulates `dataset.batches_per_step` batches."
            )

    def load(self, saved: dict[str, Any]) -> None:
        """Resume from what `save` returned, with as many rows in each update as before, unless a phase changes that."""
        self.dataset.load_state_dict(saved["data"])
        rows, start = int(saved["rows_per_update"]), self.playhead.stream.start
        if not self.has_ramp and rows % self.dataset.global_batch_size:
            raise StateError(f"this trainer must resume with its {rows} rows in each update")
        if self.has_ramp and rows not in (self._rows_in_last_step(start), self.dataset.global_batch_size):
            phase = json.dumps({"step": start.step, "global_batch_size": rows})
            raise StateError(
                f"the checkpoint's updates had {rows} rows, from several steps, and on a ramp each update is one "
                f"step. To keep their size until the ramp, add the phase {phase}."
            )
        self._set_size(rows // self._rows_per_batch)

    def _rows_in_last_step(self, state: State) -> int:
        return self.playhead.stream.timeline.shape(max(0, state.step - 1)).global_batch_size

    def start_update(self, num_updates: int) -> None:
        """Note the state before an update. Call this before the update's batches are drawn."""
        self._update = num_updates, self.playhead.state()

    def _own_state(self, num_updates: int) -> State:
        """Return the state after that many updates. An unfinished one comes again, as its gradients are not saved."""
        if self._update is not None:
            number, state_before = self._update
            if number == num_updates:
                return state_before
        return self.playhead.state()

    def go_on(self, num_updates: int) -> None:
        """Make the next iteration start where the last one stopped."""
        self.playhead.start_at(Stream(self.playhead.setup, self._own_state(num_updates)))

    def save(self, num_updates: int) -> dict[str, Any]:
        """Return all ranks' state after that many updates, with an update's size. Every rank must call this."""
        state = self._own_state(num_updates)
        rows = self._size * self._rows_per_batch if self._size else self._rows_in_last_step(state)
        return {"data": self.playhead.gather(state), "rows_per_update": rows}

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.dataset.epoch:
            self.dataset.set_epoch(epoch)
            self._update = None

    @property
    def updates(self) -> Updates:
        """These are the updates of the current pass, as of where its iteration starts."""
        if self._updates.stream is not self.playhead.stream:
            self._updates = Updates(self.playhead.stream, self._size)
        return self._updates

    @property
    def accumulation(self) -> int:
        """The first update of the iteration has this many batches."""
        return self.updates.accumulation(self.updates.batches_done)

    def updates_in(self, epoch: int) -> int:
        """Count the updates of one epoch. Epochs differ by a step or so, since their rows are packed differently."""
        if epoch == self.dataset.epoch:
            return self.updates.num_updates
        setup = self.playhead.setup
        return Updates(Stream(setup, setup.beginning(epoch, self.playhead.stream.start)), self._size).num_updates


class TrainingBatches(Batches):
    """This loader's length is a whole pass, even after a load. It tells the run when each update starts."""

    def __init__(
        self,
        loader: Loader,
        run: TrainingRun,
        count_updates: Callable[[], int],
        set_accumulation: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__(loader)
        self._run = run
        self._count_updates = count_updates
        self._set_accumulation = set_accumulation

    def __len__(self) -> int:
        return self._run.updates.num_batches

    def __iter__(self) -> Iterator[Batch]:
        run, batches = self._run, iter(self._loader)
        updates = run.updates
        for number in range(updates.batches_done, updates.num_batches):
            accumulation = updates.accumulation(number)
            if number % accumulation == 0:
                run.start_update(self._count_updates())
                if self._set_accumulation:
                    self._set_accumulation(accumulation)
            yield run.data_log.draw(batches)
        next(batches, None)  # which stops its threads
