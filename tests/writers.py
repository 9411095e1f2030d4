"""Records as each format's own library writes them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
import zstandard
from helpers import make_texts

TEXTS = ['He said "hi", then; left', "two\nlines\twith a tab", "café 日本 \u2028 🙂", '"Quoted" start', *make_texts(30)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
COMPRESS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
}


def jsonl(rows=RECORDS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows=RECORDS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue().encode()


def tar(members, kind=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=kind) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = content
            archive.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return data.getvalue()


def stock_tar(rows=RECORDS):
    data = io.BytesIO()
    with webdataset.TarWriter(data) as writer:
        for row in rows:
            writer.write({"__key__": f"s{row['id']}", "txt": row["text"], "json": {"id": row["id"]}})
    return data.getvalue()


def wet(rows=RECORDS):
    def record(kind, body):
        return (
            b"WARC/1.0\r\nWARC-Type: %b\r\nWARC-Target-URI: http://a.example\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
            % (kind, len(body), body)
        )

    return record(b"warcinfo", b"about") + b"".join(record(b"conversion", row["text"].encode()) for row in rows)


def columnar(write, rows=RECORDS):
    data = io.BytesIO()
    write(pa.Table.from_pylist(rows), data)
    return data.getvalue()


def parquet(rows=RECORDS, **options):
    return columnar(
        lambda found, data: pq.write_table(found, data, row_group_size=7, write_page_checksum=True, **options), rows
    )


def arrow(rows=RECORDS, new=pa.ipc.new_stream):
    def write(found, data):
        with new(data, found.schema) as writer:
            writer.write_table(found, max_chunksize=7)

    return columnar(write, rows)


WRITERS = {
    "jsonl": jsonl,
    "json.gz": lambda rows=RECORDS: gzip.compress(jsonl(rows)),
    **{
        f"jsonl.{name}": lambda rows=RECORDS, compress=compress: compress(jsonl(rows))
        for name, compress in COMPRESS.items()
    },
    "json": lambda rows=RECORDS: json.dumps(rows, indent=1).encode(),
    "csv": table,
    "tsv": lambda rows=RECORDS: table(rows, delimiter="\t"),
    "parquet": parquet,
    "arrow": arrow,
    "feather": lambda rows=RECORDS: arrow(rows, pa.ipc.new_file),
    "tar": stock_tar,
    "tar.gz": lambda rows=RECORDS: gzip.compress(stock_tar(rows)),
    "tar.zst": lambda rows=RECORDS: COMPRESS["zst"](stock_tar(rows)),
    "warc.wet.gz": lambda rows=RECORDS: gzip.compress(wet(rows)),
}
