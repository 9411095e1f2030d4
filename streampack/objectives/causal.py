"""The `causal` objective predicts the next token, with each segment isolated the way transformers expects."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from streampack.core import fingerprints, keyed
from streampack.core.rows import Flagged, FlaggedRows
from streampack.core.tokens import CONTEXT, DOCUMENT, PADDING, SEGMENT, SPECIAL, Tokens, distinct
from streampack.errors import ConfigError
from streampack.objectives import base, boundaries, fim, repeats
from streampack.objectives.base import Arrays, Objective
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer
from streampack.tokenize.spelled import KeepingControls, without_spelled_frames

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Causal(Objective, tag="causal", frozen=True):
    """Each token is the target of the one before it."""

    is_causal: ClassVar[bool] = True
    isolate: bool = True
    shift: bool = False
    flatten: bool = False
    loss_on_special: bool = True
    token_type_ids: bool = False
    max_repeats: Annotated[int, msgspec.Meta(ge=2)] | None = None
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

    @property
    def flattens(self) -> bool:
        return self.flatten

    def check_batches(self, packing: Packing) -> None:
        if self.flatten and not self.isolate:
            raise ConfigError(
                "objective: `flatten: true` with `isolate: false` would let each row see the rows before it; "
                "leave one of them out"
            )
        if self.flatten and packing.has_one_document_a_row:
            raise ConfigError(
                f"objective: `flatten: true` with the packing `{packing.kind}` would join padded rows that have no "
                "boundaries, so documents would see each other; use the packing best_fit, or leave `flatten` out"
            )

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
        cuts_text = not isinstance(tokenizer, KeepingControls)  # a cut must not fall inside a token's name
        pieces: list[bytes] = []
        for document, (chance, _, *cuts) in zip(documents, draws, strict=True):
            is_cut = chance < self.fim and cuts_text and type(document) is bytes
            pieces += fim.thirds(document, cuts) if is_cut else [document]
        tokens = self.encode(pieces, tokenizer, spec, counts)
        if len(tokens.lengths) != len(pieces):
            raise ConfigError("`fim` cannot take records that hold several documents")
        encoded = iter((tokens if cuts_text else without_spelled_frames(tokens, spec.bos, spec.eos)).split())
        sentinels = fim.sentinels(tokenizer, self.fim_tokens)
        sequences = []
        for document, (chance, order, *cuts) in zip(documents, draws, strict=True):
            ids = next(encoded)
            if chance < self.fim:
                if cuts_text and type(document) is bytes:
                    parts = [ids, next(encoded), next(encoded)]
                else:  # it is already tokenized
                    parts = np.split(ids, [int(cut * (len(ids) + 1)) for cut in sorted(cuts)])
                ids = fim.rearranged(parts, sentinels, order < self.fim_suffix_first)
            sequences.append(ids)
        rearranged = Tokens.join(sequences)
        if tokens.frames is not None:
            is_split = [draw[0] < self.fim and type(one) is bytes for one, draw in zip(documents, draws, strict=True)]
            rearranged.frames = tokens.frames[np.cumsum(1 + 2 * np.array(is_split)) - 1]
        return rearranged

    def batches(self, given: FlaggedRows, batch_size: int, spec: RowSpec, tokenizer: Tokenizer) -> Iterator[Arrays]:
        rows, widths = base.narrowed(given.tokens, batch_size, spec)
        runs = base.runs_of(len(rows), batch_size, spec)
        flagged = None if spec.pad_to else given.few_flagged
        inputs = rows[:, :-1] if self.shift else rows
        has_boundaries = self.isolate and not spec.pad_to
        if has_boundaries:
            edges = _segment_edges(inputs, None if self.shift else flagged)
            positions = base.positions_by_run(edges, spec.seq_len, runs)
            batch_tokens = batch_size * spec.seq_len
            restart_tokens = batch_tokens if self.flatten else spec.seq_len
            seq_idx = boundaries.seq_idx_by_run(edges, spec.seq_len, runs, restart_tokens)
            variable_lengths = boundaries.variable_length_keys(edges, batch_tokens)
        most_ignored = len(flagged[0]) + batch_size if flagged else rows.size
        may_be_empty = not self.shift and most_ignored >= batch_size * min(widths)

        built = self._by_flagged(rows, runs, flagged) if flagged else self._by_passes(rows, runs)
        for run, (ids, labels) in zip(runs, built, strict=True):
            labels[:, 0] = self.ignore_index
            if self.shift:
                arrays = {"inputs": ids[:, :-1], "targets": labels[:, 1:]}
            else:
                arrays = {"input_ids": ids, "labels": labels}
            if self.token_type_ids:
                arrays["token_type_ids"] = base.segment_numbers(inputs[run], batch_size if self.flatten else 1)
            if spec.pad_to:
                arrays["attention_mask"] = base.attention_mask(inputs[run])
            if has_boundaries:
                arrays["position_ids"] = next(positions)
                arrays["seq_idx"] = next(seq_idx)
            for batch in base.split(arrays, widths[run.start // batch_size : run.stop // batch_size], batch_size):
                if self.flatten:
                    batch = {key: array.reshape(1, -1) for key, array in batch.items()}
                if has_boundaries:
                    batch.update(next(variable_lengths))
                    batch["use_cache"] = False  # with a cache, transformers does not look for packed rows
                if may_be_empty and all((row == self.ignore_index).all() for row in batch["labels"]):
                    batch["num_items_in_batch"] = 1  # transformers then divides by this, not by zero
                yield batch

    def drop_repeats(self, batch: Arrays, rows: np.ndarray) -> np.ndarray | None:
        return repeats.drop_repeats(batch, rows, self.max_repeats, self.ignore_index) if self.max_repeats else None

    def _labels(self, tokens: np.ndarray, ids: np.ndarray) -> np.ndarray:
        unscored = PADDING | CONTEXT
        if self.isolate:
            unscored |= DOCUMENT | SEGMENT
        if not self.loss_on_special:
            unscored |= SPECIAL
        return np.where(tokens & unscored == 0, ids, self.ignore_index)

    def _by_passes(self, rows: np.ndarray, runs: list[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Give each run's ids and labels, by looking at every token's flags."""
        for run in runs:
            ids = base.ids_of(rows[run])
            yield ids, self._labels(rows[run], ids)

    def _by_flagged(
        self, rows: np.ndarray, runs: list[slice], flagged: Flagged
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Give each run's ids and labels by copying its rows, and putting the few flagged tokens right."""
        places, tokens = flagged
        right_ids = base.ids_of(tokens)
        right_labels = self._labels(tokens, right_ids)
        width = rows.shape[1]
        places_in_run = places % (runs[0].stop * width)
        for run, own in zip(runs, base.places_by_run(places, width, runs), strict=True):
            ids = rows[run].astype(np.int64)
            ids.put(places_in_run[own], right_ids[own])
            labels = rows[run].astype(np.int64)  # which reads half as much as a copy would
            labels.put(places_in_run[own], right_labels[own])
            yield ids, labels


def _segment_edges(rows: np.ndarray, flagged: Flagged | None) -> np.ndarray:
    if flagged is None:
        return base.segment_edges(rows)
    places, tokens = flagged
    return distinct(places[tokens >= SEGMENT], np.arange(0, rows.size + 1, rows.shape[1]))
