"""A label for a text or a pair of texts, one example a row."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from streampack import fingerprints, keyed, records
from streampack.errors import ConfigError
from streampack.objectives import base
from streampack.objectives.base import Arrays, Objective, RowKeys
from streampack.packing import Frame, OnePerRow, Packing
from streampack.records import BadRecord, Record
from streampack.tokenize import Tokenizer
from streampack.tokens import PADDING, SECOND, SPECIAL, Tokens

_HEAD = struct.Struct("<4sI")  # a document is its label, its first text's length, and its texts


class Classify(Objective, tag="classify", frozen=True):
    default_packing: ClassVar[str] = "none"
    reads_text_only: ClassVar[bool] = False
    label_field: str = "label"
    pair_field: str | None = None
    labels: tuple[str | int | bool, ...] | None = None  # the classes in order, if labels are not their numbers
    regression: bool = False

    @property
    def allows_empty_rows(self) -> bool:
        return not self.regression

    def identity(self, tokenizer: Tokenizer) -> object:
        return self.label_field, self.pair_field

    def fingerprint(self) -> dict[str, str]:
        return {fingerprints.CLASSES: keyed.digest(self.labels, self.regression)[:8]}

    def adapt(self, frame: Frame, packing: Packing, tokenizer: Tokenizer) -> Frame:
        if not isinstance(packing, OnePerRow) or packing.overflow == "split":
            raise ConfigError('`classify` has one label a row: use packing "none", with no `overflow` of "split"')
        if self.labels and self.regression:
            raise ConfigError("objective: `labels` names classes and `regression` has none; leave one out")
        if self.pair_field and frame.room - len(self._between(frame, tokenizer)) < 2:
            raise ConfigError(f"seq_len={frame.seq_len} leaves no room for a pair of texts; raise it")
        return replace(frame, style="segment", extra_column="label", overflow="truncate")

    def fields(self, text_field: str) -> tuple[str, ...]:
        return (text_field, self.label_field, *filter(None, [self.pair_field]))

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        first = records.as_utf8(records.require(record, text_field, "text_field"), text_field)
        second = b""
        if self.pair_field:
            second = records.as_utf8(records.require(record, self.pair_field, "pair_field"), self.pair_field)
        label = self._label(records.require(record, self.label_field, "label_field"))
        return _HEAD.pack(label, len(first)) + first + second if first or second else b""

    def _label(self, value: Any) -> bytes:
        if self.labels:
            names = [str(name).lower() for name in self.labels]  # a table's cells are all text
            if str(value).strip().lower() not in names:
                raise BadRecord(f"the label {value!r} is not one of `labels`: {list(self.labels)}")
            return struct.pack("<i", names.index(str(value).strip().lower()))
        if type(value) is int and 0 <= value < 2**31 and not self.regression:
            return value.to_bytes(4, "little")
        try:
            number = float(value if isinstance(value, Real | str) else "none")
            if self.regression and np.isfinite(number):
                return struct.pack("<f", number)
            if number.is_integer() and number >= 0:
                return struct.pack("<i", int(number))
        except (ValueError, OverflowError, struct.error):
            pass
        raise BadRecord(f"the label {value!r} is no class number; name the classes in `labels`, or set `regression`")

    def _between(self, frame: Frame, tokenizer: Tokenizer) -> np.ndarray:
        count = 0 if frame.eos is None else len(tokenizer.template.between) or 1
        return np.full(count, (frame.eos or 0) | SPECIAL, np.uint32)

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, frame: Frame, counts: Counter[str]) -> Tokens:
        heads = [_HEAD.unpack_from(document) for document in documents]
        cuts = [_HEAD.size + length for _, length in heads]
        tokens = tokenizer.encode([d[_HEAD.size : cut] for d, cut in zip(documents, cuts, strict=True)])
        if self.pair_field:
            seconds = tokenizer.encode([d[cut:] for d, cut in zip(documents, cuts, strict=True)])
            tokens = self._pairs(tokens, Tokens(seconds.ids | SECOND, seconds.offsets), tokenizer, frame, counts)
        tokens.labels = np.frombuffer(b"".join(label for label, _ in heads), np.uint32)
        return tokens

    def _pairs(
        self, firsts: Tokens, seconds: Tokens, tokenizer: Tokenizer, frame: Frame, counts: Counter[str]
    ) -> Tokens:
        between = self._between(frame, tokenizer)
        room, pairs = frame.room - len(between), []
        for first, second in zip(firsts.split(), seconds.split(), strict=True):
            if frame.overflow == "truncate" and len(first) + len(second) > room:
                counts.update(truncated_documents=1, truncated_tokens=len(first) + len(second) - room)
                # The longer text gives way first, and keeps the odd token.
                half = (room + (len(first) > len(second))) // 2
                first = first[: max(half, room - len(second))]
                second = second[: room - len(first)]
            pairs.append(np.concatenate([first, between, second]))
        return Tokens.join(pairs)

    def batches(
        self, rows: np.ndarray, batch_size: int, frame: Frame, tokenizer: Tokenizer, row_keys: RowKeys
    ) -> Iterator[Arrays]:
        labels = rows[:, -1].copy().view(np.float32 if self.regression else np.int32)
        labels = np.where(
            rows[:, 0] & PADDING, self.ignore_index, labels if self.regression else labels.astype(np.int64)
        )
        rows, widths = base.narrowed(rows, batch_size, frame)
        arrays = {"input_ids": base.ids_of(rows), "attention_mask": base.attention_mask(rows)}
        if self.pair_field and tokenizer.template.has_types:
            # The closing EOS belongs to the second text, even to an empty one.
            is_second = rows & SECOND != 0
            last = arrays["attention_mask"].sum(axis=1) - 1
            is_second[np.arange(len(rows)), last] |= (last >= 0) & (frame.eos is not None)
            arrays["token_type_ids"] = is_second.astype(np.int64)
        for number, batch in enumerate(base.split(arrays, widths, batch_size)):
            yield {**batch, "labels": labels[number * batch_size : (number + 1) * batch_size]}
