"""The `classify` objective gives each row one text, or one pair of texts, and its label."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from operator import add, itemgetter
from typing import Any, ClassVar

import numpy as np

from streampack.core import fingerprints, keyed, records
from streampack.core.records import BadRecord, Record
from streampack.core.rows import FlaggedRows
from streampack.core.tokens import PADDING, SECOND, SPECIAL, Tokens, divide_up
from streampack.errors import ConfigError
from streampack.objectives import base
from streampack.objectives.base import Arrays, Objective
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer

_HEAD = struct.Struct("<4sI")  # a document is its label, its first text's length, and its texts


class Classify(Objective, tag="classify", frozen=True):
    """Each row has one label."""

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

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        if not packing.has_one_document_a_row or packing.is_asked_to_split:
            raise ConfigError('`classify` has one label a row: use packing "none", with no `overflow` of "split"')
        if self.labels and self.regression:
            raise ConfigError("objective: `labels` names classes and `regression` has none; leave one out")
        if self.pair_field and spec.room - len(self._between(spec, tokenizer)) < 2:
            raise ConfigError(f"seq_len={spec.seq_len} leaves no room for a pair of texts; raise it")
        return replace(spec, style="segment", extra_column="label", overflow="truncate")

    def fields(self, text_field: str) -> tuple[str, ...]:
        return tuple(name for name in (text_field, self.label_field, self.pair_field) if name)

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        first = records.as_utf8(records.require(record, text_field, "text_field"), text_field)
        second = b""
        if self.pair_field:
            second = records.as_utf8(records.require(record, self.pair_field, "pair_field"), self.pair_field)
        label = self._label(records.require(record, self.label_field, "label_field"))
        return _HEAD.pack(label, len(first)) + first + second if first or second else b""

    def plain_documents(self, chunk: list[Any], text_field: str, tokenizer: Tokenizer) -> list[bytes] | None:
        labels = list(map(itemgetter(self.label_field), chunk))
        if self.pair_field or len(set(map(type, labels))) != 1:  # 1, 1.0 and True would be one key
            return None
        heads = {label: _HEAD.pack(self._label(label), 0) for label in set(labels)}  # only a pair needs the length
        texts = [record[text_field].encode() for record in chunk]
        return list(map(add, map(heads.__getitem__, labels), texts, strict=True)) if all(texts) else None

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
        except ValueError, OverflowError, struct.error:
            pass
        raise BadRecord(f"the label {value!r} is no class number; name the classes in `labels`, or set `regression`")

    def _between(self, spec: RowSpec, tokenizer: Tokenizer) -> np.ndarray:
        if spec.eos is None:
            return np.empty(0, np.uint32)
        return np.full(max(1, len(tokenizer.frame.between)), spec.eos | SPECIAL, np.uint32)

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        heads = np.array(documents, f"S{_HEAD.size}").view("<u4").reshape(-1, 2)
        texts = list(map(itemgetter(slice(_HEAD.size, None)), documents))
        if not self.pair_field:
            tokens = tokenizer.encode(texts)
        else:
            pairs = list(zip(texts, heads[:, 1].tolist(), strict=True))
            tokens = tokenizer.encode([both[:cut] for both, cut in pairs])
            seconds = tokenizer.encode([both[cut:] for both, cut in pairs])
            tokens = self._pairs(tokens, Tokens(seconds.ids | SECOND, seconds.offsets), tokenizer, spec, counts)
        tokens.labels = heads[:, 0].copy()
        return tokens

    def _pairs(
        self, firsts: Tokens, seconds: Tokens, tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]
    ) -> Tokens:
        between = self._between(spec, tokenizer)
        room, pairs = spec.room - len(between), []
        for first, second in zip(firsts.split(), seconds.split(), strict=True):
            if spec.overflow == "truncate" and len(first) + len(second) > room:
                counts.update(truncated_documents=1, truncated_tokens=len(first) + len(second) - room)
                # The longer text gives way first, and keeps the odd token.
                half = divide_up(room, 2) if len(first) > len(second) else room // 2
                first = first[: max(half, room - len(second))]
                second = second[: room - len(first)]
            pairs.append(np.concatenate([first, between, second]))
        return Tokens.join(pairs)

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        rows = given.tokens
        stored = rows[:, -1].copy()
        labels = stored.view(np.float32) if self.regression else stored.view(np.int32).astype(np.int64)
        labels[rows[:, 0] & PADDING != 0] = self.ignore_index
        rows, widths = base.narrowed(rows, batch_size, spec)
        for first, width in zip(range(0, len(rows), batch_size), widths, strict=True):
            own = np.ascontiguousarray(rows[first : first + batch_size, :width])
            arrays = {"input_ids": base.ids_of(own), "attention_mask": base.attention_mask(own)}
            if self.pair_field and tokenizer.frame.has_types:
                # The closing EOS belongs to the second text, even to an empty one.
                is_second = own & SECOND != 0
                last = arrays["attention_mask"].sum(axis=1) - 1
                is_second[np.arange(len(own)), last] |= (last >= 0) & (spec.eos is not None)
                arrays["token_type_ids"] = is_second.astype(np.int64)
            yield {**arrays, "labels": labels[first : first + batch_size]}
