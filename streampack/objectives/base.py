"""This module says what an objective is. The defaults here are those of plain text."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise, starmap
from typing import Any, ClassVar

import msgspec
import numpy as np

from streampack.core import records, tokenized
from streampack.core.records import MISSING, BadRecord, Record
from streampack.core.rows import FlaggedRows
from streampack.core.tokenized import Ids
from streampack.core.tokens import ID_MASK, PADDING, SEGMENT, Tokens, are_long, divide_up, gather, lengths_of
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer

Arrays = dict[str, Any]
# Rows become arrays this many tokens at a time: enough to share the cost of each operation,
# and few enough to stay in the CPU's cache.
_RUN_TOKENS = 1 << 17
_NARROWING = 4  # batches that are narrowed have about this many times fewer tokens than their rows have room for


class Objective(msgspec.Struct, tag_field="kind", forbid_unknown_fields=True, frozen=True):
    """`document` keeps what it needs of a record, `encode` tokenizes that, and `batches` turns rows into arrays."""

    default_packing: ClassVar[str] = "concat"
    reads_text_only: ClassVar[bool] = True
    drops_filled_nulls: ClassVar[bool] = False  # whether its records come without the nulls that a table filled in
    adds_bos_and_eos: ClassVar[bool] = True
    is_causal: ClassVar[bool] = False  # whether a token attends only to those before it
    hides_targets: ClassVar[bool] = False  # whether its targets are masked in the input
    ignore_index: int = -100

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def allows_empty_rows(self) -> bool:
        return True

    @property
    def isolates(self) -> bool:
        """This is true if the objective asks the model to keep a row's documents apart."""
        return False

    @property
    def flattens(self) -> bool:
        """This is true if the objective lays a batch's rows end to end, as one row."""
        return False

    @property
    def is_repeatable(self) -> bool:
        """This is true if `identity` vouches for the objective's tokens, so that a count of them may be kept."""
        return True

    def identity(self, tokenizer: Tokenizer) -> object:
        """Give those of the objective's settings that change the rows, for a state's fingerprint."""
        return None

    def fingerprint(self) -> dict[str, str]:
        """Give further settings that change the rows, each under its own name, so that an older state may lack it."""
        return {}

    def check_batches(self, packing: Packing) -> None:
        """Raise ConfigError if the objective cannot build its batches in a stream with this packing."""

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        """Say what the objective's rows must be like, or raise ConfigError."""
        return spec

    def fields(self, text_field: str) -> tuple[str, ...] | None:
        """Name the fields of a record that `document` may look at, or give None for all."""
        return (text_field, "input_ids") if text_field == "text" else (text_field,)

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        """Give what a lane is to hold of a record, which is nothing if it is empty, or raise BadRecord."""
        if text_field == "text" and records.lookup(record, "input_ids") is not MISSING:
            if records.lookup(record, "text") is MISSING:
                text_field = "input_ids"
            elif marked := tokenized.marked_ids(record, tokenizer.size):
                return marked
        value = records.require(record, text_field, "text_field")
        if tokenized.spells_ids(value, text_field):
            return tokenized.as_ids(record, text_field, tokenizer.size)
        if isinstance(value, list | tuple) or np.ndim(value):
            if len(value) and isinstance(value[0], dict):
                raise BadRecord(f'`{text_field}` looks like a conversation: set objective="chat"')
            return tokenized.as_ids(record, text_field, tokenizer.size)
        return records.as_utf8(value, text_field)

    def plain_documents(self, chunk: list[Any], text_field: str, tokenizer: Tokenizer) -> list[bytes] | None:
        """Do quickly what `document` would for each record. None, or any error, means that one needs more care."""
        if not self.reads_text_only or tokenized.names_ids(text_field):
            return None
        is_plain = all("input_ids" not in record or not tokenized.has_marks(record) for record in chunk)
        return [record[text_field].encode() for record in chunk] if is_plain else None

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        kinds: set[type] = set(map(type, documents))
        if kinds == {memoryview}:
            return tokenized.from_views(documents, spec.bos, spec.eos)
        if not tokenized.are_among(kinds):
            gets_bos = spec.bos is not None and spec.style == "document"
            return tokenizer.encode_for_bos(documents) if gets_bos else tokenizer.encode(documents)
        documents = [tokenized.view_as_ids(one) if isinstance(one, memoryview) else one for one in documents]
        encoded = iter(tokenizer.encode([text for text in documents if not isinstance(text, Ids)]).split())
        sequences = [
            tokenized.documents_in(document, spec.bos, spec.eos) if isinstance(document, Ids) else [next(encoded)]
            for document in documents
        ]
        tokens = Tokens.join(list(chain.from_iterable(sequences)))
        tokens.owners = np.repeat(np.arange(len(documents)), lengths_of(sequences))
        if any(isinstance(document, Ids) and document.framing for document in documents):
            tokens.frames = np.array([tokenized.frame_of(one, spec.bos, spec.eos) for one in documents])[tokens.owners]
        return tokens

    def encode_drawing(
        self,
        documents: list[bytes],
        tokenizer: Tokenizer,
        spec: RowSpec,
        counts: Counter[str],
        key: int,
        origins: np.ndarray,
    ) -> Tokens:
        """Encode with random choices, if any. A document's draws depend on the epoch's `key` and on its origin."""
        return self.encode(documents, tokenizer, spec, counts)

    def mask_windows(self, spec: RowSpec, tokenizer: Tokenizer) -> dict[str, int | None] | None:
        """Give each kind of layer's reach, or an empty dict if one 4D mask serves all, or None if none is needed."""
        return None

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        """Give each batch's arrays. A batch is built when it is needed, along with the others of its run."""
        raise NotImplementedError

    def drop_repeats(self, batch: Arrays, rows: np.ndarray) -> np.ndarray | None:
        """Take the loss off a batch's repeated stretches, if asked to, and count the targets that each row loses."""
        return None


def inputs_and_labels(batch: Arrays) -> tuple[Any, Any]:
    return (batch["inputs"], batch["targets"]) if "inputs" in batch else (batch["input_ids"], batch["labels"])


def runs_of(num_rows: int, batch_size: int, spec: RowSpec) -> list[slice]:
    """Divide rows into runs that become arrays together. Each but the last has the same number of whole batches."""
    num_tokens = _RUN_TOKENS * _NARROWING if spec.pad_to else _RUN_TOKENS
    size = batch_size * max(1, num_tokens // (batch_size * spec.seq_len))
    return [slice(first, min(first + size, num_rows)) for first in range(0, num_rows, size)]


def ids_of(rows: np.ndarray) -> np.ndarray:
    return (rows & ID_MASK).astype(np.int64)


def segment_edges(rows: np.ndarray) -> np.ndarray:
    """Find in the flattened rows where each segment starts, and where the last ends."""
    is_start = rows >= SEGMENT
    is_start[:, 0] = True
    return np.append(is_start.ravel().nonzero()[0], rows.size)


def positions(rows: np.ndarray) -> np.ndarray:
    """Give each token's place in its segment."""
    return next(positions_by_run(segment_edges(rows), rows.shape[1], [slice(0, len(rows))]))


def positions_by_run(edges: np.ndarray, width: int, runs: list[slice]) -> Iterator[np.ndarray]:
    lengths = edges[1:] - edges[:-1]
    if are_long(lengths):
        whole_row, zeros = np.arange(width, dtype=np.int64), np.zeros_like(lengths)
        for own in places_by_run(edges, width, runs):
            yield gather(whole_row, zeros[own], lengths[own]).reshape(-1, width)
        return
    columns = np.arange(width, dtype=np.min_scalar_type(width))  # which moves the least memory
    first_columns = columns[edges[:-1] % width]
    for own in places_by_run(edges, width, runs):
        starts = first_columns[own].repeat(lengths[own]).reshape(-1, width)
        yield np.subtract(columns, starts, out=starts).astype(np.int64)


def places_by_run(places: np.ndarray, width: int, runs: list[slice]) -> Iterator[slice]:
    """Say which of these sorted places in the flattened rows each run has."""
    stops = places.searchsorted([run.stop * width for run in runs]).tolist()
    return starmap(slice, pairwise([0, *stops]))


def segment_numbers(rows: np.ndarray, num_joined: int = 1) -> np.ndarray:
    """Number each token's segment, counting from 0 again every `num_joined` rows."""
    is_start = rows >= SEGMENT
    is_start[:, 0] = True
    is_start[::num_joined, 0] = False
    joined = is_start.reshape(len(rows) // num_joined, -1)
    return np.cumsum(joined, axis=1, dtype=np.int64).reshape(rows.shape)


def narrowed(rows: np.ndarray, batch_size: int, spec: RowSpec) -> tuple[np.ndarray, list[int]]:
    """Give the rows without the columns that no batch needs, and each batch's width."""
    if spec.pad_to is None:
        return rows, [spec.seq_len] * (len(rows) // batch_size)
    by_batch = rows[:, : spec.seq_len].reshape(-1, batch_size, spec.seq_len)
    shared_flags = np.bitwise_and.reduce(by_batch, axis=1)
    longest = np.maximum(1, np.count_nonzero(shared_flags & PADDING == 0, axis=1))
    widths = np.minimum(divide_up(longest, spec.pad_to) * spec.pad_to, spec.seq_len).tolist()
    extra = 1 if spec.extra_column == "next token" else 0
    return rows[:, : max(widths) + extra], widths


def split(arrays: Arrays, widths: list[int], batch_size: int) -> Iterator[Arrays]:
    """Cut a run's arrays into those of each batch."""
    by_batch = {}
    for key, array in arrays.items():
        batches = array.reshape(len(widths), batch_size, -1)
        if not array.flags.c_contiguous or array.shape[1] != min(widths):
            batches = [np.ascontiguousarray(own[:, :width]) for own, width in zip(batches, widths, strict=True)]
        by_batch[key] = batches
    for number in range(len(widths)):
        yield {key: batches[number] for key, batches in by_batch.items()}


def attention_mask(rows: np.ndarray) -> np.ndarray:
    return (rows & PADDING == 0).astype(np.int64)
