"""Synthetic batches that stay on a device, to time a trainer with no loader in its way."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import ceil

from streampack.batch import Batch, delivered_batches
from streampack.errors import ConfigError
from streampack.formats.memory import Synthetic
from streampack.stream import background
from streampack.stream.deliver import Delivery, Progress
from streampack.stream.schedule import Schedule


def hold(schedule: Schedule) -> list[Batch] | None:
    """The first steps, as many as the documents fill, if the source asks for them to be held."""
    setup, config = schedule.setup, schedule.setup.config
    inputs = [source.units.inputs[0] for source in setup.sources]
    asking = [found.options for found in inputs if isinstance(found, Synthetic) and found.options.device]
    if not asking:
        return None
    if len(inputs) > 1 or config.phases:
        raise ConfigError("synthetic://: `device` repeats a few steps, so it cannot be mixed or have phases")
    options, size = asking[0], schedule.timeline.span(0).global_batch_size
    num_steps = ceil(options.documents * options.length / (size * config.seq_len))
    with background.running(schedule, 0) as parts:
        batches = (batch for delivery in Progress(schedule).deliveries(parts) for batch in delivered_batches(delivery))
        first = islice(batches, num_steps * size // setup.world_size // config.batch_size)
        return [batch.to(str(options.device)) for batch in first]


def repeated(held: list[Batch], schedule: Schedule) -> Iterator[Batch]:
    """The schedule runs as ever, so states stay true, but no lane is read."""
    setup, size = schedule.setup, schedule.setup.config.batch_size
    for draw in schedule.draws():
        steps, slots = draw.own_slots()
        per_rank = draw.span.global_batch_size // setup.world_size
        for first in range(0, len(steps), size):
            step, own = int(steps[first]), slice(first, first + size)
            batch = Batch(original := held[(step * per_rank + int(slots[first]) % per_rank) // size % len(held)])
            delivery, stop = original.origin
            rows, sources = delivery.rows[stop - size : stop], original.details.sources
            delivery = Delivery(schedule, draw, rows, sources, steps[own], slots[own], schedule.first_places, {})
            batch._details = replace(original.details, step=step, origin=(delivery, size))
            yield batch
