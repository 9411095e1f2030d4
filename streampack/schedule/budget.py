"""Work out the weights that follow from the sources' sizes, and how often the run will go through each source."""

from streampack.corpus.filters import NO_FILTERS, Filters
from streampack.errors import ConfigError
from streampack.lanes.sample import CAREFUL_BYTES, QUICK_BYTES, Size, size_of
from streampack.lanes.source import Source
from streampack.storage import Reader

_CLEAR_EXCESS = 1.2  # beyond the error of a sample
_SAMPLING_THREADS = 4


class Sizes:
    """This estimates the sources' sizes, and samples each only once, when it is first needed.

    `filters` are each source's at step 0. Later ones do not count, since a phase changes nothing before its step.
    """

    def __init__(self, filters: dict[str, Filters]) -> None:
        self._filters = filters
        self._found: dict[tuple[str, int, bool], Size] = {}

    def of(self, sources: list[Source], num_bytes: int, reader: Reader, *, filtered: bool = True) -> list[Size]:
        def one(source: Source) -> Size:
            filters = self._filters[source.name] if filtered else NO_FILTERS
            key = source.name, num_bytes, filters == NO_FILTERS
            if key not in self._found:
                with reader.sibling() as own:  # a sample counts its reader's bytes
                    self._found[key] = size_of(source, filters, num_bytes, own)
            return self._found[key]

        return reader.map(one, sources, _SAMPLING_THREADS)


def first_weights(
    sources: list[Source], temperature: float | None, budget: int | None, sizes: Sizes, reader: Reader
) -> dict[str, float]:
    """Weigh the sources before any phase. With no `budget`, all have `epochs`, and the weights are their tokens."""
    weights = {source.name: source.config.weight for source in sources}
    counted = [source for source in sources if source.config.epochs]
    others = [source for source in sources if not source.config.epochs]
    if temperature:
        found = sizes.of(others, QUICK_BYTES, reader, filtered=False)  # on which saved states' mixes depend
        in_use = [size.tokens for source, size in zip(others, found, strict=True) if source.config.weight]
        largest = max(in_use, default=1)
        for source, size in zip(others, found, strict=True):
            # Rounded, since a power's last digits differ between machines.
            weights[source.name] *= float(f"{(size.tokens / largest) ** (1 / temperature):.6g}")
    for source, size in zip(counted, sizes.of(counted, CAREFUL_BYTES, reader), strict=True):
        weights[source.name] = size.tokens * (source.config.epochs or 0)
    if not counted or not others or budget is None:
        return weights
    rest = budget - sum(weights[source.name] for source in counted)
    if rest <= 0:
        names = [source.name for source in counted]
        raise ConfigError(
            f"the `epochs` of {names} take over the {budget:,} tokens of the run: lower them, or train longer"
        )
    total = sum(weights[source.name] for source in others) or 1
    return weights | {source.name: weights[source.name] / total * rest for source in others}


def refuse_excess(sources: list[Source], planned: dict[str, float], sizes: Sizes, reader: Reader) -> None:
    """Raise ConfigError if the tokens that are planned for a source clearly exceed its `max_epochs`."""

    def excessive(suspects: list[Source], num_bytes: int) -> list[tuple[Source, float]]:
        found = zip(suspects, sizes.of(suspects, num_bytes, reader), strict=True)
        epochs = [(source, planned[source.name] / size.tokens) for source, size in found if size.is_sampled]
        return [(source, own) for source, own in epochs if own > _CLEAR_EXCESS * (source.config.max_epochs or 0)]

    limited = [source for source in sources if source.config.max_epochs]
    suspects = [source for source, _ in excessive(limited, QUICK_BYTES)]
    for source, epochs in excessive(suspects, CAREFUL_BYTES):
        raise ConfigError(
            f"the run would go through source {source.name!r} about {epochs:,.1f} times, and its max_epochs is "
            f"{source.config.max_epochs}. Lower its weight, end sooner, or allow more."
        )
