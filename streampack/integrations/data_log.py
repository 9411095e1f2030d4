"""Sum up what a trainer has been given, as figures to log beside its loss."""

from collections import Counter
from collections.abc import Iterator
from time import perf_counter

from streampack.batch import Batch
from streampack.delivery.progress import Progress
from streampack.runtime.playhead import Playhead


class DataLog:
    """A data log counts each source's tokens, the padding and the waiting, from one report to the next."""

    def __init__(self, playhead: Playhead) -> None:
        self._playhead = playhead
        self._progress: Progress | None = None  # of the latest pass
        self._counted = Counter[str | None]()  # of that pass's tokens: by source, with padding under None
        self._tokens = Counter[str | None]()  # likewise, since the last report
        self._epochs: dict[str, int] = {}
        self._wait_seconds = 0.0

    def draw(self, batches: Iterator[Batch]) -> Batch:
        """Take the next batch, and note how long that took."""
        began = perf_counter()
        batch = next(batches)
        self._wait_seconds += perf_counter() - began
        if self._progress is not self._playhead.progress:  # each pass counts from 0
            self._catch_up()
            self._progress, self._counted = self._playhead.progress, Counter()
        return batch

    def _catch_up(self) -> None:
        if self._progress is None:
            return
        stats, stream = self._progress.stats(), self._progress.stream
        counted = Counter[str | None]({None: stats["padding_tokens"]})
        epochs_before = stream.start.epoch * (stream.setup.config.epochs or 0)
        for name, source in stats["sources"].items():
            counted[name] = source["tokens"]
            self._epochs[name] = epochs_before + source["epochs"]
        self._tokens += counted - self._counted
        self._counted = counted

    def report(self) -> dict[str, float]:
        """Return the figures of all ranks together since the last report. Every rank must call this."""
        self._catch_up()
        ranks = self._playhead.exchange([list(self._tokens.items()), self._epochs, self._wait_seconds])
        self._tokens, self._wait_seconds = Counter(), 0.0
        all_tokens, all_epochs, all_waits = zip(*ranks, strict=True)
        tokens = sum((Counter(dict(own)) for own in all_tokens), Counter[str | None]())
        figures = {"data/padding": tokens[None] / max(1, tokens.total()), "data/wait_seconds": max(all_waits)}
        num_real = max(1, tokens.total() - tokens[None])
        for name in self._epochs:
            figures[f"data/share/{name}"] = tokens[name] / num_real
            figures[f"data/epochs/{name}"] = float(max(own[name] for own in all_epochs))
        return figures
