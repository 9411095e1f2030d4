"""Keep synthetic batches on a device, to time a trainer with no loader in its way."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from math import ceil

from streampack.batch import Batch, delivery_of, details_of, with_details
from streampack.core.rows import FlaggedRows
from streampack.delivery import threads
from streampack.delivery.deliver import Delivery, deliveries, row_keys
from streampack.errors import ConfigError
from streampack.runtime.batches import delivered_batches
from streampack.schedule.stream import Stream

_BYTES_PER_ID = 4


def hold(stream: Stream) -> list[Batch] | None:
    """Put as many steps as the documents fill on the source's device, or return None if it names no device."""
    inputs = [source.units.inputs[0] for source in stream.setup.sources]
    if not any(input_.device for input_ in inputs):
        return None
    if len(inputs) > 1 or stream.timeline.phases:
        raise ConfigError("synthetic://: `device` repeats a few steps, so it cannot be mixed or have phases")
    (input_,) = inputs
    shape = stream.timeline.shape(0)
    num_steps = ceil(input_.text_bytes / _BYTES_PER_ID / (shape.global_batch_size * shape.seq_len))
    num_batches = num_steps * stream.rows_per_rank(0) // stream.topology.batch_size
    with threads.running(stream, 0) as produced:
        batches = chain.from_iterable(map(delivered_batches, deliveries(stream, produced)))
        return [batch.to(str(input_.device)) for batch in islice(batches, num_batches)]


def repeated(held: list[Batch], stream: Stream) -> Iterator[Batch]:
    """Give the held batches over and over. The schedule runs as ever, so states stay true, but no lane is read."""
    size = stream.topology.batch_size
    for plan in stream.schedule.plans():
        steps, slots = plan.own_slots()
        per_rank = stream.rows_per_rank(plan.step)
        for first in range(0, len(steps), size):
            own = slice(first, first + size)
            step = int(steps[first])
            rows_before = step * per_rank + int(slots[first]) % per_rank
            original = held[rows_before // size % len(held)]
            details = details_of(original)
            tokens = delivery_of(original).rows.tokens[details.own]
            rows = FlaggedRows(tokens, partial(row_keys, stream, steps[own], slots[own]))
            delivery = Delivery(stream, plan, rows, details.sources, steps[own], slots[own], stream.first_starts, {})
            yield with_details(original, replace(details, step=step, delivery=delivery, rows_given=size))
