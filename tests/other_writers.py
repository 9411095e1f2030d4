"""Writers of MDS and LitData folders, whose files equal those of mosaicml-streaming 0.13 and litdata 0.2.78."""

import bz2
import gzip
import hashlib
import json
import pickle
import struct
from compression import zstd
from itertools import accumulate, batched

import numpy as np
import pyarrow as pa
import xxhash

COMPRESS = {"zstd": zstd.compress, "gz": gzip.compress, "bz2": bz2.compress}


def words(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def with_table(samples, between=b""):
    offsets = accumulate(map(len, samples), initial=4 * (len(samples) + 2) + len(between))
    return words(len(samples), *offsets) + between + b"".join(samples)


def mds_array(array):
    width = int(len(array) > 255)
    return bytes([4 | width]) + len(array).to_bytes(1 << width, "little") + array.tobytes()


MDS_ENCODERS = {
    "str": str.encode,
    "bytes": bytes,
    "int": struct.Struct("<q").pack,
    "json": lambda value: json.dumps(value).encode(),
    "pkl": pickle.dumps,
    "ndarray:int32": mds_array,
}


def write_mds(folder, records, columns, per_file=100_000, compression=None, hashes=()):
    folder.mkdir(parents=True)
    names = sorted(columns)
    settings = {
        "column_names": names,
        "column_encodings": [columns[name] for name in names],
        "column_sizes": [8 if columns[name] == "int" else None for name in names],
        "compression": compression,
        "format": "mds",
        "hashes": list(hashes),
        "size_limit": 1 << 26,
        "version": 2,
    }

    def sample(record):
        values = {name: MDS_ENCODERS[columns[name]](record[name]) for name in names}
        return words(*(len(values[name]) for name in names if columns[name] != "int")) + b"".join(values.values())

    def described(name, data):
        digests = {one: getattr(xxhash if "xxh" in one else hashlib, one)(data).hexdigest() for one in hashes}
        return {"basename": name, "bytes": len(data), "hashes": digests}

    entries = []
    for number, own in enumerate(batched(records, per_file, strict=False)):
        name = f"shard.{number:05}.mds"
        data = with_table(list(map(sample, own)), json.dumps(settings, sort_keys=True).encode())
        entries.append({**settings, "samples": len(own), "raw_data": described(name, data), "zip_data": None})
        if compression:
            name, data = f"{name}.{compression}", COMPRESS[compression](data)
            entries[-1]["zip_data"] = described(name, data)
        (folder / name).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder


def litdata_value(value):
    if isinstance(value, np.ndarray):
        return "no_header_numpy:2", value.astype("<i4").tobytes()
    if isinstance(value, int):
        return "int", struct.pack("<q", value)
    return ("str", value.encode()) if isinstance(value, str) else ("pickle", pickle.dumps(value))


def framed(samples):
    groups = list(batched(samples, 256, strict=False))
    frames = [zstd.compress(b"".join(group), 4) for group in groups]
    head = b"LDFZ01\0\0\1\0\0\0" + words(len(samples), 256, len(frames), *accumulate(map(len, samples), initial=0))
    at = len(head) + 24 * len(frames)
    for number, (group, frame) in enumerate(zip(groups, frames, strict=True)):
        head += struct.pack("<IIQII", 256 * number, len(group), at, len(frame), sum(map(len, group)))
        at += len(frame)
    return head + b"".join(frames)


def arrow_rows(records, compression):
    table, sink = pa.Table.from_pylist(list(records)), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, 256)
    rows = sink.getvalue().to_pybytes()
    return with_table([b""] * len(records)) + rows + words(len(rows)) + b"LDARW01\0"


def write_litdata(folder, records, layout="plain", per_file=100_000):
    """`layout` is plain, tokens, arrow, arrow-zstd, or how much zstd takes at once: chunk, batch or sample."""
    folder.mkdir(parents=True)

    def leaves(record):
        return [litdata_value(value) for value in (record.values() if isinstance(record, dict) else [record])]

    def sample(record):
        values = [data for _, data in leaves(record)]
        data = (b"" if layout == "tokens" else words(*map(len, values))) + b"".join(values)
        return zstd.compress(data, 4) if layout == "sample" else data

    entries = []
    for number, own in enumerate(batched(records, per_file, strict=False)):
        if layout.startswith("arrow"):
            data = arrow_rows(own, "zstd" if layout == "arrow-zstd" else None)
        else:
            data = (framed if layout == "batch" else with_table)(list(map(sample, own)))
        name = f"chunk-0-{number}{'.zstd' if layout == 'chunk' else ''}.bin"
        (folder / name).write_bytes(zstd.compress(data, 4) if layout == "chunk" else data)
        dim = sum(map(len, own)) if layout == "tokens" else None
        entries.append({"chunk_bytes": len(data), "chunk_size": len(own), "dim": dim, "filename": name})
    first, tree = records[0], {"type": None, "context": None, "children_spec": []}
    if isinstance(first, dict):
        tree = {"type": "builtins.dict", "context": json.dumps(list(first)), "children_spec": [tree] * len(first)}
    encodings = [encoding for encoding, _ in leaves(first)]
    config = {
        "compression": "zstd" if layout in ("chunk", "batch", "sample") else None,
        "compression_level": layout if layout in ("batch", "sample") else None,
        "compression_batch_size": 256 if layout == "batch" else None,
        "ipc_compression": "zstd" if layout == "arrow-zstd" else None,
        "data_format": encodings,
        "data_spec": json.dumps([1, tree]),
        "encryption": None,
        "item_loader": "TokensLoader" if layout == "tokens" else "PyTreeLoader",
    }
    if layout.startswith("arrow"):
        config["types"] = dict(zip(first, encodings, strict=True))
    (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": config}))
    return folder
