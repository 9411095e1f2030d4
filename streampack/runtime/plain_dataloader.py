"""Run a dataset inside the workers of a plain DataLoader, or of torchdata's StatefulDataLoader.

Such a loader takes a whole batch from each worker in turn. So each worker plans the whole rank's
stream and builds only its turn's batches, and workers that would repeat another's lanes stay idle.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from streampack.batch import Batch
from streampack.delivery import threads
from streampack.delivery.progress import Progress
from streampack.errors import ConfigError, StateError
from streampack.runtime.playhead import Playhead
from streampack.schedule.steps import Turn
from streampack.schedule.stream import Stream


def in_worker(playhead: Playhead, worker: int, num_workers: int, seed: int) -> Iterator[Batch]:
    playhead.confirm_position()
    playhead.mailbox.require_shared()
    if playhead.held:
        raise ConfigError("batches that are held on a device need no DataLoader workers: set num_workers=0")
    playhead.catch_up()
    stream = playhead.next_stream()
    playhead.mailbox.have_workers_run = True
    turn = stream.start.turn or Turn(worker, _useful_workers(stream, num_workers))
    playhead.progress = Progress(stream)
    playhead.turn = turn
    if stream.start.turn:  # a state that StatefulDataLoader gave this worker serves one iteration
        playhead.forget()
    # The workers of one iteration have consecutive seeds, which tells them from those of an earlier one.
    note_end = partial(playhead.mailbox.note_end, worker, num_workers, seed - worker)
    return _own_batches(playhead, turn, playhead.mailbox.number, note_end)


def _own_batches(playhead: Playhead, turn: Turn, mailbox_number: int, note_end: Callable[[], None]) -> Iterator[Batch]:
    if turn.place < turn.period:
        producing = partial(threads.running, num_threads=min(1, playhead.setup.topology.threads), turn=turn)
        with closing(playhead.batches(producing, turn)) as batches:
            for batch in batches:
                if playhead.mailbox.number != mailbox_number:
                    raise StateError("the position changed while a DataLoader's workers ran: call iter() again")
                playhead.turn = Turn(turn.period - 1, turn.period)  # every other worker comes before its next
                yield batch
    if playhead.mailbox.number == mailbox_number:
        note_end()


def _useful_workers(stream: Stream, num_workers: int) -> int:
    """Find the most workers that can take batches in turn without two of them running one lane."""
    return next(count for count in range(num_workers, 0, -1) if not _share_a_lane(stream, count))


def _share_a_lane(stream: Stream, num_workers: int) -> bool:
    cells, topology = stream.schedule.cells, stream.topology
    per_step = stream.rows_per_rank(stream.start.step) // topology.batch_size
    shares = [cells.of_share(topology.rank * per_step + own, per_step * topology.world_size) for own in range(per_step)]
    period = int(np.lcm.reduce(cells.depths))  # the steps after which the same lanes come again
    owners: dict[int, int] = {}
    for batch in range(per_step * period * num_workers):
        step, share = divmod(batch, per_step)
        worker = batch % num_workers
        for cell in shares[share]:
            source, lane = cells.lane_of(cell)
            is_read = lane % cells.depths[source] == step % cells.depths[source]
            if is_read and owners.setdefault(cell, worker) != worker:
                return True
    return False
