"""The `preference` objective checks its settings, and takes pairs from records to batches."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streampack.core import keyed
from streampack.core.records import Record
from streampack.core.rows import FlaggedRows
from streampack.core.tokens import Tokens
from streampack.errors import ConfigError
from streampack.objectives.base import Arrays
from streampack.objectives.chat import Chat
from streampack.objectives.chat.document import to_document
from streampack.objectives.preference import layouts, rows
from streampack.objectives.preference.joining import joined
from streampack.packing import Packing, RowSpec
from streampack.packing.pairs import LEAST_TOKENS, VALUE_NAMES
from streampack.tokenize import Tokenizer

_HEAD = struct.Struct("<3fI")  # a document is its numbers, its chosen conversation's size, and both conversations
# These options of `chat` must stay at their defaults.
_REFUSED_OPTIONS = {
    "isolate": "the rejected answer would see the chosen one",
    "shift": "`by_pair` goes by unshifted labels",
    "max_repeats": "an answer's repetition may be why it was rejected",
    "completion_field": "the answers are in `chosen_field` and `rejected_field`",
}


class NeedsIsolation:
    """This stands where the mask would, so that a model that knows nothing of `branches` fails and does not leak.

    An isolated model takes it out of its arguments.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in ("ndim", "dim", "shape", "size", "dtype"):
            raise AttributeError(name)
        raise ConfigError(
            "this batch has `share_prompt` and `dense_mask: false`, so in this model the rejected answer would see "
            "the chosen one. Call `streampack.isolate(model)` first, or leave `dense_mask` out."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NeedsIsolation)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "NeedsIsolation()"


class Preference(Chat, tag="preference", frozen=True):
    """A document is a prompt with a chosen and a rejected answer, and the loss is on the answers."""

    chosen_field: str = "chosen"
    rejected_field: str = "rejected"
    share_prompt: bool = False
    dense_mask: bool = True

    def identity(self, tokenizer: Tokenizer) -> object:
        return keyed.digest(super().identity(tokenizer), self.chosen_field, self.rejected_field, self.share_prompt)

    def _check_options(self) -> None:
        for name, reason in _REFUSED_OPTIONS.items():
            if getattr(self, name) != getattr(Chat(), name):
                raise ConfigError(f"objective: leave `{name}` out of `preference`, since {reason}")
        if self.train_on == "all":
            raise ConfigError('objective: `preference` has a loss only on answers; leave `train_on: "all"` out')
        if self.chosen_field == self.rejected_field:
            raise ConfigError(f"objective: `chosen_field` and `rejected_field` are both `{self.chosen_field}`")

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        self._check_options()
        if not packing.keeps_documents_whole or packing.is_asked_to_split or packing.has_one_document_a_row:
            raise ConfigError(
                "`preference` keeps a pair whole, and its answers apart: use the packing best_fit or greedy, with "
                'an `overflow` of "truncate", "drop" or "error". Their `max_docs: 1` gives each pair its own row.'
            )
        if spec.seq_len < LEAST_TOKENS:
            raise ConfigError(f"seq_len={spec.seq_len} leaves no room for a prompt and two answers; raise it")
        if self.share_prompt and self.dense_mask and 0 < tokenizer.sliding_window < spec.seq_len:
            raise ConfigError(
                f"the model's config.json has a sliding window of {tokenizer.sliding_window:,} tokens, which the dense "
                f"mask of `share_prompt` would override in rows of {spec.seq_len:,}. Set `dense_mask: false` and "
                "call `streampack.isolate(model)`, or leave `share_prompt` out."
            )
        return replace(super().adapt(spec, packing, tokenizer), extra_column="pair values")

    def fields(self, text_field: str) -> tuple[str, ...]:
        own = (self.chosen_field, self.rejected_field, *VALUE_NAMES, *layouts.CHOICE_FIELDS)
        return tuple(dict.fromkeys((*super().fields(text_field), *own)))

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        pair = layouts.pair_in(record, self._names(text_field), (self.chosen_field, self.rejected_field))
        values = layouts.values_in(record)
        if self._source(tokenizer):
            conversations = layouts.conversations_in(pair)
            writer = self._writer(tokenizer, has_tools="tools" in conversations[0].variables)
            assert writer is not None
            sides = list(map(writer.write, conversations))
        else:
            sides = [self._without_template(one, pair.names, tokenizer) for one in layouts.plain_records_in(pair)]
        if not all(sides):
            return b""
        chosen, rejected = map(to_document, sides)
        return _HEAD.pack(*values, len(chosen)) + chosen + rejected

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        heads = np.array(documents, f"S{_HEAD.size}").view("<u4").reshape(len(documents), len(VALUE_NAMES) + 1)
        sides: list[bytes] = []
        for document, middle in zip(documents, (heads[:, -1] + _HEAD.size).tolist(), strict=True):
            sides += document[_HEAD.size : middle], document[middle:]
        tokens = joined(super().encode(sides, tokenizer, spec, counts), self.share_prompt)
        tokens.labels = heads[:, :-1].copy()
        return tokens

    def mask_windows(self, spec: RowSpec, tokenizer: Tokenizer) -> dict[str, int | None] | None:
        return {} if self.share_prompt and self.dense_mask else None

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        tokens = np.ascontiguousarray(given.tokens[:, : spec.seq_len])
        built = super().batches(FlaggedRows(tokens, given.keys), batch_size, spec, tokenizer)
        for own, batch in zip(tokens.reshape(-1, batch_size, spec.seq_len), built, strict=True):
            yield self._branched(batch, own) if self.share_prompt else batch

    def _branched(self, batch: Arrays, tokens: np.ndarray) -> Arrays:
        """Turn a batch in which each pair is one plain segment into one in which its answers are two branches."""
        batch["position_ids"] -= rows.skipped(tokens).reshape(batch["position_ids"].shape)
        del batch["seq_idx"]  # which cannot describe a branch
        if self.dense_mask:
            return {key: value for key, value in batch.items() if not key.startswith(("cu_seq_lens", "max_length"))}
        return {**batch, "branches": rows.branches(tokens), "attention_mask": NeedsIsolation()}
