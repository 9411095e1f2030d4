"""Cut rows from documents laid end to end. Nothing is dropped, and only a lane's last row is padded.

The price: a document is cut wherever a row ends.
"""

from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streampack.core.tokens import CONTEXT, DOCUMENT, PADDING, SEGMENT, SPECIAL, Tokens
from streampack.errors import ConfigError
from streampack.packing.base import PackContext, Packed, Packing, Positive, RowSpec, with_bos_and_eos


class _Stream(Packing, frozen=True):
    def pack(self, tokens: Tokens, spec: RowSpec, context: PackContext) -> Packed:
        tokens = with_bos_and_eos(tokens, None if spec.style == "row" else spec.bos, spec.eos)
        starts = tokens.offsets[:-1]
        tokens.ids[starts] |= DOCUMENT | SEGMENT
        return tokens.ids

    def rows(self, ticks: np.ndarray, num_rows: int, spec: RowSpec, starts_lane: bool) -> np.ndarray:
        stride, lookahead = self.ticks_per_row(spec), self.lookahead(spec)
        if missing := num_rows * stride + lookahead - len(ticks):
            ticks = np.concatenate([ticks, spec.padding_segment(missing, ticks.dtype)])
        if lookahead:
            return sliding_window_view(ticks, stride + lookahead)[::stride]
        return ticks.reshape(num_rows, stride)


class Concat(_Stream, tag="concat", frozen=True):
    """Each row goes on where the last one ended."""

    suits_any_seq_len: ClassVar[bool] = True
    contiguous: bool = False

    def identity(self) -> dict[str, object]:
        return {"kind": "concat", "contiguous": self.contiguous}

    @property
    def is_contiguous(self) -> bool:
        return self.contiguous

    def ticks_per_row(self, spec: RowSpec) -> int:
        return spec.room if spec.style == "row" else spec.seq_len

    def lookahead(self, spec: RowSpec) -> int:
        return spec.width - spec.seq_len

    def rows(self, ticks: np.ndarray, num_rows: int, spec: RowSpec, starts_lane: bool) -> np.ndarray:
        body = super().rows(ticks, num_rows, spec, starts_lane)
        if spec.style != "row":
            return body
        rows = np.empty((num_rows, spec.seq_len), body.dtype)
        rows[:, spec.num_bos : spec.num_bos + spec.room] = body
        if spec.bos is not None:
            rows[:, 0] = spec.bos | SPECIAL
        if spec.eos is not None:
            is_closed = body[:, -1] & (SPECIAL | PADDING)
            rows[:, -1] = np.where(is_closed, spec.pad | PADDING, spec.eos | SPECIAL)
        return rows


class Window(_Stream, tag="window", frozen=True):
    """Each row starts `stride` tokens after the one before. What they share is context, not targets."""

    rows_overlap: ClassVar[bool] = True
    stride: Positive

    def identity(self) -> dict[str, object]:
        return {"kind": "window", "stride": self.stride}

    def adapt(self, spec: RowSpec) -> RowSpec:
        if self.stride > spec.seq_len:
            raise ConfigError(
                f"packing: a stride of {self.stride} would skip tokens; make it at most seq_len ({spec.seq_len})"
            )
        return spec

    def ticks_per_row(self, spec: RowSpec) -> int:
        return self.stride

    def lookahead(self, spec: RowSpec) -> int:
        return spec.width - self.stride

    def usable_ticks(self, num_ticks: int, spec: RowSpec) -> int:
        return min(num_ticks, max(1, num_ticks - (spec.seq_len - self.stride)))

    def rows(self, ticks: np.ndarray, num_rows: int, spec: RowSpec, starts_lane: bool) -> np.ndarray:
        rows = super().rows(ticks, num_rows, spec, starts_lane).copy()
        later = rows[1:] if starts_lane else rows
        later[:, : self.lookahead(spec)] |= CONTEXT
        later[:, : spec.seq_len - self.stride] &= ~rows.dtype.type(DOCUMENT)  # counted once, in the row before
        return rows
