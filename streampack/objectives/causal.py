"""Next-token prediction, with each segment isolated the way transformers expects."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from streampack.core import fingerprints, keyed
from streampack.core.tokens import CONTEXT, ID_MASK, PADDING, SEGMENT, SPECIAL, Tokens, are_long, distinct, ranges
from streampack.errors import ConfigError
from streampack.objectives import base, fim
from streampack.objectives.base import Arrays, Objective, RowKeys
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_COUNTING = np.arange(1 << 17)


class Causal(Objective, tag="causal", frozen=True):
    """Each token is the target of the one before it."""

    is_causal: ClassVar[bool] = True
    isolate: bool = True
    shift: bool = False
    loss_on_special: bool = True
    token_type_ids: bool = False
    fim: Share = 0
    fim_suffix_first: Share = 0.5
    fim_tokens: tuple[str | int, str | int, str | int] | None = None

    def fingerprint(self) -> dict[str, str]:
        return (
            {fingerprints.FIM: keyed.digest(self.fim, self.fim_suffix_first, self.fim_tokens)[:8]} if self.fim else {}
        )

    @property
    def isolates(self) -> bool:
        return self.isolate

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        if self.fim:
            if not self.reads_text_only or packing.cuts_text:
                raise ConfigError("`fim` is for plain documents, and a packing other than `sentences`")
            fim.sentinels(tokenizer, self.fim_tokens)
        return replace(spec, extra_column="next token") if self.shift else spec

    def encode_drawing(
        self,
        documents: list[bytes],
        tokenizer: Tokenizer,
        spec: RowSpec,
        counts: Counter[str],
        key: int,
        origins: np.ndarray,
    ) -> Tokens:
        if not self.fim:
            return self.encode(documents, tokenizer, spec, counts)
        draws = fim.draws(key, origins).tolist()
        pieces: list[bytes] = []
        for document, (chance, _, *cuts) in zip(documents, draws, strict=True):
            pieces += fim.thirds(document, cuts) if chance < self.fim and type(document) is bytes else [document]
        tokens = self.encode(pieces, tokenizer, spec, counts)
        if len(tokens.lengths) != len(pieces):
            raise ConfigError("`fim` cannot take records that hold several documents")
        encoded = iter(tokens.split())
        sentinels = fim.sentinels(tokenizer, self.fim_tokens)
        sequences = []
        for document, (chance, order, *cuts) in zip(documents, draws, strict=True):
            ids = next(encoded)
            if chance < self.fim:
                if type(document) is bytes:
                    parts = [ids, next(encoded), next(encoded)]
                else:  # it is already tokenized
                    parts = np.split(ids, [int(cut * (len(ids) + 1)) for cut in sorted(cuts)])
                ids = fim.rearranged(parts, sentinels, order < self.fim_suffix_first)
            sequences.append(ids)
        return Tokens.join(sequences)

    def batches(
        self, rows: np.ndarray, batch_size: int, spec: RowSpec, tokenizer: Tokenizer, row_keys: RowKeys
    ) -> Iterator[Arrays]:
        rows, widths = base.narrowed(rows, batch_size, spec)
        # Most tokens have no flag, so all further work is on those that do.
        ids = rows.astype(np.int64, order="C")
        flat = ids.reshape(-1)
        flagged = (rows > ID_MASK).reshape(-1).nonzero()[0]
        flags = flat[flagged]
        flat[flagged] = flags & ID_MASK
        starts = flagged[flags >= SEGMENT]
        unscored = flagged[flags & (PADDING | CONTEXT | (0 if self.loss_on_special else SPECIAL)) != 0]

        labels = ids.copy()
        labels[:, 0] = self.ignore_index
        labels.reshape(-1)[unscored] = self.ignore_index
        if self.isolate:
            labels.reshape(-1)[starts] = self.ignore_index

        arrays = {"input_ids": ids, "labels": labels}
        if self.shift:
            rows = rows[:, :-1]
            arrays = {"inputs": ids[:, :-1], "targets": labels[:, 1:]}
            starts = base.segment_starts(rows)
        if self.token_type_ids:
            arrays["token_type_ids"] = base.segment_numbers(rows)
        boundaries = None
        if spec.pad_to:
            arrays["attention_mask"] = base.attention_mask(rows)
        elif self.isolate:
            edges = distinct(starts, np.arange(0, rows.size + 1, rows.shape[1]))
            arrays["position_ids"] = positions(edges[1:] - edges[:-1]).reshape(rows.shape)
            boundaries = variable_length_keys(edges, batch_size * rows.shape[1])

        most_ignored = len(unscored) + len(starts) + batch_size
        may_be_empty = not self.shift and most_ignored >= batch_size * min(widths)
        for batch in base.split(arrays, widths, batch_size):
            if boundaries:
                # With a cache, transformers does not look for packed rows.
                batch.update(next(boundaries), use_cache=False)
            if may_be_empty and all((row == self.ignore_index).all() for row in batch["labels"]):
                batch["num_items_in_batch"] = 1  # transformers then divides by this, not by zero
            yield batch


def positions(lengths: np.ndarray) -> np.ndarray:
    if not are_long(lengths) or lengths.max() > len(_COUNTING):
        return ranges(0, lengths)
    return np.concatenate([_COUNTING[:length] for length in lengths.tolist()])


def variable_length_keys(edges: np.ndarray, batch_tokens: int) -> Iterator[Arrays]:
    """For each batch, the boundaries that flash attention needs, over its flattened rows."""
    edges = edges.astype(np.int32)
    firsts = (edges % batch_tokens == 0).nonzero()[0]
    longest = np.maximum.reduceat(edges[1:] - edges[:-1], firsts[:-1]).tolist()
    for number, ((first, last), most) in enumerate(zip(pairwise(firsts.tolist()), longest, strict=True)):
        bounds = edges[first : last + 1] - number * batch_tokens
        yield {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": most, "max_length_k": most}
