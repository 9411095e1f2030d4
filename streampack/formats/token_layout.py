"""Find what a token file holds, as its header, the files beside it or `dtype` say. Nothing is guessed."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from streampack.errors import ConfigError, DataError
from streampack.formats.compression import MAGIC_BYTES, found_compression
from streampack.formats.token_index import DatatroveIndex, MegatronIndex, TokenIndex
from streampack.formats.token_neighbours import beside, mask_of, words_in
from streampack.storage import File, Reader

_HEAD_BYTES = 16 << 10
_NPY_MAGIC = b"\x93NUMPY"
_LLM_C_HEAD = struct.Struct("<iii")  # of its 1,024 bytes: magic, version, tokens
_LLM_C_HEAD_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# A width, the value below which its ids lie, and how many must do so for that to be no chance.
_WIDER = (("int64", 1 << 24, 3), ("uint32", 1 << 19, 16), ("uint16", 1 << 11, 16))
_NO_MASK = "Restore both files. If it does not give the loss, move it away."


@dataclass
class Layout:
    dtype: np.dtype
    offset: int = 0  # of the first token
    index: TokenIndex | None = None
    mask: Mask | None = None
    sha256: str = ""  # from a manifest; for the cache, it stands in for the version of a file that has none

    @property
    def companions(self) -> list[File]:
        return [own.file for own in (self.index, self.mask) if own]


@dataclass
class Mask:
    """A mask has a number for each token of another file: 0 or 1, or else a label, which is the id or negative."""

    file: File
    dtype: np.dtype
    offset: int

    def between(self, start: int, stop: int, reader: Reader) -> np.ndarray:
        first, last = (self.offset + token * self.dtype.itemsize for token in (start, stop))
        return np.frombuffer(reader.read(self.file, first, last), self.dtype)

    def has_loss(self, ids: np.ndarray, start: int, reader: Reader) -> np.ndarray:
        """Tell which of these ids, which begin at token `start`, have a loss."""
        values = self.between(start, start + len(ids), reader)
        is_labels = self.dtype.itemsize > 1 and {"mask", "masks", "loss"}.isdisjoint(words_in(self.file.base_name))
        has_loss: np.ndarray = values.astype(ids.dtype) == ids if is_labels else values == 1
        is_known = has_loss | (values < 0 if is_labels else values == 0)
        if not is_known.all():
            at = int(is_known.argmin())
            expected = f"the token's id ({ids[at]}) or negative" if is_labels else "0 or 1"
            raise DataError(f"{self.file.name}: number {start + at:,} is {values[at]}, not {expected}. {_NO_MASK}")
        return has_loss


def find_layout(file: File, given: str | None, reader: Reader) -> Layout:
    head = reader.read(file, 0, min(file.size, _HEAD_BYTES))
    mask = mask_of(file)
    layout = _declared(file, head, reader)
    if layout and layout.dtype.kind not in "iu":
        raise DataError(f"{file.name} holds {layout.dtype.name}, not token ids")
    if layout and given and layout.dtype.name != given:
        raise ConfigError(f"{file.name} holds {layout.dtype.name}, and `dtype` says {given}: leave `dtype` out")
    if layout is None:
        layout = _flat(file, head, given)
    if mask and (num_tokens := (file.size - layout.offset) // layout.dtype.itemsize):
        layout.mask = _mask(mask, file, num_tokens, reader)
    return layout


def _declared(file: File, head: bytes, reader: Reader) -> Layout | None:
    return _from_npy(file, head) or _from_llm_c(file, head) or _from_index(file, reader)


def _mask(file: File, data: File, num_tokens: int, reader: Reader) -> Mask:
    layout = _declared(file, reader.read(file, 0, min(file.size, _HEAD_BYTES)), reader)
    if layout is None:
        width = file.size // num_tokens
        is_wide = width in (2, 4, 8) and not file.base_name.lower().endswith(".loss")
        layout = Layout(np.dtype(f"<i{width}" if is_wide else "u1"))
    if file.size != layout.offset + num_tokens * layout.dtype.itemsize:
        raise DataError(f"{file.name} does not have one number for each token of {data.name}. {_NO_MASK}")
    return Mask(file, layout.dtype, layout.offset)


def _from_npy(file: File, head: bytes) -> Layout | None:
    if not head.startswith(_NPY_MAGIC) and b"'fortran_order'" not in head[:128]:
        return None
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy parses the header as Python, and lets the parser's own errors through
        raise DataError(f"{file.name} is cut or damaged in its header: {error}. Restore it.") from None
    if dtype.kind not in "iubf":
        raise DataError(f"{file.name} holds {dtype.name}, not token ids")
    if sum(size > 1 for size in shape) > 1:
        raise DataError(
            f"{file.name} has the shape {shape}, and cannot say whether its rows are padded. If they are "
            "not, save it flat, with `.ravel()`. If they are, save `input_ids` and `attention_mask` as HDF5."
        )
    return _counted(file, Layout(dtype, stream.tell()), int(np.prod(shape)))


def _from_llm_c(file: File, head: bytes) -> Layout | None:
    magic, version, num_tokens = _LLM_C_HEAD.unpack_from(head.ljust(_LLM_C_HEAD.size))
    dtype = _LLM_C_DTYPES.get((magic, version))
    return _counted(file, Layout(np.dtype(dtype), _LLM_C_HEAD_BYTES), num_tokens) if dtype else None


def _counted(file: File, layout: Layout, num_tokens: int) -> Layout:
    expected = layout.offset + num_tokens * layout.dtype.itemsize
    if file.size != expected:
        raise DataError(f"{file.name} is cut or damaged: it has {file.size:,} bytes, and its header says {expected:,}")
    return layout


def _from_index(file: File, reader: Reader) -> Layout | None:
    name = file.base_name.lower()
    index: TokenIndex
    if name.endswith(".bin") and (found := beside(file, ".idx", instead_of=".bin")):
        index = MegatronIndex(found, file, reader)
    elif name.endswith(".ds") and (found := beside(file, ".index")):
        index = DatatroveIndex(found, file, reader)
    else:
        return None
    return Layout(index.dtype, index=index)


def _flat(file: File, head: bytes, given: str | None) -> Layout:
    if given is None:
        compression = found_compression(head[:MAGIC_BYTES])
        raise ConfigError(
            f"{file.name} has no header and no index beside it, so it does not say how wide a token is. "
            'Set `dtype`: nanoGPT writes "uint16", and OLMo "uint32".'
            + (f" It seems to be compressed as .{compression.extension}: if so, undo that." if compression else "")
        )
    dtype = np.dtype(given).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise DataError(f"{file.name} is cut, or does not hold {given}: its {file.size:,} bytes are no whole number")
    refuse_wider(file, head, dtype)
    return Layout(dtype)


def refuse_wider(file: File, head: bytes, given: np.dtype) -> None:
    """Refuse ids that are read at a part of their width. They stay inside the vocabulary, but most are near 0."""
    for name, limit, least_count in _WIDER:
        wide = np.dtype(name).newbyteorder("<")
        if wide.itemsize <= given.itemsize or file.size % wide.itemsize:
            continue
        ids = np.frombuffer(head, wide)
        if len(ids) >= least_count and 0 <= ids.min() < ids.max() < limit and np.median(ids[ids > 0]) >= 8:
            raise DataError(
                f'{file.name} holds wider ids than {given.name}: their upper bytes are near 0. Set `dtype` to "{name}".'
            )
