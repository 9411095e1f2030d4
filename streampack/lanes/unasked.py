"""Refuse a source on which a default would change what is learnt, until a setting says what is meant.

Every rank judges the same sample. A source that opens unread is judged by what each lane reads first instead.
"""

import logging
import re
from collections import Counter
from itertools import islice

import numpy as np

from streampack.core.tokens import CONTEXT, Tokens, ranges
from streampack.corpus.filters import Filters
from streampack.errors import ConfigError
from streampack.lanes.glance import Glance
from streampack.lanes.recipe import Recipe
from streampack.lanes.sample import RECORD_BYTES
from streampack.lanes.source import Source
from streampack.packing import pairs
from streampack.storage import Reader
from streampack.tokenize.spelled import keeping_controls

log = logging.getLogger("streampack")

_SAMPLE_BYTES = 1 << 20
_LEAST_UNITS = 4
_MOST_UNITS = 32
_STRAY_MENTIONS = 8  # so few say nothing about how even a tiny corpus was written
_MOST_LOST_SHARE = 1 / 20
_ID_LIST = re.compile(rb"\[\s*\d++(?:[,\s]++\d++)++\s*\]")


def check_defaults(source: Source, recipes: list[Recipe], filters: Filters, label: str, reader: Reader) -> str:
    """Raise ConfigError if `special_tokens` or `overflow` must be set. Return a note on any smaller loss."""
    checks_spelling = source.config.special_tokens is None and not source.opens_unread
    truncating = [recipe for recipe in recipes if recipe.truncates_unasked]
    if not checks_spelling and not truncating:
        return ""
    documents = _sample(source, filters, reader)
    if checks_spelling:
        _refuse_spelled_ids(documents, label)
        _refuse_spelled_controls(source.recipe, documents, label)
    if not truncating or not documents:
        return ""
    recipe = min(truncating, key=lambda one: one.spec.room)
    return _check_truncation(recipe, recipe.tokenize(documents, Counter())[0], label)


def check_first_slice(source: Source, documents: list[bytes]) -> None:
    """Judge the spelling of a source that was not sampled, by the first documents that a lane reads of it."""
    if source.config.special_tokens is None and source.opens_unread:
        _refuse_spelled_ids(documents, source.description)
        _refuse_spelled_controls(source.recipe, documents, source.description)


def _refuse_spelled_ids(documents: list[bytes], label: str) -> None:
    found = [document for document in documents if type(document) is bytes and _ID_LIST.fullmatch(document)]
    if 2 * len(found) > len(documents):
        raise ConfigError(
            f"most documents of {label} are lists of numbers in a text, such as {found[0][:40].decode()!r}. If they "
            'are token ids, call their field `input_ids`. Set special_tokens="text" to keep them as plain text.'
        )


def _refuse_spelled_controls(recipe: Recipe, documents: list[bytes], label: str) -> None:
    pattern = keeping_controls(recipe.tokenizer).pattern
    found = [names for document in documents if type(document) is bytes and (names := pattern.findall(document))]
    # One text may be a whole corpus with separators. One conversation is only what somebody typed.
    num_mentions = len(found) if recipe.is_chat else sum(map(len, found))
    # Where documents are lines or paragraphs, a separator is a document by itself.
    num_alone = sum(type(document) is bytes and bool(pattern.fullmatch(document)) for document in documents)
    if num_alone <= _STRAY_MENTIONS and (2 * len(found) <= len(documents) or num_mentions <= _STRAY_MENTIONS):
        return
    commonest = Counter(name for names in found for name in names).most_common(3)
    remedy = 'Set special_tokens="keep" to read them as those tokens'
    if not recipe.can_keep_special_tokens:
        remedy = "Remove them with `transform`, since the chat template writes its own"
    raise ConfigError(
        f"{len(found):,} of {len(documents):,} sampled documents of {label} spell special tokens, such as "
        f"{', '.join(name.decode() for name, _ in commonest)}. A chat template or a separator may have put them "
        f'there, and as plain text they would not teach a model to stop. {remedy}, or set special_tokens="text" '
        "to keep them as plain text."
    )


def _check_truncation(recipe: Recipe, tokens: Tokens, label: str) -> str:
    lengths, room = tokens.lengths, recipe.spec.room
    is_target = tokens.ids & CONTEXT == 0
    is_cut = pairs.cut_off(tokens, room) if recipe.spec.holds_pairs else ranges(0, lengths) >= room
    num_lost = np.count_nonzero(is_target & is_cut)
    if not num_lost:
        return ""
    share = num_lost / np.count_nonzero(is_target)
    documents = "pairs" if recipe.spec.holds_pairs else "conversations"
    figures = (
        f"{np.count_nonzero(lengths > room):,} of {len(lengths):,} sampled {documents} of {label} are longer than "
        f"seq_len={recipe.spec.seq_len}, up to {lengths.max():,} tokens. Truncation loses {share:.1%} of the targets"
    )
    if share > _MOST_LOST_SHARE:
        raise ConfigError(
            f'{figures}. Raise `seq_len`, or choose an `overflow` of "truncate" or "drop", as in '
            f'packing={{"kind": "{recipe.packing.kind}", "overflow": "truncate"}}. In a mix with plain text, '
            "give that packing to this source."
        )
    return figures


def _sample(source: Source, filters: Filters, reader: Reader) -> list[bytes]:
    """Give the first documents of some random units, however large those are."""
    glance = Glance(source, filters, reader)
    unit_bytes = _SAMPLE_BYTES / min(_LEAST_UNITS, len(source.units))
    found: list[bytes] = []
    total_bytes = 0
    for num_units, unit in enumerate(islice(glance.units(), _MOST_UNITS), 1):
        stop = total_bytes + unit_bytes
        for _, chunk in glance.chunks(unit):
            found += chunk.documents
            total_bytes += int(chunk.sizes.sum()) + RECORD_BYTES * chunk.counts["records"]
            if total_bytes >= stop:
                break
        if total_bytes >= _SAMPLE_BYTES and num_units >= _LEAST_UNITS:
            break
    return found
