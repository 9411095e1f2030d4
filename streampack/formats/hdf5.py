"""Read HDF5 files of token ids, which have one example in each row of `input_ids`, and its masks beside it."""

from collections.abc import Iterator

from streampack.errors import DataError, import_extra
from streampack.formats.base import CHUNK_BYTES, Chunk, FileFormat, Wanted
from streampack.storage import ByteStream, Reader

_FIELDS = {
    "attention_masks": "attention_mask",
    "input_mask": "attention_mask",
    "special_tokens_masks": "special_tokens_mask",
}


class Hdf5(FileFormat):
    """An HDF5 file's record is a row of each array."""

    extensions = ("hdf5", "h5")
    stored_name = "Hdf5"
    record_word = "row"

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        import_extra("h5py", "hdf5")

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        h5py = import_extra("h5py", "hdf5")
        with self.reporting_damage(KeyError), h5py.File(ByteStream(reader, self.file), rdcc_nbytes=8 << 20) as file:
            # Links and external storage would read files that the user never named.
            names = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            arrays = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
            arrays = {name: array for name, array in arrays.items() if not (array.external or array.is_virtual)}
            ids = arrays.get("input_ids")
            if ids is None or not ids.shape:
                raise DataError(f"{self.name} has no `input_ids` array, only {list(arrays)}")
            columns = {_FIELDS.get(name, name): a for name, a in arrays.items() if a.shape[:1] == ids.shape[:1]}
            rows = max(1, CHUNK_BYTES // (4 * (ids.shape[1] if ids.ndim > 1 else 512)))
            for start in range(0, len(ids), rows):
                values = [array[start : start + rows] for array in columns.values()]
                yield Chunk([dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)])
