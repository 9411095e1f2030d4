"""Files to records. A new format is one module, and one entry in FORMATS."""

from streampack.formats.arrow import Arrow, Parquet
from streampack.formats.base import DECOMPRESSORS, Chunk, FileFormat, Format, Wanted
from streampack.formats.hdf5 import Hdf5
from streampack.formats.jsonl import Json, JsonLines
from streampack.formats.table import Table
from streampack.formats.tar import Tar
from streampack.formats.text import PlainText
from streampack.formats.wet import Wet

__all__ = ["BY_EXTENSION", "Chunk", "Format", "Wanted", "format_of"]

FORMATS = (JsonLines, Json, PlainText, Table, Parquet, Arrow, Tar, Wet, Hdf5)
BY_EXTENSION: dict[str, type[FileFormat]] = {name: kind for kind in FORMATS for name in kind.extensions}


def format_of(name: str) -> type[FileFormat] | None:
    stem, _, extension = name.lower().rpartition(".")
    if extension in DECOMPRESSORS and extension not in BY_EXTENSION:
        extension = stem.rpartition(".")[2]
    return BY_EXTENSION.get(extension)
