"""Check every hash and count of a sharded corpus."""

import hashlib

import msgspec

from streampack.errors import StreampackError
from streampack.formats.shard import Shard
from streampack.shards import frames
from streampack.shards.blocks import Block
from streampack.storage import Reader


def find_damage(shard: Shard) -> list[str]:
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
