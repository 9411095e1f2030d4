"""A corpus's manifest.json is written last, so its presence means that the corpus is finished."""

import re
from typing import Annotated, Literal

import msgspec

from streampack.errors import DataError

MANIFEST_NAME = "manifest.json"
WORK_FOLDER = ".streampack-work"
VERSION = 1
PART_NAME = re.compile(r"tokens-\d{6,}-\d{4,}\.(bin|idx)")

_Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]  # never a path out of the folder


class ShardEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry describes one shard, as the manifest vouches for it."""

    name: _Name
    num_bytes: int
    num_blocks: Annotated[int, msgspec.Meta(ge=1)]
    num_documents: int
    text_bytes: int
    table_crc32: int
    sha256: str


class PartEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry describes one part of a tokenized corpus, which is a `.bin` and an `.idx` of this name."""

    name: _Name
    num_documents: int
    num_tokens: int
    bin_sha256: str
    idx_sha256: str


class _Stored(msgspec.Struct):
    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class Manifest(_Stored, kw_only=True):
    """A manifest lists a corpus's shards, in order."""

    format: str = "streampack"
    version: int = VERSION
    text_field: str  # what the text was called in the input
    fills_nulls: bool | None = None  # whether the input was tables; None if only some of it was, or that is unknown
    job: str = ""  # a fingerprint of the input and the options
    shards: list[ShardEntry]


class TokenManifest(_Stored, kw_only=True):
    """This manifest lists a tokenized corpus's parts, in order."""

    format: str = "streampack-tokens"
    version: int = VERSION
    tokenizer: str  # its digest
    bos: int | None  # that was put around each document
    eos: int | None
    dtype: Literal["uint16", "int32"]
    job: str
    parts: list[PartEntry]


def part_name(share: int, place: int) -> str:
    return f"tokens-{share:06d}-{place:04d}"


class _Heading(msgspec.Struct):
    format: object = None
    version: object = None


def decode_manifest(data: bytes, name: str) -> Manifest | TokenManifest | None:
    """Decode a manifest.json, or give None if it is some other tool's file of that name."""
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format not in ("streampack", "streampack-tokens"):
            return None
        if heading.version != VERSION:
            raise DataError(f"{name} has format version {heading.version}; upgrade streampack to read it")
        if heading.format == "streampack":
            return msgspec.json.decode(data, type=Manifest)
        return msgspec.json.decode(data, type=TokenManifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        if b"streampack" not in data[:100]:
            return None
        raise DataError(f"{name} is damaged: {error}. Restore it, or write the corpus again.") from None
