"""Rows cut from one stream of framed documents. Nothing is dropped, and only a lane's last row is padded.

The price: a document is cut wherever a row ends.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streampack.errors import ConfigError
from streampack.packing.base import Frame, Packed, Packing, Positive, Setting, framed
from streampack.tokens import CONTEXT, DOCUMENT, PADDING, SEGMENT, SPECIAL, Tokens


class _Stream(Packing, frozen=True):
    def pack(self, tokens: Tokens, frame: Frame, setting: Setting) -> Packed:
        tokens = framed(tokens, None if frame.style == "row" else frame.bos, frame.eos)
        tokens.ids[tokens.offsets[:-1]] |= DOCUMENT | SEGMENT
        return tokens.ids

    def rows(self, ticks: np.ndarray, num_rows: int, frame: Frame, starts_lane: bool) -> np.ndarray:
        stride, lookahead = self.ticks_per_row(frame), self.lookahead(frame)
        if missing := num_rows * stride + lookahead - len(ticks):
            ticks = np.concatenate([ticks, frame.padding_segment(missing, ticks.dtype)])
        if lookahead:
            return sliding_window_view(ticks, stride + lookahead)[::stride]
        return ticks.reshape(num_rows, stride)


class Concat(_Stream, tag="concat", frozen=True):
    contiguous: bool = False

    def identity(self) -> dict[str, object]:
        return {"kind": "concat", "contiguous": self.contiguous}

    @property
    def is_contiguous(self) -> bool:
        return self.contiguous

    def ticks_per_row(self, frame: Frame) -> int:
        return frame.room if frame.style == "row" else frame.seq_len

    def lookahead(self, frame: Frame) -> int:
        return frame.width - frame.seq_len

    def rows(self, ticks: np.ndarray, num_rows: int, frame: Frame, starts_lane: bool) -> np.ndarray:
        body = super().rows(ticks, num_rows, frame, starts_lane)
        if frame.style != "row":
            return body
        rows, first = np.empty((num_rows, frame.seq_len), body.dtype), int(frame.bos is not None)
        rows[:, first : first + frame.room] = body
        if frame.bos is not None:
            rows[:, 0] = frame.bos | SPECIAL
        if frame.eos is not None:
            is_closed = body[:, -1] & (SPECIAL | PADDING)
            rows[:, -1] = np.where(is_closed, frame.pad | PADDING, frame.eos | SPECIAL)
        return rows


class Window(_Stream, tag="window", frozen=True):
    """Each row starts `stride` tokens after the one before. What they share is context, not targets."""

    stride: Positive

    def identity(self) -> dict[str, object]:
        return {"kind": "window", "stride": self.stride}

    def adapt(self, frame: Frame) -> Frame:
        if self.stride > frame.seq_len:
            raise ConfigError(
                f"packing: a stride of {self.stride} would skip tokens; make it at most seq_len ({frame.seq_len})"
            )
        return frame

    def ticks_per_row(self, frame: Frame) -> int:
        return self.stride

    def lookahead(self, frame: Frame) -> int:
        return frame.width - self.stride

    def usable_ticks(self, num_ticks: int, frame: Frame) -> int:
        return min(num_ticks, max(1, num_ticks - (frame.seq_len - self.stride)))

    def rows(self, ticks: np.ndarray, num_rows: int, frame: Frame, starts_lane: bool) -> np.ndarray:
        rows = super().rows(ticks, num_rows, frame, starts_lane).copy()
        later = rows[int(starts_lane) :]
        later[:, : self.lookahead(frame)] |= CONTEXT
        later[:, : frame.seq_len - self.stride] &= ~rows.dtype.type(DOCUMENT)  # counted once, in the row before
        return rows
