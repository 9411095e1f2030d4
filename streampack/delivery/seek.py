"""Move to another step. A counted pass jumps there; endless lanes are replayed, without building a row."""

from copy import copy
from dataclasses import replace as replace_field

from msgspec.structs import replace

from streampack.delivery import threads
from streampack.delivery.deliver import Delivery, deliveries
from streampack.errors import StateError
from streampack.lanes.count import Bar
from streampack.lanes.cursor import Change, SliceStart
from streampack.schedule.state import State
from streampack.schedule.stream import Stream
from streampack.schedule.windows import cursor_step
from streampack.storage import Reader


def sought(stream: Stream, latest: State, step: int) -> Stream:
    """Return the stream that starts at `step`. An endless one is replayed from `latest`, if that is no later."""
    setup, end_step = stream.setup, stream.schedule.end_step
    if not 0 <= step <= end_step:
        raise StateError(f"there is no step {step:,}: the stream has {end_step:,} steps")
    if stream.finite:
        ticks = stream.finite.ticks(cursor_step(stream.timeline, step))
        return Stream(setup, stream.state_at(step, 0, ticks, {}))
    earlier = [state for state in (latest, stream.start) if state.step <= step]
    return _replayed(Stream(setup, earlier[0] if earlier else _rewound(stream)), step)


def first_step(stream: Stream) -> list[Delivery]:
    """Read the rows of the step at which a stream starts."""
    step, end_step = stream.start.step, stream.schedule.end_step
    if step >= end_step or stream.timeline.is_skipped(step):
        raise StateError(f"step {step:,} is in `skip_steps`, or past the last of the stream's {end_step:,}")
    stream.setup.check_batch_sizes(stream.timeline, step)
    one_step = copy(stream)
    one_step.schedule = replace_field(stream.schedule, end_step=step + 1)
    with threads.running(one_step, stream.topology.threads) as produced:
        return list(deliveries(one_step, produced))


def _rewound(stream: Stream) -> State:
    start = stream.start
    sources = {name: replace(source, cursors=None) for name, source in start.sources.items()}
    first = replace(start, step=0, rows=0, window=None, shapes=start.shapes[:1], sources=sources)
    if len(sources) > 1 or stream.setup.timeline(first).shapes != stream.timeline.shapes:
        raise StateError(
            f"cannot seek back from step {start.step:,}: the weights or the batch's shape may have been "
            "others before it. Load an earlier state, or seek in a new dataset."
        )
    return first


def _replayed(stream: Stream, step: int) -> Stream:
    setup, cells = stream.setup, stream.schedule.own_cells
    ticks, plan = stream.schedule.first_ticks, None
    standing_step = cursor_step(stream.timeline, step)
    for plan in replace_field(stream.schedule, end_step=step).plans():
        ticks = plan.ticks_at(min(plan.stop_step, standing_step))
    total = sum(int(ticks[cell]) - stream.first_starts[cell].tick for cell in cells)
    with setup.reader() as reader, Bar(f"replaying to step {step:,}", total, "") as bar:

        def replay(cell: int) -> SliceStart:
            return _slice_before(stream, cell, int(ticks[cell]), stream.changes(cell, plan), reader, bar)

        starts = reader.map(replay, cells, setup.topology.threads)
    return Stream(setup, stream.state_at(step, 0, ticks, dict(zip(cells, starts, strict=True)), plan))


def _slice_before(
    stream: Stream, cell: int, tick: int, changes: tuple[Change, ...], reader: Reader, bar: Bar
) -> SliceStart:
    source, lane = stream.schedule.cells.lane_of(cell)
    start = stream.first_starts[cell]
    standing = int(stream.schedule.first_ticks[cell])
    if standing >= tick:
        return start
    for found in stream.lanes[source].slices(lane, start, reader, changes, standing):
        bar.update(min(found.stop, tick) - found.start.tick)
        if found.stop >= tick:
            return found.start
    raise AssertionError("a lane that is replayed has no end")
