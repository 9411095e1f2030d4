"""Read the MDS files of Mosaic's streaming library."""

from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from streampack.formats.compression import COMPRESSIONS
from streampack.formats.sample_columns import MEDIA, PICKLED, Decode, from_json, number
from streampack.formats.sample_file import HASHES, Copy, Description, SampleFile, unknown

_VERSION = 2
# An array's type is stored as its bits, plus 1 if it is signed or 2 if it is a float.
_DTYPES = {
    bits + kind: f"{name}{bits}"
    for kind, name in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (name, bits) != ("float", 8)
}
_IMAGES = ("pil", "jpeg", "png", "jpeg_array", "jpegarray", "list[pil]", "list[jpeg]", "list[png]")
_DECODERS: dict[str, Decode | str] = {
    "str": bytes.decode,
    "bytes": bytes,
    "json": from_json,
    "int": number("int64"),
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda stored: Decimal(stored.decode()),
    "pkl": PICKLED,
    **{name: number(name) for name in _DTYPES.values()},
    **dict.fromkeys(_IMAGES, MEDIA),
}


class Mds(SampleFile):
    """This input is one file of an MDS folder."""

    stored_name = "Mds"

    @staticmethod
    def listed_in(index: dict[str, Any], name: str) -> list[list[Copy]] | None:
        entries = index.get("shards")
        if not (isinstance(entries, list) and all(isinstance(one, dict) and "raw_data" in one for one in entries)):
            return None
        for described in (index, *entries):
            if described["version"] != _VERSION:
                raise unknown(name, "the MDS version", described["version"])
        return [_copies(entry, name) for entry in entries]

    def decoder(self, encoding: str) -> Decode | str | None:
        kind, dtype, shape, *_ = *encoding.split(":", 2), "", ""
        if kind != "ndarray":
            return _DECODERS.get(encoding)
        sizes = shape.split(",") if shape else []
        if dtype not in ("", *_DTYPES.values()) or not all(size.strip().isdecimal() for size in sizes):
            return None
        return partial(_array, dtype, list(map(int, sizes)))


def _copies(entry: dict[str, Any], name: str) -> list[Copy]:
    """List a file's copies. The compressed one leads, so the stream stays when Mosaic unpacks the other beside it."""
    if entry["format"] != "mds":
        raise unknown(name, "files of the format", entry["format"])
    described = zip(entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True)
    columns = [([column], encoding, size) for column, encoding, size in described]
    plain = Description(Mds.stored_name, entry["samples"], entry["raw_data"]["bytes"], columns)

    def copy(stored: dict[str, Any], compression: str | None) -> Copy:
        hashes = stored.get("hashes") or {}
        algorithm = next((one for one in (*HASHES, *hashes) if one in hashes), None)
        checksum = (algorithm, hashes[algorithm]) if algorithm else None
        return Copy(stored["basename"], (stored["bytes"],), replace(plain, compression=compression, checksum=checksum))

    copies = [copy(entry["raw_data"], None)]
    if entry.get("zip_data"):
        compression = entry["compression"].partition(":")[0]
        copies.insert(0 if compression in COMPRESSIONS else 1, copy(entry["zip_data"], compression))
    return copies


def _array(dtype: str, shape: list[int], stored: bytes) -> np.ndarray:
    """Decode an array, which starts with whatever its column leaves open: its type, and then its shape."""
    at = 0
    if not dtype:
        dtype = _DTYPES[stored[0]]
        at = 1
    if not shape:
        rank, width = stored[at] >> 2, 1 << (stored[at] & 3)
        shape = np.frombuffer(stored, f"<u{width}", rank, at + 1).tolist()
        at += 1 + rank * width
    return np.frombuffer(stored, dtype, offset=at).reshape(shape)
