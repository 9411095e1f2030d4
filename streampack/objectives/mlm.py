"""The `mlm` objective masks tokens. A row's mask is a hash of its step and slot, so it replays anywhere."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from streampack.core import keyed
from streampack.core.rows import FlaggedRows
from streampack.core.tokens import CONTEXT, PADDING, SEGMENT, SPECIAL
from streampack.errors import ConfigError
from streampack.objectives import base, boundaries
from streampack.objectives.base import Arrays, Objective
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

# How likely a span is to be longer than 0, 1, ... 9 tokens: geometric, cut off at 10, as in SpanBERT.
_SPAN_SURVIVAL = (0.8 ** np.arange(10) - 0.8**10) / (1 - 0.8**10)


class MaskedLM(Objective, tag="mlm", frozen=True):
    """Some tokens are hidden, and are the targets."""

    hides_targets: ClassVar[bool] = True
    probability: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.15
    mask_share: Share = 0.8  # of the selected tokens; what these two shares leave stays as it is
    random_share: Share = 0.1
    unit: Literal["token", "word", "span"] = "token"
    mask_token: str | int | None = None
    isolate: bool = False
    dense_mask: bool = True
    # Two facts about the model that `isolate` needs. By default they come from the config.json beside the tokenizer.
    first_position: Annotated[int, msgspec.Meta(ge=0)] | None = None
    local_attention: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def isolates(self) -> bool:
        return self.isolate

    def check_batches(self, packing: Packing) -> None:
        if not self.dense_mask and not self.isolate:
            raise ConfigError(
                "objective: `dense_mask: false` gives the documents' boundaries in place of a mask, and without "
                "`isolate` there are none; set `isolate: true`, or leave `dense_mask` out"
            )

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ConfigError("objective: `mask_share` and `random_share` add up to more than 1; lower one")
        if packing.rows_overlap:
            raise ConfigError("`window` scores each target once, which only `causal` can: use `concat` with `mlm`")
        self._mask_id(tokenizer)
        return replace(spec, style="segment" if self.isolate else "row")

    def _mask_id(self, tokenizer: Tokenizer) -> int:
        found = tokenizer.resolve("objective: mask_token", self.mask_token, "mask")
        if found is None:
            raise ConfigError("the tokenizer has no mask token: set the objective's `mask_token`")
        return found

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        keys = given.keys()
        for run in base.runs_of(len(keys), batch_size, spec):
            yield from self._masked(given.tokens[run], keys[run], batch_size, spec, tokenizer)

    def _masked(
        self, rows: np.ndarray, keys: np.ndarray, batch_size: int, spec: RowSpec, tokenizer: Tokenizer
    ) -> Iterator[Arrays]:
        rows, widths = base.narrowed(rows, batch_size, spec)
        ids, mask_id = base.ids_of(rows), self._mask_id(tokenizer)
        vocabulary = _vocabulary(tokenizer, (spec.bos, spec.eos, spec.pad, mask_id), self.unit == "word")
        bits = _token_bits(keys, rows.shape[1])

        at = self._select(bits, rows, ids, vocabulary).ravel().nonzero()[0]
        originals = ids.ravel()[at]
        is_eligible = vocabulary.is_ordinary[originals] & (rows.ravel()[at] & (SPECIAL | PADDING | CONTEXT) == 0)
        at, originals = at[is_eligible], originals[is_eligible]
        labels = np.full(ids.shape, self.ignore_index)
        labels.ravel()[at] = originals

        fate = keyed.hashes(0, bits.ravel()[at])
        draw = fate.astype(np.uint32)
        is_masked = draw < _threshold(self.mask_share)
        is_random = ~is_masked & (draw < _threshold(self.mask_share + self.random_share))
        inputs = np.where(is_masked, mask_id, originals)
        inputs[is_random] = vocabulary.ordinary[(fate[is_random] >> 32) % len(vocabulary.ordinary)]
        ids.ravel()[at] = inputs

        arrays = {"input_ids": ids, "labels": labels}
        is_packed_apart = self.isolate and not spec.pad_to
        if self.dense_mask or not is_packed_apart:
            arrays["attention_mask"] = base.attention_mask(rows)
        if is_packed_apart:
            first = tokenizer.first_position if self.first_position is None else self.first_position
            arrays["position_ids"] = base.positions(rows) + first
            if not self.dense_mask:
                return _with_boundaries(arrays, rows, batch_size)
        return base.split(arrays, widths, batch_size)

    def mask_windows(self, spec: RowSpec, tokenizer: Tokenizer) -> dict[str, int | None] | None:
        if not self.isolate or not self.dense_mask or spec.pad_to:
            return None
        window = tokenizer.local_attention if self.local_attention is None else self.local_attention
        return {"full_attention": None, "sliding_attention": window // 2} if window else {}

    def _select(self, bits: np.ndarray, rows: np.ndarray, ids: np.ndarray, words: _Vocabulary) -> np.ndarray:
        if self.unit == "token":
            return bits < _threshold(self.probability)
        columns = np.arange(rows.shape[1], dtype=np.int32)
        if self.unit == "word":
            is_start = words.starts_word[ids] | (rows >= SEGMENT)
            is_start[:, 1:] |= words.ends_word[ids[:, :-1]]
            heads = np.maximum.accumulate(is_start * columns, axis=1)
            return np.take_along_axis(bits, heads, axis=1) < _threshold(self.probability)
        # The lower the draw that starts a span, the longer the span.
        limits = (_span_rate(self.probability) * _SPAN_SURVIVAL * 2**32).astype(np.int64).tolist()
        is_selected = bits < limits[0]
        for distance, limit in enumerate(limits[1:], 1):
            is_selected[:, distance:] |= bits[:, :-distance] < limit
        return is_selected


def _with_boundaries(arrays: Arrays, rows: np.ndarray, batch_size: int) -> Iterator[Arrays]:
    """Split a run's arrays into batches, each with the keys that say where its segments lie."""
    num_rows, width = rows.shape
    edges = base.segment_edges(rows)
    (seq_idx,) = boundaries.seq_idx_by_run(edges, width, [slice(0, num_rows)], width)
    batches = base.split({**arrays, "seq_idx": seq_idx}, [width] * (num_rows // batch_size), batch_size)
    for batch, keys in zip(batches, boundaries.variable_length_keys(edges, batch_size * width), strict=True):
        yield batch | keys


def _threshold(probability: float) -> int:
    return round(probability * 2**32)


@lru_cache(8)
def _column_bits(width: int) -> np.ndarray:
    return keyed.hashes(0, np.arange(1, width + 1)).astype(np.uint32)


def _token_bits(row_keys: np.ndarray, width: int) -> np.ndarray:
    """Draw 32 random bits for each token by MurmurHash3's finalizer, since 64-bit products would not vectorize."""
    bits = row_keys.astype(np.uint32)[:, None] ^ _column_bits(1 << width.bit_length())[:width]
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits += (row_keys >> 32).astype(np.uint32)[:, None]
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


@lru_cache
def _span_rate(probability: float) -> float:
    """Find how often a span must start for overlapping spans to cover this share."""
    rates = np.linspace(0, 1, 10_001)
    covered = 1 - np.prod(1 - rates[:, None] * _SPAN_SURVIVAL, axis=1)
    return round(float(np.interp(probability, covered, rates)), 6)


class _Vocabulary(NamedTuple):
    is_ordinary: np.ndarray
    ordinary: np.ndarray
    starts_word: np.ndarray
    ends_word: np.ndarray


@lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, special: tuple[int | None, ...], with_words: bool) -> _Vocabulary:
    is_ordinary = np.ones(tokenizer.size, bool)
    is_ordinary[[token for token in (*tokenizer.controls.values(), *special) if token is not None]] = False
    pieces = tokenizer.pieces if with_words else []

    def is_in_word(byte: bytes) -> bool:
        return byte.isalnum() or byte >= b"\x80"

    starts_word = np.array([not is_in_word(piece[:1]) for piece in pieces], bool)
    ends_word = np.array([not is_in_word(piece[-1:]) and piece != b" " for piece in pieces], bool)
    return _Vocabulary(is_ordinary, np.flatnonzero(is_ordinary), starts_word, ends_word)
