"""A batch goes to another process as narrow arrays in the message itself.

A worker sends those far sooner than a shared file for each tensor. The ids go first, and any other array that
is much like them goes as its differences from them.
"""

import multiprocessing
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from streampack.batch.details import Details
from streampack.core.compact import Compact, compact, expanded
from streampack.tokenize import Tokenizer

# Every key in order, with None for each array; those arrays; and the details. A plain tuple pickles soonest.
Message = tuple[dict[str, Any], dict[str, Compact], tuple[Any, ...] | None]


def to_message(values: Mapping[str, Any], details: Details | None, serial: int | None = None) -> Message:
    """Pack a batch for sending. `serial` is its tokenizer's serial number, if the receiver has that tokenizer."""
    arrays = {key: value.numpy() for key, value in values.items() if _is_cpu_integers(value)}
    others = {**values, **dict.fromkeys(arrays)}
    ids = next(iter(arrays.values()), None)
    compacted = {key: compact(array, None if array is ids else ids) for key, array in arrays.items()}
    if details is None:
        return others, compacted, None
    loses_tokenizer = details.tokenizer is not None and serial is None
    target_bytes = details.count_target_bytes() if loses_tokenizer else details.target_bytes
    own_arrays = (compact(details.rows, ids), compact(details.labels, ids), compact(details.sources))
    share = None if details.share is None else compact(details.share)
    own = (details.step, details.objective, details.source_names, serial, target_bytes, own_arrays, share)
    return others, compacted, own


def from_message(message: Message) -> tuple[dict[str, Any], Details | None]:
    """Give back the keys and the details of the batch that was packed."""
    values, compacted, own = message
    ids = None
    for key, sent in compacted.items():
        array = expanded(sent, ids)
        ids = array if ids is None else ids
        values[key] = torch.from_numpy(array)
    if own is None:
        return values, None
    step, objective, names, serial, target_bytes, arrays, sent_share = own
    rows, labels, sources = (expanded(sent, ids) for sent in arrays)
    tokenizer = None if serial is None else Tokenizer.by_serial(serial)
    share = None if sent_share is None else expanded(sent_share)
    return values, Details(step, rows, labels, sources, objective, names, tokenizer, None, 0, target_bytes, share)


def serial_in_parent(details: Details | None) -> int | None:
    """In a DataLoader's worker, give the serial number of the batch's tokenizer if the parent process has it too.

    The parent can then work out `target_bytes` if it is ever asked for, which spares the worker the work.
    """
    tokenizer = details.tokenizer if details else None
    parent = multiprocessing.parent_process()
    if tokenizer and get_worker_info() and parent and tokenizer.home == parent.pid:
        return tokenizer.serial
    return None


def _is_cpu_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.int64, torch.int32)
