"""PackedDataset is the public face of a stream."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack, cast

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streampack.batch import Batch, delivery_of, details_of
from streampack.config import keywords, make_config
from streampack.config.file import ConfigFile
from streampack.config.keywords import Settings, Source
from streampack.config.plain import given, plain
from streampack.corpus.filters import Patterns
from streampack.corpus.overlap import split_settings
from streampack.delivery.progress import Stats
from streampack.delivery.seek import first_step, sought
from streampack.errors import ConfigError
from streampack.formats.memory import InMemory
from streampack.inspection import advice
from streampack.inspection.trace import Segment, trace
from streampack.runtime import misuse, plain_dataloader
from streampack.runtime.batches import delivered_batches
from streampack.runtime.loader import Loader, LoaderOptions
from streampack.runtime.playhead import Playhead
from streampack.schedule import state
from streampack.schedule.state import StateDict
from streampack.schedule.stream import Stream
from streampack.tokenize import Tokenizer


class PackedDataset(IterableDataset[Batch]):
    """This dataset gives whole batches from a corpus: shuffled, tokenized, packed, and divided among ranks.

        dataset = PackedDataset("data/corpus", tokenizer="openai-community/gpt2", seq_len=2048, batch_size=8)
        for batch in dataset:
            model(**batch.to(model.device)).loss.backward()

    `source` is a folder, file, URL, glob or brace pattern, or a list of them. A mix is a mapping such as
    {"web": {"path": ..., "weight": 3}, "code": {"path": ...}}.

    Settings:
    """

    def __init__(self, source: Source, **settings: Unpack[Settings]) -> None:
        """Open the sources and plan the stream. Raise ConfigError if a setting is unknown or impossible."""
        _refuse_loader_options(settings)
        self._playhead = Playhead(make_config({"source": source, **settings}))
        advice.log_summary(self._playhead.stream)

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str] | Mapping[str, Any],
        source: Source | None = None,
        **overrides: Unpack[Settings],
    ) -> Self:
        """Make a dataset from a YAML file or a mapping, which the keywords override. `split` picks from `splits`."""
        file = ConfigFile(path)
        settings = split_settings(file, given(plain({**overrides, "source": source})))
        if "source" not in settings:
            raise ConfigError(f"{file.name} names no `source`")
        return cls(**settings)

    @classmethod
    def from_records(cls, records: Any, **settings: Unpack[Settings]) -> Self:
        """Make a dataset from texts, lists of ids or dicts, in a sequence or a datasets, pandas or pyarrow table."""
        return cls(cast(Source, InMemory(records, plain(given(settings).get("text_field", "text")))), **settings)

    @property
    def tokenizer(self) -> Tokenizer:
        """This is the tokenizer as streampack runs it, with `decode(ids)`, `ids(text)` and `size`."""
        return self._playhead.setup.tokenizer

    @property
    def global_batch_size(self) -> int:
        """The next step has this many rows, over all ranks."""
        stream, step = self._playhead.stream, self._playhead.progress.state().step
        while step < stream.schedule.end_step and stream.timeline.is_skipped(step):
            step = stream.timeline.next_change(step, stream.schedule.end_step)
        return stream.timeline.shape(step).global_batch_size

    @property
    def batches_per_step(self) -> int:
        """Each rank gets this many batches in a step, so it is the gradient accumulation to use."""
        topology = self._playhead.setup.topology
        return self.global_batch_size // topology.world_size // topology.batch_size

    @property
    def epoch(self) -> int:
        """The dataset is in this epoch, as `set_epoch` or a loaded state left it."""
        return self._playhead.stream.start.epoch

    def __len__(self) -> int:
        """Count the batches that an iteration will give on this rank."""
        return self._playhead.next_stream().schedule.num_batches()

    def __iter__(self) -> Iterator[Batch]:
        """Give the batches from a loaded state until its pass has ended, or else from the start. Threads read ahead."""
        misuse.refuse_wrong_wrappers(self, sys._getframe(1))
        if worker := get_worker_info():
            return plain_dataloader.in_worker(self._playhead, worker.id, worker.num_workers, worker.seed)
        return self._playhead.iterate()

    def loader(self, num_workers: int = 0, **options: Unpack[LoaderOptions]) -> Loader:
        """Return a loader of the same batches, whose workers help with a slow `transform`. The state stays exact."""
        return Loader(self, self._playhead, num_workers, options)

    def set_epoch(self, epoch: int) -> None:
        """Start from the beginning in another order. The current epoch's number changes nothing."""
        misuse.refuse_wrong_wrappers(self, sys._getframe(1))
        self._playhead.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Start at this step. An endless stream replays the lanes to get there, without building batches."""
        self._playhead.start_at(self._sought(step))

    def _sought(self, step: int) -> Stream:
        return sought(self._playhead.stream, self._playhead.progress.state(), int(step))

    def state_dict(self, batch: Batch | None = None) -> StateDict:
        """Return this rank's state after the last batch that it gave, or after `batch` in a loop that reads ahead."""
        return state.encode(self._playhead.state(batch))

    def gather_state_dict(self, batch: Batch | None = None) -> StateDict:
        """Return all ranks' states as one, which resumes on any topology. Every rank must call this."""
        return self._playhead.gather(self._playhead.state(batch))

    def load_state_dict(self, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Start from one state, or from a list of the ranks' own. Raise StateError if it is another stream's."""
        self._playhead.load(states)

    def at(self, step: int) -> list[Batch]:
        """Return this rank's batches of any step, without moving the position. This is quick in a pass by `epochs`."""
        return [batch for delivery in first_step(self._sought(step)) for batch in delivered_batches(delivery)]

    def trace(self, batch: Batch) -> list[Segment]:
        """Find the file, the record and the text of each segment of a batch."""
        delivery, details = delivery_of(batch), details_of(batch)
        slots = delivery.slots[details.own]
        return trace(Stream(self._playhead.setup, delivery.state_at(batch.step)), slots.tolist())

    def by_source(self) -> dict[str, Self]:
        """Make a dataset for each source of a validation mix, so that each can have its own loss."""
        setup = self._playhead.setup
        config, topology = setup.config, setup.topology
        if not isinstance(config.source, Mapping) or len(setup.sources) == 1:
            return {setup.sources[0].name: self}
        if not config.epochs:
            raise ConfigError("`by_source` is for a pass, such as a mix's validation split")
        settings: Any = {name: getattr(config, name) for name in Settings.__annotations__}
        settings.update(tokenizer=setup.tokenizer, rank=topology.rank, world_size=topology.world_size)
        entries = {str(name): {**entry, "weight": 1, "epochs": None} for name, entry in config.source.items()}
        timeline, found = self._playhead.stream.timeline, {}
        for source in setup.sources:
            filters = timeline.filters(0, source.name)
            exclude = sorted(Patterns(filters.exclude).files(one.name for one in source.units.inputs))
            settings["phases"] = (
                [{"step": 0, "exclude": exclude, "where": filters.where}] if exclude or filters.where else []
            )
            found[source.name] = type(self)({source.name: entries[source.name]}, **settings)
        return {name: found[name] for name in entries}

    def stats(self) -> Stats:
        """Return this rank's counts since the iteration began, in all and for each source."""
        return self._playhead.progress.stats()


def _refuse_loader_options(settings: Mapping[str, Any]) -> None:
    for name in inspect.signature(DataLoader.__init__).parameters:
        if name in settings and name not in Settings.__annotations__:
            raise ConfigError(
                f"`{name}` is an argument of a DataLoader, and not a setting. The dataset orders and collates its "
                "own batches; for workers or pinned memory, use `dataset.loader(num_workers=..., pin_memory=...)`."
            )


PackedDataset.__doc__ = f"{(PackedDataset.__doc__ or '').rstrip()}\n{keywords.described()}\n"
PackedDataset.__init__.__signature__ = keywords.signature()  # type: ignore[attr-defined]


def playhead_of(dataset: PackedDataset) -> Playhead:
    """Return a dataset's playhead, for the commands and integrations, which need more than a user does."""
    return dataset._playhead
