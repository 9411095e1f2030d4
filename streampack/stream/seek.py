"""Move to another step. A counted pass jumps there; endless lanes are replayed, without building a row."""

from copy import copy

from msgspec.structs import replace

from streampack.errors import StateError
from streampack.storage import Reader
from streampack.stream import background
from streampack.stream.count import Bar
from streampack.stream.deliver import Delivery, Progress
from streampack.stream.lane import Place
from streampack.stream.schedule import Schedule
from streampack.stream.state import State


def sought(schedule: Schedule, known: State, step: int) -> Schedule:
    """`known` is the furthest state at hand, which saves replaying from the start."""
    setup = schedule.setup
    if not 0 <= step <= schedule.end_step:
        raise StateError(f"there is no step {step:,}: the stream has {schedule.end_step:,} steps")
    if schedule.finite:
        return Schedule(setup, schedule.state_at(step, 0, schedule.finite.ticks(step), {}))
    known = next((state for state in (known, schedule.start) if state.step <= step), None) or _rewound(schedule)
    schedule = Schedule(setup, known)
    ticks = schedule.first_ticks
    for draw in schedule.draws(skip_until=step) if step else ():
        ticks = draw.ticks + draw.rows_per_cell() * schedule.stride
    cells = schedule.own_cells
    total = sum(int(ticks[cell]) - schedule.first_places[cell].tick for cell in cells)
    with setup.reader() as reader, Bar(f"replaying to step {step:,}", total, "") as bar:
        places = reader.map(lambda cell: _replay(schedule, cell, int(ticks[cell]), reader, bar), cells, setup.threads)
    return Schedule(setup, schedule.state_at(step, 0, ticks, dict(zip(cells, places, strict=True))))


def first_step(schedule: Schedule) -> list[Delivery]:
    """The rows of the step at which a schedule starts."""
    step, setup = schedule.start.step, schedule.setup
    if step >= schedule.end_step or schedule.timeline.is_skipped(step):
        raise StateError(f"step {step:,} is in `skip_steps`, or past the last of the stream's {schedule.end_step:,}")
    one = copy(schedule)
    one.end_step = step + 1
    with background.running(one, setup.threads) as parts:
        return list(Progress(one).deliveries(parts))


def _rewound(schedule: Schedule) -> State:
    start = schedule.start
    sources = {name: replace(source, cursors=None) for name, source in start.sources.items()}
    first = replace(start, step=0, rows=0, spans=start.spans[:1], sources=sources)
    if len(sources) > 1 or schedule.setup.timeline(first).spans != schedule.timeline.spans:
        raise StateError(
            f"cannot seek back from step {start.step:,}: the weights or the batch's shape may have been "
            "others before it. Load an earlier state, or seek in a new dataset."
        )
    return first


def _replay(schedule: Schedule, cell: int, tick: int, reader: Reader, bar: Bar) -> Place:
    (source, lane), place = schedule.lane_of(cell), schedule.first_places[cell]
    if place.tick >= tick:
        return place
    for found in schedule.lanes[source].slices(lane, place, reader):
        bar.update(min(found.stop, tick) - found.place.tick)
        if found.stop >= tick:
            return found.place
    raise AssertionError("a lane that is replayed has no end")
