"""A sample is a record on its way into a shard: its text's length, its text, and its other fields as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from streampack import records
from streampack.records import MISSING, OTHER_CONTENT, Record


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def to_sample(record: Record, text_field: str) -> bytes:
    """Nothing for an empty text. Raises BadRecord."""
    text = b""
    if records.lookup(record, text_field) is not MISSING or not any(name in record for name in OTHER_CONTENT):
        value = records.require(record, text_field, "--text-field")
        if text_field not in OTHER_CONTENT or isinstance(value, str):
            if not (text := records.as_utf8(value, text_field)):
                return b""
            record = _without(record, text_field)
    if "__key__" in record:  # from a tar, whose members are also there under their own names
        record = {name: value for name, value in record.items() if name not in ("txt", "json")}
    try:
        fields = _encode(record)
    except UnicodeError:
        fields = records.as_utf8(json.dumps(record, ensure_ascii=False, default=_plain), "")
        fields = _encode(json.loads(fields))  # which turns NaN into null
    return b"".join((len(text).to_bytes(4, "little"), text, fields))


def _without(record: Mapping[str, Any], field: str) -> Record:
    kept = dict(record)
    name = field if field in record else next((n for n in record if n.lower() == field.lower()), None)
    if name is None:
        outer, _, inner = field.partition(".")
        name = outer if outer in record else next(n for n in record if n.lower() == outer.lower())
        kept[name] = _without(record[name], inner)
    else:
        del kept[name]
    return kept


def from_sample(sample: bytes) -> tuple[bytes, bytes]:
    stop = 4 + int.from_bytes(sample[:4], "little")
    return sample[4:stop], sample[stop:]
