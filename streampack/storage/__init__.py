"""This package reads bytes from anywhere that fsspec reaches. Every read is a range, so no file stays open."""

from streampack.storage.reader import Reader
from streampack.storage.store import File, Store
from streampack.storage.stream import ByteStream

__all__ = ["ByteStream", "File", "Reader", "Store"]
