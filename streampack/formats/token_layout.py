"""Find what a token file holds, as its header, the files beside it or `dtype` say. Nothing is guessed."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from streampack.errors import ConfigError, DataError, Missing
from streampack.formats.compression import MAGIC_BYTES, found_compression
from streampack.formats.token_index import DatatroveIndex, MegatronIndex, TokenIndex
from streampack.storage import File, Reader

_HEAD_BYTES = 16 << 10
_NPY_MAGIC = b"\x93NUMPY"
_LLM_C_HEAD = struct.Struct("<iii")  # of its 1,024 bytes: magic, version, tokens
_LLM_C_HEAD_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


@dataclass
class Layout:
    dtype: np.dtype
    offset: int = 0  # of the first token
    index: TokenIndex | None = None
    losses: File | None = None  # datatrove's: a byte for each token, 0 where it has no loss

    @property
    def companions(self) -> list[File]:
        return [file for file in (self.index.file if self.index else None, self.losses) if file]


def beside(file: File, ending: str, instead_of: str = "") -> File | None:
    """Find the file whose name has this ending, if there is one. A signed URL has no neighbours."""
    if file.store.is_http and "?" in file.path:
        return None
    stem = file.path[: len(file.path) - len(instead_of)]
    try:
        return file.store.stat(stem + (ending.upper() if file.path[len(stem) :].isupper() else ending))
    except Missing:
        return None


def find_layout(file: File, given: str | None, reader: Reader) -> Layout:
    head = reader.read(file, 0, min(file.size, _HEAD_BYTES))
    layout = _from_npy(file, head) or _from_llm_c(file, head) or _from_index(file, reader)
    if layout and given and layout.dtype.name != given:
        raise ConfigError(f"{file.name} holds {layout.dtype.name}, and `dtype` says {given}: leave `dtype` out")
    if layout is None:
        layout = _flat(file, head, given)
    if file.base_name.lower().endswith(".ds") and (losses := beside(file, ".loss")):
        if losses.size * layout.dtype.itemsize != file.size:
            raise DataError(f"{losses.name} does not have one byte for each token of {file.name}. Restore both.")
        layout.losses = losses
    return layout


def _from_npy(file: File, head: bytes) -> Layout | None:
    if not head.startswith(_NPY_MAGIC):
        return None
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except ValueError as error:
        raise DataError(f"{file.name} is cut or damaged: {error}") from None
    if dtype.kind not in "iu":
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
    _refuse_wider(file, np.frombuffer(head, dtype))
    return Layout(dtype)


def _refuse_wider(file: File, first_ids: np.ndarray) -> None:
    """Refuse ids that are read at half their width. They stay inside the vocabulary, but every other one is near 0."""
    high_halves, low_halves = first_ids[1::2], first_ids[::2]
    if len(high_halves) >= 16 and high_halves.max() < 8 <= np.median(low_halves):
        raise DataError(
            f"{file.name} holds wider ids than {first_ids.dtype.name}: every other one is near 0. Change `dtype`."
        )
