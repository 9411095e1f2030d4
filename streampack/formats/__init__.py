"""This package turns files into records. A new format is one module, and one entry in FORMATS."""

from streampack.config import Reading
from streampack.custom import CustomFormat
from streampack.formats.arrow import Arrow, Parquet
from streampack.formats.base import Chunk, FileFormat, Format, Wanted
from streampack.formats.compression import without_compression
from streampack.formats.custom import CustomFile
from streampack.formats.hdf5 import Hdf5
from streampack.formats.jsonl import Json, JsonLines
from streampack.formats.litdata import LitData
from streampack.formats.mds import Mds
from streampack.formats.sample_file import SampleFile
from streampack.formats.table import Table
from streampack.formats.tar import Tar
from streampack.formats.text import PlainText
from streampack.formats.tokens import TokenFile
from streampack.formats.wet import Wet

__all__ = ["BY_EXTENSION", "SAMPLE_FORMATS", "Chunk", "FileFormat", "Format", "Wanted", "format_for", "format_of"]

FORMATS = (JsonLines, Json, PlainText, Table, Parquet, Arrow, Tar, Wet, Hdf5, TokenFile)
BY_EXTENSION: dict[str, type[FileFormat]] = {name: kind for kind in FORMATS for name in kind.extensions}
# These have no extension: their folder's index.json tells them.
SAMPLE_FORMATS: dict[str, type[SampleFile]] = {Mds.stored_name: Mds, LitData.stored_name: LitData}


def format_of(name: str) -> type[FileFormat] | None:
    return BY_EXTENSION.get(without_compression(name).lower().rpartition(".")[2])


def format_for(name: str, reading: Reading) -> type[FileFormat] | None:
    """Choose a file's format by the `format` setting, or else by its name."""
    if isinstance(reading.format, CustomFormat):
        endings = tuple(f".{extension.lower()}" for extension in reading.format.extensions)
        return CustomFile if not endings or without_compression(name).lower().endswith(endings) else None
    return format_of(f".{reading.format}" if reading.format else name)
