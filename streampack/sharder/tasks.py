"""Each of the sharder's tasks is a pure function of its arguments that leaves its result in a file.

So any process may run any task, twice if need be, and a job that was killed redoes nothing that ended.
A *spill* is a file of samples in 256 sections, one for each value of one byte of their random keys.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import zstandard

from streampack.core import keyed
from streampack.core.tokens import lengths_of, offsets_of
from streampack.corpus import DocumentChunk
from streampack.errors import DataError
from streampack.sharder.output import Output
from streampack.sharder.reading import Share, even_cuts
from streampack.sharder.samples import from_sample
from streampack.shards import blocks, frames
from streampack.shards.manifest import ShardEntry
from streampack.storage import File, Reader

SECTIONS = 256


class Spill(msgspec.Struct):
    """This says where the sections of one spill file are."""

    name: str
    offsets: list[int]  # of its sections in the file
    sample_bytes: list[int]  # in each section


class Scattered(msgspec.Struct):
    """This says what one reading task wrote, and what became of its records."""

    spills: list[Spill]
    counts: dict[str, int]


class Extent(NamedTuple):
    """An extent is a run of consecutive sections of a spill."""

    name: str
    file_bytes: int
    start: int
    stop: int


@dataclass
class Workspace(Output):
    """A workspace is the output folder, with the tasks that write in it."""

    key: int | None  # None keeps the order
    spill_bytes: int
    level: int | None  # of compression; None for plain tars

    def scatter(self, name: str, share: Share) -> Scattered:
        """Read some of the input into spills."""
        return self.once(name, Scattered, partial(self._scatter, name, share))

    def _scatter(self, name: str, share: Share) -> Scattered:
        spills: list[Spill] = []
        counts = Counter[str]()
        for group in share.groups(self.spill_bytes, counts):
            samples, _, origins, _ = DocumentChunk.join(list(group))
            keys = origins.astype(np.uint64) if self.key is None else keyed.hashes(self.key, origins)
            spills.append(self._spill(f"{name}.{len(spills)}", samples, keys, 0))
            samples.clear()  # before the next are read
        return Scattered(spills, counts)

    def rescatter(self, name: str, extents: list[Extent], depth: int) -> Spill:
        """Divide one section of several spills by the keys' next byte."""
        return self.once(name, Spill, lambda: self._write_spill(name, *self._load(extents), depth))

    def _spill(self, name: str, samples: list[bytes], keys: np.ndarray, depth: int) -> Spill:
        return self.once(name, Spill, partial(self._write_spill, name, samples, keys, depth))

    def _write_spill(self, name: str, samples: list[bytes], keys: np.ndarray, depth: int) -> Spill:
        sizes = lengths_of(samples)
        if self.key is None:
            sections = offsets_of(sizes)[:-1] * SECTIONS // max(1, sizes.sum())
        else:
            sections = keys.astype(">u8").view(np.uint8)[depth::8].astype(np.int64)  # each key's byte at that depth
        members = np.split(np.argsort(sections, kind="stable"), np.cumsum(np.bincount(sections, None, SECTIONS))[:-1])
        # A local disk is faster than any real compression.
        compressor = zstandard.ZstdCompressor(-100 if self.store.is_local else 1, write_checksum=True)
        stored = []
        for chosen in members:
            section = msgspec.msgpack.encode((keys[chosen].tobytes(), [samples[i] for i in chosen.tolist()]))
            frame = compressor.compress(section) if len(chosen) else b""
            stored.append(len(frame).to_bytes(4, "little") + frame if frame else b"")
        self.store.write(self.path(name), b"".join(stored))
        offsets = offsets_of(lengths_of(stored))
        return Spill(name, offsets.tolist(), [int(sizes[chosen].sum()) for chosen in members])

    def _load(self, extents: list[Extent]) -> tuple[list[bytes], np.ndarray]:
        samples, keys, decompressor = list[bytes](), [b""], zstandard.ZstdDecompressor()
        with Reader() as reader:
            files = [File(self.store, self.path(extent.name), extent.file_bytes, None) for extent in extents]
            coming = [
                reader.read_ahead(file, extent.start, extent.stop) for file, extent in zip(files, extents, strict=True)
            ]
            for file in files:
                data = memoryview(coming.pop(0)())
                while data:
                    stop = 4 + int.from_bytes(data[:4], "little")
                    try:
                        section_keys, section = msgspec.msgpack.decode(decompressor.decompress(data[4:stop]))
                    except zstandard.ZstdError as error:
                        raise DataError(f"{file.name} is damaged ({error}). Empty the output folder.") from None
                    keys.append(section_keys)
                    samples += section
                    data = data[stop:]
        return samples, np.frombuffer(b"".join(keys), np.uint64)

    def write_shard(self, number: int, extents: list[Extent], block_bytes: int) -> ShardEntry:
        return self.once(f"shard-{number}", ShardEntry, partial(self._write_shard, number, extents, block_bytes))

    def _write_shard(self, number: int, extents: list[Extent], block_bytes: int) -> ShardEntry:
        samples, keys = self._load(extents)
        samples = [samples[index] for index in np.argsort(keys, kind="stable").tolist()]
        # Blocks are even in text, which is what lanes must share fairly; a sample with none counts its fields.
        sizes = np.array([int.from_bytes(sample[:4], "little") or len(sample) - 4 for sample in samples])
        edges = even_cuts(sizes, max(1, round(sizes.sum() / block_bytes)))

        def packed() -> Iterator[bytes]:
            for start, stop in pairwise(edges):
                keyed_samples = ((b"%06d-%07d" % (number, i), *from_sample(samples[i])) for i in range(start, stop))
                yield blocks.pack_block(keyed_samples) + blocks.END_OF_ARCHIVE * (stop == len(samples))

        data, num_blocks = frames.join_frames(packed(), self.level), len(edges) - 1
        name = f"shard-{number:06d}.tar" + ("" if self.level is None else ".zst")
        self.write(name, data)
        crc32, sha256 = zlib.crc32(data[-frames.table_bytes(num_blocks) :]), hashlib.sha256(data).hexdigest()
        return ShardEntry(name, len(data), num_blocks, len(samples), int(sizes.sum()), crc32, sha256)
