"""PackedDataset: the public face of a stream. It holds where the next iteration starts, and little else."""

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from streampack import advice, cores, held, misuse, ranks
from streampack.batch import Batch, delivered_batches
from streampack.config import make_config, sources_of
from streampack.config_file import ConfigFile
from streampack.corpus.overlap import refuse_overlap
from streampack.errors import ConfigError, StateError
from streampack.formats.memory import InMemory
from streampack.inspection.trace import Segment, trace
from streampack.loader import Loader
from streampack.mailbox import Mailbox
from streampack.stream import background, state
from streampack.stream.deliver import Progress
from streampack.stream.produce import Part
from streampack.stream.resume import resumed
from streampack.stream.schedule import Schedule
from streampack.stream.seek import first_step, sought
from streampack.stream.setup import Setup
from streampack.stream.state import State

StateDict = dict[str, Any]
Producing = Callable[[], AbstractContextManager[Iterator[list[Part]]]]

_running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()


def _closing(batches: Generator[Batch, None, None]) -> AbstractContextManager[Iterator[Batch]]:
    _running.add(batches)
    return closing(batches)


@atexit.register
def _close_all() -> None:
    """An iterator that a script still holds would be closed later, when the modules that it needs are gone."""
    for batches in list(_running):
        with suppress(ValueError):  # another thread is inside it
            batches.close()


class PackedDataset(IterableDataset[Batch]):
    """Whole batches from a corpus. docs/settings.md lists the settings."""

    _turns: tuple[int, int] | None  # in a DataLoader worker: which of how many micro-batches is its next

    def __init__(self, source: Any, **settings: Any) -> None:
        config = make_config({"source": source, **settings})
        rank, world_size = ranks.find_position(config)
        self._is_inferred = not config.world_size and config.process_group is None
        threads = cores.default_threads() if config.threads is None else config.threads
        # Workers get a pickled copy of the dataset, and need neither of these.
        self._process_group, config.process_group = config.process_group, None
        self._setup = Setup(config, rank, world_size, threads)
        config.tokenizer = None
        self._progress = Progress(Schedule(self._setup, self._setup.beginning()))
        self._mailbox = Mailbox((1 << 20) + 64 * self._schedule.num_cells)
        self._start_at(self._schedule)
        self._has_warned, self._held = False, held.hold(self._schedule)
        self.tokenizer.prepare_for(min(threads, len(self._schedule.own_cells)))
        advice.log_summary(self._schedule)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        file = ConfigFile(path)
        settings = file.settings(overrides)
        if "source" not in settings:
            raise ConfigError(f"{path} names no `source`")
        if training := file.training_settings(overrides):
            refuse_overlap(sources_of(training), sources_of(settings))
        return cls(**settings)

    @classmethod
    def from_records(cls, records: Sequence[Any], **settings: Any) -> Self:
        """From texts, lists of ids or dicts, in a sequence or a `datasets.Dataset`."""
        return cls(InMemory(records, settings.get("text_field", "text")), **settings)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer as streampack runs it: it has `decode(ids)` and `size`."""
        return self._setup.recipe.tokenizer

    @property
    def global_batch_size(self) -> int:
        """Of the next step."""
        return self._schedule.timeline.span(self._progress.state().step).global_batch_size

    @property
    def epoch(self) -> int:
        """As `set_epoch` or a loaded state left it."""
        return self._schedule.start.epoch

    @property
    def batches_per_step(self) -> int:
        """On this rank: the gradient accumulation that makes an optimizer step of a global batch."""
        return self.global_batch_size // self._setup.world_size // self._setup.config.batch_size

    def loader(self, num_workers: int = 0, **options: Any) -> Loader:
        """The same batches, made by worker processes. The options are those of a DataLoader."""
        if num_workers > 0:
            self._mailbox.require_shared()
        return Loader(self, num_workers, **options)

    def __len__(self) -> int:
        """The batches that `iter` will give on this rank."""
        return self._schedule.num_batches()

    def __iter__(self) -> Iterator[Batch]:
        misuse.refuse_wrong_wrappers(self, sys._getframe(1))
        if worker := get_worker_info():
            return self._in_worker(worker.id, worker.num_workers)
        return self.iterate(lambda: background.running(self._schedule, self._setup.threads))

    def iterate(self, producing: Producing) -> Iterator[Batch]:
        """Batches from the given producers. A load, a seek or a new epoch takes effect at the next batch."""
        self._confirm_position()
        self._warn_if_repeated()
        self._mailbox.have_workers_run = False
        self._progress = Progress(self._schedule)
        return self._following(producing)

    def _following(self, producing: Producing) -> Iterator[Batch]:
        schedule = None
        while schedule is not self._schedule:
            schedule = self._schedule
            self._progress = progress = Progress(schedule)
            with _closing(self._batches(progress, producing)) as batches:
                for batch in batches:
                    yield batch
                    if schedule is not self._schedule:
                        break
                else:
                    self._has_finished = True

    def _in_worker(self, worker: int, num_workers: int) -> Iterator[Batch]:
        """Under a plain DataLoader, workers take the micro-batches in turn."""
        self._confirm_position()
        self._mailbox.require_shared()
        if self._held:
            raise ConfigError("batches that are held on a device need no DataLoader workers: set num_workers=0")
        schedule, number = self.current_schedule(), self._mailbox.number
        self._mailbox.have_workers_run = True
        turn, num_turns = schedule.start.turn or (worker, schedule.useful_workers(num_workers))
        self._progress, self._turns = Progress(schedule), (turn, num_turns)
        if schedule.start.turn:
            self._seen = -1  # a state that StatefulDataLoader gave this worker serves one iteration

        def batches(progress: Progress) -> Iterator[Batch]:
            producing = partial(background.running, schedule, min(1, self._setup.threads), turn, num_turns)
            with _closing(self._batches(progress, producing, turn, num_turns)) as own:
                for batch in own:
                    if self._mailbox.number != number:
                        raise StateError("the position changed while a DataLoader's workers ran: call iter() again")
                    self._turns = num_turns - 1, num_turns
                    yield batch

        return batches(self._progress) if turn < num_turns else iter(())

    def _batches(
        self, progress: Progress, producing: Producing, turn: int = 0, num_turns: int = 1
    ) -> Generator[Batch, None, None]:
        with ExitStack() as running:
            if self._held:
                batches = held.repeated(self._held, progress.schedule)
            else:
                deliveries = progress.deliveries(running.enter_context(producing()), turn, num_turns)
                batches = chain.from_iterable(map(delivered_batches, deliveries))
            for batch in batches:
                progress.give(*batch.origin, batch.details.rows.shape)
                yield batch

    def current_schedule(self) -> Schedule:
        """That of the next iteration. In a worker, it is the one that the parent has now."""
        if self._seen != self._mailbox.number:
            self._seen, start = self._mailbox.number, self._mailbox.read()
            self._progress = Progress(Schedule(self._setup, start))
        return self._schedule

    @property
    def _schedule(self) -> Schedule:
        return self._progress.schedule

    def _start_at(self, schedule: Schedule) -> None:
        if not get_worker_info():
            self._mailbox.post(schedule.start)
        self._progress, self._seen = Progress(schedule), self._mailbox.number
        self._turns, self._has_finished = schedule.start.turn, False

    def _confirm_position(self) -> None:
        if self._is_inferred:
            ranks.confirm_position(self._setup.rank, self._setup.world_size)

    def _warn_if_repeated(self) -> None:
        config = self._setup.config
        if self._has_finished and config.shuffle and config.split == "train" and not self._has_warned:
            self._has_warned = True
            message = "this pass repeats the last one, in the same order; call set_epoch() before each pass"
            warnings.warn(message, stacklevel=4)

    def set_epoch(self, epoch: int) -> None:
        """Start from the beginning in another order. The current epoch's number changes nothing."""
        misuse.refuse_wrong_wrappers(self, sys._getframe(1))
        if epoch < 0:
            raise ConfigError(f"set_epoch({epoch}): epochs count from 0")
        if epoch != self._schedule.start.epoch:
            self._start_at(Schedule(self._setup, self._setup.beginning(int(epoch), self._schedule.start)))

    def seek(self, step: int) -> None:
        """Start at this step. An endless stream replays the lanes to get there, without building batches."""
        self._start_at(sought(self._schedule, self._progress.state(), int(step)))

    def state_dict(self, batch: Batch | None = None) -> StateDict:
        """This rank's state after the last batch that it gave, or after `batch`."""
        if batch is not None:
            delivery, num_rows = batch.origin
            return state.encode(delivery.state_after(num_rows))
        if get_worker_info():
            return state.encode(msgspec.structs.replace(self._progress.state(), turn=self._turns))
        if self._mailbox.have_workers_run:
            raise StateError(
                "a plain DataLoader's workers have run, and this process cannot know how far. Use "
                "`dataset.loader(num_workers=...)`, or torchdata's StatefulDataLoader and its `state_dict`."
            )
        return state.encode(self._progress.state())

    def gather_state_dict(self, batch: Batch | None = None) -> StateDict:
        """All ranks' states as one, which resumes on any topology. Every rank must call it."""
        return self.gathered(self.state_dict(batch))

    def gathered(self, own: StateDict) -> StateDict:
        self._confirm_position()
        return state.encode(state.decode(ranks.gather(own, self._process_group, self._setup.world_size)))

    def load_state_dict(self, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Start from one state, or from a list of the ranks' own."""
        loaded: State = state.decode(states)
        if loaded.turn and not get_worker_info():
            raise StateError("this is one DataLoader worker's state: load it through its StatefulDataLoader")
        self._start_at(Schedule(self._setup, resumed(self._setup, loaded)))

    def at(self, step: int) -> list[Batch]:
        """This rank's batches of any step, without moving the position. Quick in a counted pass."""
        schedule = sought(self._schedule, self._progress.state(), step)
        return [batch for delivery in first_step(schedule) for batch in delivered_batches(delivery)]

    def trace(self, batch: Batch) -> list[Segment]:
        """Where each segment of a batch came from."""
        delivery, stop = batch.origin
        schedule = Schedule(self._setup, delivery.state_at(batch.step))
        return trace(schedule, delivery.slots[stop - len(batch.details.rows) : stop].tolist())

    def stats(self) -> dict[str, Any]:
        """Counts for this rank since `iter`, in all and for each source."""
        return self._progress.stats()

    def __getstate__(self) -> dict[str, Any]:
        self._confirm_position()  # a spawned worker could not
        return {**vars(self), "_process_group": None, "_progress": Progress(self._schedule)}
