"""The playhead says where a dataset stands in its stream. The dataset, its loaders and the trainers all use it."""

import atexit
import pickle
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from itertools import chain
from typing import Any

import cloudpickle
from msgspec.structs import replace
from torch.utils.data import get_worker_info

from streampack.batch import Batch, delivery_of, details_of
from streampack.config import Config
from streampack.core import cores
from streampack.delivery import threads
from streampack.delivery.deliver import deliveries
from streampack.delivery.produce import LaneRows
from streampack.delivery.progress import Progress
from streampack.errors import ConfigError, StateError
from streampack.runtime import held, own_code, ranks
from streampack.runtime.batches import delivered_batches
from streampack.runtime.mailbox import Mailbox
from streampack.schedule import state
from streampack.schedule.resume import resumed
from streampack.schedule.setup import Setup
from streampack.schedule.state import State, StateDict
from streampack.schedule.steps import Turn
from streampack.schedule.stream import Stream

# Starts the producers of a stream, and stops them on leaving.
Producing = Callable[[Stream], AbstractContextManager[Iterator[list[LaneRows]]]]

_running: weakref.WeakSet[Generator[Batch]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Close the iterators that a script still holds at exit, before the modules that they need are gone."""
    for batches in list(_running):
        with suppress(ValueError):  # another thread is inside it
            batches.close()


class Playhead:
    """A playhead has two positions: where the next iteration starts, and how far the latest has got."""

    def __init__(self, config: Config) -> None:
        rank, world_size = ranks.find_position(config)
        self._is_inferred = not config.world_size and config.process_group is None
        num_threads = cores.default_threads() if config.threads is None else config.threads
        self._process_group = config.process_group
        self.setup = Setup(config, rank, world_size, num_threads)
        # Workers get a pickled copy of the settings, and need neither of these.
        config.process_group = config.tokenizer = None
        stream = Stream(self.setup, self.setup.beginning())
        self.mailbox = Mailbox(len(stream.schedule.cells))
        self.try_own_code()
        self.start_at(stream)
        self.held = held.hold(stream)
        self._may_warn_of_repeats = config.shuffle and config.split == "train"
        self.setup.tokenizer.prepare_for(min(num_threads, len(stream.schedule.own_cells)))

    def start_at(self, stream: Stream) -> None:
        if not get_worker_info():
            self.mailbox.post(stream.start)
        self._seen = self.mailbox.number
        self.progress = Progress(stream)
        self.turn = stream.start.turn  # in a plain DataLoader's worker
        self._has_finished = False

    @property
    def stream(self) -> Stream:
        """The latest iteration ran this stream, or a load, a seek or a new epoch has set it since."""
        return self.progress.stream

    def next_stream(self) -> Stream:
        """Return the stream of the next iteration. Once a resumed pass has ended, that is the whole pass."""
        start = self.stream.start
        if start.steps_begun and not start.turn and self.mailbox.has_ended:
            return Stream(self.setup, self.setup.beginning(start.epoch, start))
        return self.stream

    def try_own_code(self) -> None:
        """In the parent, note what the user's own code gives now, for workers to compare theirs with."""
        self.mailbox.own_code_results = own_code.results(self.setup)

    def catch_up(self) -> Stream:
        """In a worker, go to where the parent's next iteration starts now."""
        own_code.require_results(self.setup, self.mailbox.own_code_results)
        if self._seen != self.mailbox.number:
            self._seen = self.mailbox.number
            self.progress = Progress(Stream(self.setup, self.mailbox.read()))
        return self.stream

    def forget(self) -> None:
        """Make `catch_up` ask the parent again."""
        self._seen = -1

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise ConfigError(f"set_epoch({epoch}): epochs count from 0")
        if epoch != self.stream.start.epoch:
            self.start_at(Stream(self.setup, self.setup.beginning(int(epoch), self.stream.start)))

    def load(self, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        loaded = state.decode(states)
        if loaded.turn and not get_worker_info():
            raise StateError("this is one DataLoader worker's state: load it through its StatefulDataLoader")
        self.start_at(Stream(self.setup, resumed(self.setup, loaded)))

    def state(self, batch: Batch | None = None) -> State:
        """Return this rank's state after the last batch that it gave, or after `batch`."""
        if batch is not None:
            return delivery_of(batch).state_after(details_of(batch).rows_given)
        if get_worker_info():
            return replace(self.progress.state(), turn=self.turn)
        if self.mailbox.have_workers_run:
            raise StateError(
                "a plain DataLoader's workers have run, and this process cannot know how far. Use "
                "`dataset.loader(num_workers=...)`, or torchdata's StatefulDataLoader and its `state_dict`."
            )
        return self.progress.state()

    def gather(self, own: State) -> StateDict:
        """Merge this rank's state with those of all other ranks."""
        return state.encode(state.decode(self.exchange(state.encode(own))))

    def exchange(self, value: Any) -> list[Any]:
        """Give this rank's JSON value to all ranks, and return those of all."""
        self.confirm_position()
        return ranks.gather(value, self._process_group, self.setup.topology.world_size)

    def confirm_position(self) -> None:
        if self._is_inferred:
            ranks.confirm_position(self.setup.topology.rank, self.setup.topology.world_size)

    def iterate(self, producing: Producing | None = None) -> Iterator[Batch]:
        """Start an iteration, whose rows come from the given producers, or else from this process's threads."""
        self.confirm_position()
        self._warn_if_repeated()
        self._note_if_all_given()
        if (stream := self.next_stream()) is not self.stream:
            self.start_at(stream)
        self.mailbox.have_workers_run = False
        self.progress = Progress(self.stream)
        batches = self._following(producing or partial(threads.running, num_threads=self.setup.topology.threads))
        _running.add(batches)
        return batches

    def _following(self, producing: Producing) -> Generator[Batch]:
        """Give the batches, and follow a load, a seek or a new epoch from the next batch on."""
        stream = None
        while stream is not self.stream:
            stream = self.stream
            self.progress = Progress(stream)
            with closing(self.batches(producing)) as batches, ExitStack() as leaving:
                leaving.callback(self._note_if_all_given)
                for batch in batches:
                    yield batch
                    if stream is not self.stream:
                        break
                else:
                    self._has_finished = True
                    self.mailbox.note_end()

    def _note_if_all_given(self) -> None:
        """End the pass for a loop that took its last batch and never asked for another."""
        if 0 < self.progress.num_batches == self.stream.schedule.num_batches():
            self.mailbox.note_end()

    def batches(self, producing: Producing, turn: Turn | None = None) -> Generator[Batch]:
        batches = self._batches(self.progress, producing, turn)
        _running.add(batches)
        return batches

    def _batches(self, progress: Progress, producing: Producing, turn: Turn | None) -> Generator[Batch]:
        stream = progress.stream
        self.setup.check_batch_sizes(stream.timeline, stream.start.step)
        self.setup.check_phases(stream.start)
        with ExitStack() as running:
            if self.held:
                batches = held.repeated(self.held, stream)
            else:
                produced = progress.watching(running.enter_context(producing(stream)))
                batches = chain.from_iterable(map(delivered_batches, deliveries(stream, produced, turn)))
            for batch in batches:
                details = details_of(batch)
                progress.give(delivery_of(batch), details.rows_given, details.rows.shape)
                if details.repeated is not None:
                    progress.add_repeated(details.sources, details.repeated)
                yield batch

    def _warn_if_repeated(self) -> None:
        if self._has_finished and self._may_warn_of_repeats:
            self._may_warn_of_repeats = False
            message = "this pass repeats the last one, in the same order; call set_epoch() before each pass"
            warnings.warn(message, stacklevel=4)

    def __getstate__(self) -> dict[str, Any]:
        self.confirm_position()  # a spawned worker could not
        self.try_own_code()
        values = {**vars(self), "_process_group": None, "progress": Progress(self.stream)}
        del values["mailbox"]  # only the pickler that starts a worker can share memory
        try:
            # Lambdas and the script's functions go by value, with the present values of the globals that they read.
            return {"mailbox": self.mailbox, "by_value": cloudpickle.dumps(values)}
        except pickle.PicklingError, TypeError, RuntimeError:  # a worker that imports the script may still find them
            return {"mailbox": self.mailbox, **values}

    def __setstate__(self, values: dict[str, Any]) -> None:
        if by_value := values.pop("by_value", None):
            values.update(pickle.loads(by_value))
        vars(self).update(values)
