"""Check every hash and count of a sharded or tokenized corpus."""

import hashlib

import msgspec

from streampack.errors import StreampackError
from streampack.formats.shard import Shard
from streampack.formats.token_index import megatron_index_bytes
from streampack.formats.token_part import TokenPart
from streampack.shards import frames
from streampack.shards.blocks import Block
from streampack.storage import File, Reader

_READ_BYTES = 16 << 20


def find_damage(listed: Shard | TokenPart) -> list[str]:
    return _in_shard(listed) if isinstance(listed, Shard) else _in_part(listed)


def _in_part(part: TokenPart) -> list[str]:
    entry, data = part.entry, part.file
    index_path = data.path.replace(f"{entry.name}.bin", f"{entry.name}.idx")
    index = File(data.store, index_path, megatron_index_bytes(entry.num_documents), None)
    return [*_in_file(data, entry.bin_sha256), *_in_file(index, entry.idx_sha256)]


def _in_file(listed: File, sha256: str) -> list[str]:
    found = hashlib.sha256()
    try:
        file = listed.store.stat(listed.path)
        if file is None or file.size != listed.size:
            return [f"{listed.name} does not have the {listed.size:,} bytes that the manifest's counts give"]
        with Reader() as reader:
            for start in range(0, file.size, _READ_BYTES):
                found.update(reader.read(file, start, min(file.size, start + _READ_BYTES)))
    except StreampackError as error:
        return [str(error)]
    return [] if found.hexdigest() == sha256 else [f"{file.name}: its SHA-256 is not the manifest's"]


def _in_shard(shard: Shard) -> list[str]:
    entry, name = shard.entry, shard.name
    try:
        with Reader() as reader:
            data = reader.read(shard.file, 0, shard.file.size)
    except StreampackError as error:
        return [str(error)]
    damage = [] if hashlib.sha256(data).hexdigest() == entry.sha256 else [f"{name}: its SHA-256 is not the manifest's"]
    try:
        table = shard.seek_table(data[-frames.table_bytes(entry.num_blocks) :])
    except StreampackError as error:
        return [*damage, str(error)]
    sizes, is_whole = [], True
    for number in range(entry.num_blocks):
        try:
            block = Block(table.open_frame(number, data[slice(*table.span(number))]))
            for text, fields in zip(block.texts(), block.fields(), strict=True):
                text.decode(), msgspec.json.decode(fields, type=dict)
                sizes.append(len(text) or len(fields))
        except (StreampackError, ValueError) as error:
            damage.append(str(error) if isinstance(error, StreampackError) else f"{name}, block {number}: {error}")
            is_whole = False
    if is_whole and (len(sizes), sum(sizes)) != (entry.num_documents, entry.text_bytes):
        damage.append(
            f"{name} holds {len(sizes):,} documents of {sum(sizes):,} bytes, and the manifest says "
            f"{entry.num_documents:,} of {entry.text_bytes:,}"
        )
    return damage
