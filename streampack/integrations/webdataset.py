"""Pack the samples of a `webdataset` pipeline, or of any iterable, into batches.

The stage keeps two promises: each token that comes in goes out once, and `model(**batch)` is right. The
order, the split among ranks and workers, and resuming are the pipeline's, and ranks may end unevenly.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from streampack.batch import Batch
from streampack.config import make_config
from streampack.config.schema import LONE_SOURCE
from streampack.core import keyed
from streampack.core.records import BadRecord, guess_filled_nulls, without_nulls
from streampack.core.rows import FlaggedRows
from streampack.core.tokens import divide_up
from streampack.delivery.deliver import EMPTY
from streampack.errors import ConfigError, DataError
from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Slice
from streampack.lanes.open_lane import OpenLane
from streampack.lanes.recipe import Recipe, tokenizer_of
from streampack.packing.base import PackContext, TooLong
from streampack.runtime import ranks
from streampack.runtime.batches import build_batches

_SETTINGS = (
    "tokenizer",
    "seq_len",
    "batch_size",
    "packing",
    "objective",
    "bos",
    "eos",
    "pad",
    "text_field",
    "seed",
    "special_tokens",
)


class Pack:
    """This stage packs texts, lists of ids, or dicts with a `text` or a `txt`. The last batch may have empty rows."""

    def __init__(self, **settings: Any) -> None:
        if unknown := [name for name in settings if name not in _SETTINGS]:
            raise ConfigError(f"Pack takes no `{unknown[0]}`; its settings are {', '.join(_SETTINGS)}")
        config = make_config({"source": "", **settings})
        if config.packing.is_contiguous:
            raise ConfigError("Pack reads one stream, so its rows cannot be `contiguous`: use a PackedDataset")
        source = config.sources()[LONE_SOURCE]
        self._recipe = Recipe.fit(config, tokenizer_of(config), source, config.packing, config.seq_len)
        self._size = config.batch_size
        self._text_field = config.text_field
        rank, _ = ranks.find_position(config)
        self._key = keyed.key(config.seed, rank)

    def __call__(self, samples: Iterable[Any]) -> Iterator[Batch]:
        recipe, size, worker = self._recipe, self._size, get_worker_info()
        packing, spec, stride = recipe.packing, recipe.spec, recipe.ticks_per_row
        lane = OpenLane(self._slices(samples), 0)
        for step in count():
            start = step * size * stride
            lane.advance(start, start + size * stride + packing.lookahead(spec))
            num_rows = min(size, divide_up(packing.usable_ticks(lane.stop, spec) - start, stride))
            if num_rows <= 0:
                return
            rows = np.tile(spec.padding_segment(spec.width), (size, 1))
            rows[:num_rows] = np.concatenate(lane.rows(start, lane.stop, num_rows, recipe))
            # With the ids in the key, a later pass in another order gets other masks.
            key = keyed.key(self._key, worker and worker.id, step, int(rows.sum()))
            keys = partial(keyed.hashes, key, np.arange(size))
            sources = np.where(np.arange(size) < num_rows, 0, EMPTY)
            yield from build_batches(recipe, FlaggedRows(rows, keys), [step], [LONE_SOURCE, None], sources)

    def _slices(self, samples: Iterable[Any]) -> Iterator[Slice]:
        recipe, tick, counts = self._recipe, 0, Counter[str]()
        for documents in self._groups(samples):
            tokens, _ = recipe.tokenize(documents, counts)
            try:
                packed = recipe.packing.pack(tokens, recipe.spec, PackContext(counts, tick, self._size, self._key))
            except TooLong as error:
                raise DataError(
                    f"a sample has {error.length:,} tokens, and a row has room for {recipe.spec.room:,}"
                ) from None
            yield Slice(SliceStart(tick=tick), packed, counts, 0)
            tick += len(packed)

    def _groups(self, samples: Iterable[Any]) -> Iterator[list[bytes]]:
        recipe, field = self._recipe, self._text_field
        documents, room = list[bytes](), recipe.packing.slice_bytes(recipe.spec)
        left = room
        for number, sample in enumerate(samples):
            record = sample if isinstance(sample, Mapping) else {field: sample}
            record = {"text": record["txt"], **record} if "txt" in record else dict(record)
            if recipe.objective.drops_filled_nulls and (filled := guess_filled_nulls(record)):
                record = without_nulls(record, filled)
            try:
                document = recipe.objective.document(record, field, recipe.tokenizer)
            except BadRecord as error:
                raise DataError(f"sample {record.get('__key__', number)!r}: {error}") from None
            if document:
                documents.append(document)
                left -= len(document)
            if left <= 0:
                yield documents
                documents, left = [], room
        if documents:
            yield documents
