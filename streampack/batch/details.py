"""A batch keeps the rows that it was made from, and works out its attributes from them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from streampack.delivery.deliver import Delivery
from streampack.errors import StateError
from streampack.objectives import Objective, Preference, base
from streampack.tokenize import Tokenizer


@dataclass(slots=True)
class Details:
    """This is what a batch knows besides its tensors. It stays on the CPU wherever those go."""

    step: int
    rows: np.ndarray  # [rows, width] with their flags, also for a flat batch or a share
    labels: np.ndarray  # those of the batch's own tensors
    sources: np.ndarray
    objective: Objective
    source_names: list[str | None]  # the last is that of an empty row
    # These stay in their process.
    tokenizer: Tokenizer | None
    delivery: Delivery | None
    rows_given: int = 0  # how many of the delivery's rows have been given, with this batch's
    label_bytes: np.ndarray | None = None  # counted before the tokenizer was left behind
    share: np.ndarray | None = None  # the columns of the whole batch that it holds, if it was sharded
    repeated: np.ndarray | None = None  # the targets that each row lost to `max_repeats`
    pair_values: dict[str, np.ndarray] | None = None  # None unless the rows hold preference pairs

    @property
    def own(self) -> slice:
        """The batch's rows lie here among the delivery's."""
        return slice(self.rows_given - len(self.rows), self.rows_given)

    @property
    def columns(self) -> np.ndarray:
        """The batch's tensors hold these columns of the whole batch, in rising order."""
        if self.share is not None:
            return self.share
        return np.arange(self.rows.size if self.objective.flattens else self.rows.shape[1])

    @property
    def shares_prompts(self) -> bool:
        return isinstance(self.objective, Preference) and self.objective.share_prompt

    def laid_out(self, by_row: np.ndarray) -> np.ndarray:
        """Give a value for each token of `rows` the shape that the batch's tensors have."""
        whole = self._joined(by_row)
        return whole if self.share is None else whole.take(self.share, axis=1)

    def whole_segments(self) -> np.ndarray:
        """Number the segment of every token in the whole batch, also of those outside a share."""
        num_joined = len(self.rows) if self.objective.flattens else 1
        return self._joined(base.segment_numbers(self.rows, num_joined))

    def bytes_of_labels(self) -> np.ndarray:
        """Count the UTF-8 bytes that each label stands for. A class or an ignored label has none."""
        if self.label_bytes is not None:
            return self.label_bytes
        if self.tokenizer is None:
            raise StateError("this batch has no `target_bytes`: its labels are not ids that its tokenizer can decode")
        found = np.zeros(self.labels.shape, np.uint16)
        if self.labels.ndim > 1:
            is_target = self.labels != self.objective.ignore_index
            found[is_target] = self.tokenizer.piece_bytes[self.labels[is_target]]
        return found

    def for_sending(self) -> Details:
        """Return a copy that can go to another process, without the tokenizer and the stream."""
        sent = replace(self, tokenizer=None, delivery=None)
        with suppress(Exception):  # the user's own labels or tokenizer may not allow it, and still make a good batch
            sent.label_bytes = self.bytes_of_labels()
        return sent

    def _joined(self, by_row: np.ndarray) -> np.ndarray:
        return by_row.reshape(1, -1) if self.objective.flattens else by_row
