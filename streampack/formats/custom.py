"""Read files through a format that the user wrote."""

import io
from collections.abc import Iterator, Mapping
from typing import IO, Any

from streampack import custom
from streampack.config import Reading
from streampack.core.records import BadRecord, Record
from streampack.errors import DataError
from streampack.formats.base import Chunk, SequentialFormat, Wanted, chunked
from streampack.storage import ByteStream, File, Reader

_SMALL_VALUE_BYTES = 8


class CustomFile(SequentialFormat):
    """This hands one file to the user's CustomFormat, and cuts its records into chunks."""

    def __init__(self, file: File, reading: Reading) -> None:
        super().__init__(file, reading)
        self.stored_name = custom.identity(reading.format)

    @property
    def version(self) -> None:
        """A custom file has no version, because nothing shows that the user's code is what it was."""

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        file = io.BufferedReader(stream) if isinstance(stream, ByteStream) else stream
        try:
            yield from chunked((_as_record(found), _size(found)) for found in self.reading.format.read(file))
        except ValueError as error:
            raise DataError(f"{self.name}: {error}") from error


def _as_record(found: Any) -> Record | BadRecord:
    return dict(found) if isinstance(found, Mapping) else BadRecord(f"it is a {type(found).__name__}, not a dict")


def _size(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", _SMALL_VALUE_BYTES)
