"""Read streampack's own shards. A unit is a block, which one ranged read fetches."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import msgspec

from streampack.core.records import Record, guess_filled_nulls
from streampack.formats.base import Chunk, Format, Wanted
from streampack.shards.blocks import Block
from streampack.shards.frames import SeekTable, table_bytes
from streampack.shards.manifest import Manifest, ShardEntry
from streampack.storage import File, Reader, Store


class Shard(Format):
    """This input is one shard of a corpus that has a manifest."""

    file: File
    has_even_units = True

    def __init__(self, store: Store, folder: str, entry: ShardEntry, manifest: Manifest, real_folder: str) -> None:
        self.file = File(store, store.join(folder, entry.name), entry.num_bytes, None)
        self.entry, self.text_field = entry, manifest.text_field
        self.fills_nulls = manifest.fills_nulls
        self._folder = real_folder
        self.num_units, self.text_bytes = entry.num_blocks, entry.text_bytes

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.file.name

    @property
    def identity(self) -> Hashable:
        return self._folder, self.entry.name

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        return self._read(unit, reader.ahead(self.file, lambda: self._fetch(unit, reader)), wanted)

    def seek_table(self, data: bytes) -> SeekTable:
        return SeekTable(data, self.entry.table_crc32, self.name, self.entry.name.endswith(".zst"))

    def _fetch(self, unit: int, reader: Reader) -> tuple[SeekTable, bytes]:
        file, identity = self.file, self.entry.sha256
        start = file.size - table_bytes(self.num_units)
        table = reader.memo.get(self, lambda: self.seek_table(reader.read(file, start, file.size, identity)))
        return table, reader.read(file, *table.span(unit), identity)

    def _read(self, unit: int, fetch: Callable[[], tuple[SeekTable, bytes]], wanted: Wanted) -> Iterator[Chunk]:
        table, frame = fetch()
        yield wanted.chunk(partial(self._chunk, Block(table.open_frame(unit, frame))))

    def _chunk(self, block: Block, wanted: Wanted) -> Chunk:
        texts = block.texts()
        if wanted.text_field in ("text", self.text_field) and all(texts):
            return Chunk(texts, "texts")
        records: list[Record] = msgspec.json.decode(b"[%b]" % b",".join(block.fields()))
        for record, text in zip(records, texts, strict=True):
            if text:
                record[self.text_field] = text.decode()
                record.setdefault("text", record[self.text_field])
        return Chunk(records)

    def filled_nulls(self, record: Record) -> set[Any]:
        return guess_filled_nulls(record) if self.fills_nulls is None else super().filled_nulls(record)

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        table, frame = self._fetch(unit, reader)
        block = Block(table.open_frame(unit, frame))
        identifier = msgspec.json.decode(block.fields()[index]).get("id")
        return f"sample {block.key(index)}" + ("" if identifier is None else f" (id {identifier})")

    def fingerprint(self, reader: Reader | None) -> object:
        return self.entry.sha256

    @property
    def version(self) -> object:
        return self.entry.sha256
