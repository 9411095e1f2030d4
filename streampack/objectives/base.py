"""What an objective is. The defaults here are those of plain text."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar

import msgspec
import numpy as np

from streampack import records, tokenized
from streampack.packing import Frame, Packing
from streampack.records import MISSING, Record
from streampack.tokenize import Tokenizer
from streampack.tokenized import Ids
from streampack.tokens import ID_MASK, PADDING, SEGMENT, Tokens, lengths_of

Arrays = dict[str, Any]
RowKeys = Callable[[], np.ndarray]  # 64 random bits for each row, fixed by its step and slot


class Objective(msgspec.Struct, tag_field="kind", forbid_unknown_fields=True, frozen=True):
    default_packing: ClassVar[str] = "concat"
    reads_text_only: ClassVar[bool] = True
    is_framed: ClassVar[bool] = True  # whether documents get BOS and EOS
    ignore_index: int = -100

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def allows_empty_rows(self) -> bool:
        return True

    def identity(self, tokenizer: Tokenizer) -> object:
        """Those of its settings that change the rows, for a state's fingerprint."""
        return None

    def fingerprint(self) -> dict[str, str]:
        """Further settings that change the rows, each under its own name, so that an older state may lack it."""
        return {}

    def adapt(self, frame: Frame, packing: Packing, tokenizer: Tokenizer) -> Frame:
        """Say how rows are to be framed, or raise ConfigError."""
        return frame

    def fields(self, text_field: str) -> tuple[str, ...]:
        """Those that `document` may look at."""
        return (text_field, "input_ids") if text_field == "text" else (text_field,)

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        """What a lane is to hold of a record: nothing if it is empty. Raises BadRecord."""
        if text_field == "text" and "input_ids" in record:
            if records.lookup(record, "text") is MISSING:
                text_field = "input_ids"
            elif marked := tokenized.marked_ids(record, tokenizer.size):
                return marked
        value = records.require(record, text_field, "text_field")
        if isinstance(value, list | tuple) or np.ndim(value):
            return tokenized.as_ids(record, text_field, tokenizer.size)
        return records.as_utf8(value, text_field)

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, frame: Frame, counts: Counter[str]) -> Tokens:
        if Ids not in set(map(type, documents)):
            return tokenizer.encode(documents)
        encoded = iter(tokenizer.encode([text for text in documents if not isinstance(text, Ids)]).split())
        sequences = [
            tokenized.documents_in(document, frame.bos, frame.eos) if isinstance(document, Ids) else [next(encoded)]
            for document in documents
        ]
        tokens = Tokens.join(list(chain.from_iterable(sequences)))
        tokens.owners = np.repeat(np.arange(len(documents)), lengths_of(sequences))
        return tokens

    def mask_windows(self, frame: Frame, tokenizer: Tokenizer) -> dict[str, int | None] | None:
        """None if a batch needs no 4D mask; empty if it needs one; else each kind of layer's reach."""
        return None

    def batches(
        self, rows: np.ndarray, batch_size: int, frame: Frame, tokenizer: Tokenizer, row_keys: RowKeys
    ) -> Iterator[Arrays]:
        """Several batches are built at once, so that small ones share the cost of each array operation."""
        raise NotImplementedError


def inputs_and_labels(batch: Arrays) -> tuple[Any, Any]:
    return (batch["inputs"], batch["targets"]) if "inputs" in batch else (batch["input_ids"], batch["labels"])


def ids_of(rows: np.ndarray) -> np.ndarray:
    return (rows & ID_MASK).astype(np.int64)


def segment_starts(rows: np.ndarray) -> np.ndarray:
    """Positions in the flattened rows."""
    is_start = rows >= SEGMENT
    is_start[:, 0] = True
    return is_start.ravel().nonzero()[0]


def segment_numbers(rows: np.ndarray) -> np.ndarray:
    is_start = rows >= SEGMENT
    is_start[:, 0] = False
    return np.cumsum(is_start, axis=1, dtype=np.int64)


def narrowed(rows: np.ndarray, batch_size: int, frame: Frame) -> tuple[np.ndarray, list[int]]:
    """The rows without the columns that no batch needs, and each batch's width."""
    if frame.pad_to is None:
        return rows, [frame.seq_len] * (len(rows) // batch_size)
    is_used = np.bitwise_and.reduce(rows[:, : frame.seq_len].reshape(-1, batch_size, frame.seq_len), axis=1)
    longest = np.maximum(1, np.count_nonzero(is_used & PADDING == 0, axis=1))
    widths = np.minimum(-(-longest // frame.pad_to) * frame.pad_to, frame.seq_len).tolist()
    return rows[:, : max(widths) + (frame.extra_column == "next token")], widths


def split(arrays: Arrays, widths: list[int], batch_size: int) -> Iterator[Arrays]:
    for number, width in enumerate(widths):
        part = np.s_[number * batch_size : (number + 1) * batch_size, :width]
        yield {name: np.ascontiguousarray(array[part]) for name, array in arrays.items()}


def attention_mask(rows: np.ndarray) -> np.ndarray:
    return (rows & PADDING == 0).astype(np.int64)
