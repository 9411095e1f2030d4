"""Run an objective that the user wrote."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streampack import custom
from streampack.core import tokenized
from streampack.core.records import Record
from streampack.core.rows import FlaggedRows
from streampack.core.tokens import CONTEXT, PADDING, SEGMENT
from streampack.custom import CustomObjective, Rows
from streampack.errors import ConfigError
from streampack.objectives import base
from streampack.objectives.base import Arrays
from streampack.objectives.causal import Causal
from streampack.packing import RowSpec
from streampack.tokenize import Tokenizer


class Custom(Causal, tag="custom", frozen=True, kw_only=True):
    """This objective calls the user's object, and acts as `causal` where that has no method of its own."""

    custom: Any

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.custom), method) is not getattr(CustomObjective, method)

    @property
    def reads_text_only(self) -> bool:  # type: ignore[override]
        return not self._overrides("tokenize")

    @property
    def is_repeatable(self) -> bool:
        return self.reads_text_only

    def identity(self, tokenizer: Tokenizer) -> object:
        return custom.identity(self.custom)

    def fields(self, text_field: str) -> tuple[str, ...] | None:
        return super().fields(text_field) if self.reads_text_only else None

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        if self.reads_text_only:
            return super().document(record, text_field, tokenizer)
        found = self.custom.tokenize(record, tokenizer)
        if found is None:
            return b""
        ids, is_target = found
        return tokenized.as_ids({"input_ids": ids, "loss_mask": is_target}, "input_ids", tokenizer.size)

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        if not self._overrides("batch"):
            yield from super().batches(given, batch_size, spec, tokenizer)
            return
        rows, widths = base.narrowed(given.tokens, batch_size, spec)
        keys = given.keys()
        for number, width in enumerate(widths):
            own = slice(number * batch_size, (number + 1) * batch_size)
            batch = dict(self.custom.batch(_unpacked(rows[own, :width], keys[own])))
            if np.shape(batch.get("input_ids", ())) != (batch_size, width) or "labels" not in batch:
                raise ConfigError(f"{self.custom.name}: `batch` must give `labels`, and `input_ids` shaped as its rows")
            yield batch


def _unpacked(rows: np.ndarray, keys: np.ndarray) -> Rows:
    is_target = rows & (PADDING | CONTEXT | SEGMENT) == 0
    is_target[:, 0] = False
    return Rows(
        ids=base.ids_of(rows),
        is_padding=rows & PADDING != 0,
        is_target=is_target,
        segment_ids=base.segment_numbers(rows),
        position_ids=base.positions(rows),
        keys=keys,
    )
