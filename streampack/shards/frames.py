"""A shard has one frame for each block, and then zstd's seek table.

Trust runs down a chain: the manifest holds the table's checksum and the table holds each block's, so a
block that is read alone is known to belong to this corpus. A plain tar has the same table, after its
end-of-archive mark, with CRC-32s in place of zstd's checksums.
"""

import struct
import threading
import zlib
from collections.abc import Iterable

import numpy as np
import zstandard

from streampack.errors import DataError
from streampack.shards.blocks import BLOCK_BYTES

SEEKABLE_MAGIC = struct.pack("<I", 0x8F92EAB1)
_SKIPPABLE_MAGIC = 0x184D2A5E
_HAS_CHECKSUMS = 0x80
_local = threading.local()


def table_bytes(num_blocks: int) -> int:
    return 8 + 12 * num_blocks + 9


def join_frames(blocks: Iterable[bytes], level: int | None) -> bytes:
    """Write blocks as a whole shard, which is a plain tar if `level` is None."""
    # On text, longer matches than zstd's default are no larger, and decompress a sixth faster.
    settings = zstandard.ZstdCompressionParameters.from_level(
        level or 0, source_size=2 * BLOCK_BYTES, min_match=6, write_checksum=True
    )
    compressor = zstandard.ZstdCompressor(compression_params=settings)
    frames, entries = [], []
    for block in blocks:
        frame = block if level is None else compressor.compress(block)
        frames.append(frame)
        entries.append(struct.pack("<III", len(frame), len(block), _checksum(frame, level is not None)))
    size = table_bytes(len(entries))
    padding = bytes(-size % 512 if level is None else 0)
    head = struct.pack("<II", _SKIPPABLE_MAGIC, size - 8)
    foot = struct.pack("<IB", len(entries), _HAS_CHECKSUMS)
    return b"".join([*frames, padding, head, *entries, foot, SEEKABLE_MAGIC])


def _checksum(frame: bytes, is_compressed: bool) -> int:
    """Give a frame's checksum. A zstd frame ends with that of its content, which decompressing verifies."""
    return int.from_bytes(frame[-4:], "little") if is_compressed else zlib.crc32(frame)


class SeekTable:
    """A seek table says where each block's frame is in a shard, and its checksum."""

    def __init__(self, data: bytes, crc32: int, name: str, is_compressed: bool) -> None:
        self._name, self._is_compressed = name, is_compressed
        if zlib.crc32(data) != crc32:
            raise self._damaged("its seek table does not match the manifest")
        self._entries = np.frombuffer(data[8:-9], "<u4").reshape(-1, 3)
        self._stops = np.cumsum(self._entries[:, 0], dtype=np.int64)

    def span(self, block: int) -> tuple[int, int]:
        stop = int(self._stops[block])
        return stop - int(self._entries[block, 0]), stop

    def open_frame(self, block: int, frame: bytes) -> bytes:
        _, size, checksum = self._entries[block].tolist()
        if _checksum(frame, self._is_compressed) != checksum:
            raise self._damaged(f"block {block} has the wrong checksum")
        if not self._is_compressed:
            return frame
        if not hasattr(_local, "decompressor"):
            _local.decompressor = zstandard.ZstdDecompressor()
        try:
            stated = zstandard.get_frame_parameters(frame)
            if stated.content_size != size or not stated.has_checksum:
                raise self._damaged(f"block {block} has the wrong header")
            return bytes(_local.decompressor.decompress(frame, allow_extra_data=False))
        except zstandard.ZstdError as error:
            raise self._damaged(f"block {block}: {error}") from None

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self._name} is damaged: {cause}. Restore it from a copy.")
