"""This module serves every trainer that counts its own batches and epochs.

The dataset's position is the truth. A trainer's counters are set from it, never the other way round,
so update n sees the stream's n-th step whatever stopped or resumed the run.
"""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

from streampack.batch import Batch
from streampack.dataset import PackedDataset, playhead_of
from streampack.errors import ConfigError, StateError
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
        if any(phase.global_batch_size for phase in config.phases):
            raise ConfigError("this trainer's accumulation is fixed, so no phase may change `global_batch_size`")
        self.begin()

    def is_trained_on_once(self, asks_for_epochs: bool) -> bool:
        """Tell whether the dataset's own settings, and not the trainer's epochs, say how long the run is."""
        return self._epochs is None or (self._epochs > 1 and not asks_for_epochs)

    def begin(self) -> None:
        """Start the run from where the dataset stood when the trainer got it."""
        dataset, asked = self.dataset, self._asked_accumulation
        self.playhead.start_at(self._beginning)
        if asked > 1 and asked % dataset.batches_per_step:
            raise ConfigError(
                f"the trainer accumulates {asked} batches, and a global batch is {dataset.batches_per_step} on "
                "each rank. Leave the trainer's accumulation out: `global_batch_size` sets it."
            )
        self.accumulation = max(asked, dataset.batches_per_step)
        self._update = None

    def load(self, saved: dict[str, Any]) -> None:
        """Resume from what `save` returned, with as many rows in each update as before."""
        self.dataset.load_state_dict(saved["data"])
        if saved["rows_per_update"] % self.dataset.global_batch_size:
            raise StateError(f"this trainer must resume with its {saved['rows_per_update']} rows in each update")
        self.accumulation = int(saved["rows_per_update"]) // self._rows_per_batch
        self._update = None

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
        data = self.playhead.gather(self._own_state(num_updates))
        return {"data": data, "rows_per_update": self.accumulation * self._rows_per_batch}

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.dataset.epoch:
            self.dataset.set_epoch(epoch)
            self._update = None

    @property
    def batches_done(self) -> int:
        """This many batches of the current pass are done, counting only whole updates."""
        schedule = self.playhead.stream.schedule
        done = schedule.num_batches(from_beginning=True) - schedule.num_batches()
        return done - done % self.accumulation

    @property
    def batches_in_pass(self) -> int:
        return self.batches_done + len(self.dataset)

    def updates_in(self, epoch: int) -> int:
        """Count the updates of one epoch. Epochs differ by a step or so, since their rows are packed differently."""
        setup, start = self.playhead.setup, self.playhead.stream.start
        if epoch == self.dataset.epoch:
            num_batches = self.batches_in_pass
        else:
            num_batches = Stream(setup, setup.beginning(epoch, start)).schedule.num_batches()
        return ceil(num_batches / self.accumulation)


class TrainingBatches(Batches):
    """This loader's length is a whole pass, even after a load. It tells the run when each update starts."""

    def __init__(self, loader: Loader, run: TrainingRun, count_updates: Callable[[], int]) -> None:
        super().__init__(loader)
        self._run = run
        self._count_updates = count_updates

    def __len__(self) -> int:
        return self._run.batches_in_pass

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._loader)
        for number in range(len(self._loader)):
            if number % self._run.accumulation == 0:
                self._run.start_update(self._count_updates())
            yield next(batches)
        next(batches, None)  # which stops its threads
