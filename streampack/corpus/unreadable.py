"""Refuse files that look like data but would be misread, and say what they really are."""

import re
from collections.abc import Iterable

from streampack.core import naming
from streampack.errors import ConfigError, DataError
from streampack.formats import format_of
from streampack.storage import File, Reader
from streampack.storage.store import LFS_POINTER_SIZES

DELTA_LOG = "_delta_log"
_OLD_ROWS = "whose folder also holds rows that were deleted or replaced. Give its current files as the source"
_OTHER_TOOLS = {
    rf"(^|/){DELTA_LOG}/": f"a Delta table, {_OLD_ROWS}: `deltalake.DeltaTable(path).file_uris()`",
    r"(^|/)metadata/[^/]*\.metadata\.json$": f"an Iceberg table, {_OLD_ROWS}, which `table.scan().plan_files()` lists",
    r"(^|/)\.hoodie/": "a Hudi table, whose folder also holds rows that were replaced. Export it as plain Parquet",
}
_SAMPLE_FILES = {
    "MDS": r"\.mds(\.\w+)?$|(^|/)shard\.\d{5}\.\w+\.meta$",
    "LitData": r"(^|/)chunk-\d+-\d+(-u\d+)?(\.[\w:]+)?\.bin$",
}
_OTHER_COMPRESSIONS = ("lz4", "br", "snappy", "sz", "lzo", "lzma", "7z", "zip", "z")
_LFS_POINTER = b"version https://git-lfs."


def refuse_other_tools(source: str, paths: Iterable[str]) -> None:
    listed = "\n".join(paths)
    for pattern, description in _OTHER_TOOLS.items():
        if re.search(pattern, listed, re.MULTILINE):
            raise ConfigError(f"{source} holds {description}.")


def refuse_unlisted(source: str, paths: Iterable[str]) -> None:
    """Refuse files of MDS and LitData that came without their index.json, since only that says what they hold."""
    listed = "\n".join(path for path in paths if not naming.is_hidden(path))
    for tool, pattern in _SAMPLE_FILES.items():
        if found := re.search(f"^.*({pattern})", listed, re.MULTILINE):
            raise ConfigError(
                f"{source}: {found[0]} is a file of {tool}, which is read through its folder's index.json. "
                "Give that folder as the source. If its index.json is missing or damaged, restore it."
            )


def refuse_other_compression(file: File) -> None:
    stem, _, extension = file.base_name.lower().rpartition(".")
    if extension not in _OTHER_COMPRESSIONS or not format_of(stem):
        return
    remedy = f"Give it as zip://*::{file.name}" if extension == "zip" else "Decompress it, or use gzip or zstd"
    raise ConfigError(f"{file.name} is compressed as .{extension}, which streampack does not read. {remedy}.")


def refuse_pointers(files: Iterable[File]) -> None:
    def refuse(file: File) -> None:
        if reader.read(file, 0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise DataError(f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")

    with Reader() as reader:
        reader.map(refuse, [file for file in files if file.size in LFS_POINTER_SIZES], threads=16)
