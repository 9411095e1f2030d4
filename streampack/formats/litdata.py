"""Read the files of a LitData folder, which it calls chunks."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from streampack.config import Reading
from streampack.formats import litdata_batches as batches
from streampack.formats import litdata_values
from streampack.formats.sample_columns import Decode, Samples
from streampack.formats.sample_file import Copy, Description, SampleFile, unknown
from streampack.formats.sample_table import SampleTable, table_end
from streampack.storage import File, Reader

_INFLATION = 3  # about how much larger text is than its compressed form
_MAPPINGS = ("builtins.dict", "collections.OrderedDict")
_SEQUENCES = ("builtins.list", "builtins.tuple")
_ARROW_ENCODINGS = frozenset(("str", "int", "float", "bool", "bytes", "json", "pickle"))

Path = list[str | int]


class LitData(SampleFile):
    """This input is one file of a LitData folder. Only its own two ends tell how it stores its samples."""

    stored_name = "LitData"

    def __init__(self, file: File, reading: Reading, description: Description) -> None:
        super().__init__(file, reading, description)
        self.fills_nulls = bool(description.batch_rows)

    @staticmethod
    def listed_in(index: dict[str, Any], name: str) -> list[list[Copy]] | None:
        entries, config = index.get("chunks"), index.get("config")
        if not (isinstance(entries, list) and isinstance(config, dict) and "data_format" in config):
            return None
        loader = config.get("item_loader")
        if loader == "ParquetLoader":  # it lists plain Parquet files
            return None
        if loader not in (None, "PyTreeLoader", "TokensLoader"):
            raise unknown(name, "the item loader", loader)
        if config.get("encryption"):
            raise unknown(name, "the encryption", config["encryption"].get("algorithm"))
        if config.get("compression_level") not in (None, "chunk", "batch", "sample"):
            raise unknown(name, "the compression level", config["compression_level"])
        columns = _columns(config, name) if entries else []
        return [_copies(entry, config, columns) for entry in entries]

    def decoder(self, encoding: str) -> Decode | str | None:
        return litdata_values.decoder(encoding)

    def _ends(self, reader: Reader) -> tuple[bytes | None, bytes | None]:
        """Give the file's head if it has frames, and its tail if it has Arrow rows."""

        def read() -> tuple[bytes | None, bytes | None]:
            size = self.file.size
            if self.compression or size < batches.HEAD.size:
                return None, None
            head = reader.read(self.file, 0, batches.HEAD.size)
            if head.startswith(batches.FRAMED_MAGIC):
                return head, None
            tail = reader.read(self.file, size - batches.TAIL.size, size)
            return None, tail if tail[4:].startswith(batches.ARROW_MAGIC) else None

        return reader.memo.get(self, read)

    def span(self, unit: int, reader: Reader) -> range:
        count, rows = self.description.count, self.description.batch_rows
        if not (rows or any(self._ends(reader))):
            return super().span(unit, reader)
        rows = rows or 1
        num_batches = -(-count // rows)
        return range(*(min(count, num_batches * edge // self.num_units * rows) for edge in (unit, unit + 1)))

    def samples_of(self, unit: int, reader: Reader) -> Iterator[Samples]:
        count, span = self.description.count, self.span(unit, reader)
        head, tail = self._ends(reader)
        if tail:
            yield from batches.arrow_samples(self.file, tail, self.description, span, reader)
        elif head:
            yield from self.decoded(batches.framed_runs(self.file, head, count, span, reader))
        else:
            runs = SampleTable(self.file, count, reader).runs(span)
            yield from self.decoded(
                map(batches.each_decompressed, runs) if self.description.compresses_samples else runs
            )


def _columns(config: dict[str, Any], name: str) -> list[tuple[Path, str, int | None]]:
    """Name the leaves of a sample. One that is a bare value is `text` or `input_ids`, and a tuple's are 0, 1 and on."""
    encodings = config["data_format"]
    if config.get("item_loader") == "TokensLoader":  # which stores only the first
        return [(["input_ids"], encodings[0], None)]
    version, tree = json.loads(config["data_spec"])
    if version != 1:
        raise unknown(name, "a `data_spec` of the version", version)
    bare: Path = ["input_ids" if "numpy" in encodings[0] or "tensor" in encodings[0] else "text"]
    paths = [[str(path[0]), *path[1:]] if path else bare for path in _paths(tree, name)]
    return [(path, encoding, None) for path, encoding in zip(paths, encodings, strict=True)]


def _paths(tree: dict[str, Any], name: str) -> list[Path]:
    kind, children = tree["type"], tree["children_spec"]
    if kind is None:
        return [[]]
    if kind not in (*_MAPPINGS, *_SEQUENCES):
        raise unknown(name, "samples of the type", kind)
    keys: Path = [*map(str, json.loads(tree["context"]))] if kind in _MAPPINGS else [*range(len(children))]
    return [[key, *path] for key, child in zip(keys, children, strict=True) for path in _paths(child, name)]


def _copies(entry: dict[str, Any], config: dict[str, Any], columns: list[tuple[Path, str, int | None]]) -> list[Copy]:
    """List a file's copies. The compressed one leads, so the stream stays when LitData unpacks the other beside it."""
    path, count, size = entry["filename"], entry["chunk_size"], entry["chunk_bytes"]
    compression, level = config.get("compression"), config.get("compression_level")
    # Before index.json named the loader, only the TokensLoader gave a `dim`.
    is_tokens = config.get("item_loader", "TokensLoader" if entry.get("dim") else None) == "TokensLoader"
    plain = Description(LitData.stored_name, count, size, columns, has_sizes=not is_tokens)
    sizes = (size, size + table_end(count))  # early versions left the table out
    if compression and path.endswith(f".{compression}.bin"):
        compressed = Copy(path, (), replace(plain, compression=compression.partition(":")[0]))
        return [compressed, Copy(path.removesuffix(f".{compression}.bin") + ".bin", sizes, plain)]
    if level in ("batch", "sample") or config.get("ipc_compression"):
        plain.plain_bytes *= _INFLATION
    plain.compresses_samples = level == "sample"
    if level == "batch":
        plain.batch_rows = config["compression_batch_size"]
    elif _is_json(config.get("types")) and _ARROW_ENCODINGS.issuperset(config["data_format"]) and not is_tokens:
        plain.batch_rows = batches.ARROW_ROWS
    return [Copy(path, sizes, plain)]


def _is_json(types: object) -> bool:
    """Tell whether samples are dicts with no values but JSON's, which LitData stores as Arrow rows if it can."""
    return isinstance(types, dict) and '"json"' not in json.dumps(types)
