"""A sample is a record on its way into a shard: its text's length, its text, and its other fields as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from streampack.core import records, tokenized
from streampack.core.records import MISSING, OTHER_CONTENT, Record


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def to_sample(record: Record, text_field: str, stored_field: str) -> bytes:
    """Turn a record into a sample, which is empty if its text is, or raise BadRecord.

    `stored_field` is what the new shards will call the text.
    """
    text = b""
    if _has_plain_text(record, text_field):
        text = records.as_utf8(records.require(record, text_field, "--text-field"), text_field)
        if not text:
            return b""
        if text_field in (stored_field, "text"):
            record = _without(record, text_field)
    if "__key__" in record:  # from a tar, whose members are also there under their own names
        record = {name: value for name, value in record.items() if name not in ("txt", "json")}
    try:
        fields = _encode(record)
    except UnicodeError:
        fields = records.as_utf8(json.dumps(record, ensure_ascii=False, default=_plain), "")
        fields = _encode(json.loads(fields))  # which turns NaN into null
    return b"".join((len(text).to_bytes(4, "little"), text, fields))


def _has_plain_text(record: Record, text_field: str) -> bool:
    """Tell whether a record's text can be stored apart.

    If not, the record is kept whole among the fields, which a reader of texts alone would never look at.
    """
    value = records.lookup(record, text_field)
    if value is MISSING:
        return record.keys().isdisjoint(OTHER_CONTENT)
    if text_field == "text" and record.get("input_ids") is not None and tokenized.has_marks(record):
        return False
    if isinstance(value, str):
        return not tokenized.spells_ids(value, text_field)
    return text_field not in OTHER_CONTENT and not tokenized.names_ids(text_field)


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
