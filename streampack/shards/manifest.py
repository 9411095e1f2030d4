"""A corpus's manifest.json is written last, so its presence means that the corpus is finished."""

from typing import Annotated

import msgspec

from streampack.errors import DataError

MANIFEST_NAME = "manifest.json"
WORK_FOLDER = ".streampack-work"
VERSION = 1


class ShardEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry describes one shard, as the manifest vouches for it."""

    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]  # never a path out of the folder
    num_bytes: int
    num_blocks: Annotated[int, msgspec.Meta(ge=1)]
    num_documents: int
    text_bytes: int
    table_crc32: int
    sha256: str


class Manifest(msgspec.Struct, kw_only=True):
    """A manifest lists a corpus's shards, in order."""

    format: str = "streampack"
    version: int = VERSION
    text_field: str  # what the text was called in the input
    fills_nulls: bool | None = None  # whether the input was tables; None if only some of it was, or that is unknown
    job: str = ""  # a fingerprint of the input and the options
    shards: list[ShardEntry]

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class _Heading(msgspec.Struct):
    format: object = None
    version: object = None


def decode_manifest(data: bytes, name: str) -> Manifest | None:
    """Decode a manifest.json, or give None if it is some other tool's file of that name."""
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format != "streampack":
            return None
        if heading.version != VERSION:
            raise DataError(f"{name} has format version {heading.version}; upgrade streampack to read it")
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        if b"streampack" not in data[:100]:
            return None
        raise DataError(f"{name} is damaged: {error}. Restore it, or shard the corpus again.") from None
