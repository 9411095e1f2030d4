"""Remember each word's ids, for the Unigram tokenizers that split at white space first (T5, XLM-R).

No token of theirs spans a space, so a text's ids are its words' ids end to end, and `tokenizers` need
see each distinct word only once. Their normalizer reads a space together with any marks after it,
so a word is tokenized with its space in front.
"""

from collections import defaultdict
from itertools import chain, count, pairwise
from typing import Any

import msgspec
import numpy as np

from streampack.core.tokens import Tokens, gather, lengths_of, offsets_of
from streampack.tokenize.engines.base import (
    IS_TOKENIZERS_1,
    JOINT,
    FastEngine,
    Prepared,
    Reference,
    added_token,
    first_spare_id,
    ordinary_added_tokens,
)

_CACHE_BYTES = 128 << 20
_ENTRY_BYTES = 120  # what Python spends on a dict entry and its two objects
_WORDS_PER_TEXT = 256  # longer texts are slower for each word, and leave tokenizers' threads idle


class WordCache(FastEngine):
    library, note = "tokenizers", " with a word cache"
    bounds_its_cache = True

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        splits = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
        if (
            IS_TOKENIZERS_1  # which is as fast by itself
            or not isinstance(spec["model"]["vocab"], list)
            or (spec["normalizer"] or {"type": "Precompiled"})["type"] != "Precompiled"
            or [split["type"] for split in splits] != ["WhitespaceSplit", "Metaspace"]
            or splits[1].get("prepend_scheme") == "first"
            or ordinary_added_tokens(spec)
        ):
            return None
        joint = added_token(JOINT.decode(), first_spare_id(spec))
        return Prepared(msgspec.json.encode({**spec, "added_tokens": [*spec["added_tokens"], joint]}))

    def __init__(self, spec_json: bytes) -> None:
        self._reference = Reference(spec_json)
        (self._joint,) = self._reference.encode_one(JOINT)
        self._known: dict[bytes, bytes] = {}
        self._known_bytes = 0

    def encode(self, texts: list[bytes], joined: bytes) -> tuple[Tokens, list[int]]:
        refused = [index for index, text in enumerate(texts) if JOINT in text]
        # After a line end, as at the start of a text, marks stand alone. So a first word is given one.
        spaced = [(b"\n" + text).replace(b"\n", b" \n") for text in texts]
        for index in refused:
            spaced[index] = b""
        firsts = offsets_of(np.array([text.count(b" ") + 1 for text in spaced], np.int64))
        # Words are numbered in a small table, which stays in the CPU's cache. Arrays do the rest.
        numbers, words = defaultdict[bytes, int](count().__next__), (text.split(b" ") for text in spaced)
        order = np.fromiter(map(numbers.__getitem__, chain.from_iterable(words)), np.int64, firsts[-1])
        table = self._look_up(list(numbers))
        lengths = table.lengths[order]
        return Tokens(gather(table.ids, table.offsets[order], lengths), offsets_of(lengths)[firsts]), refused

    def _look_up(self, words: list[bytes]) -> Tokens:
        if self._known_bytes > _CACHE_BYTES:
            self._known, self._known_bytes = {}, 0
        found: list[Any] = list(map(self._known.get, words))
        if new := [index for index, ids in enumerate(found) if ids is None]:
            for index, ids in zip(new, self._tokenize([words[index] for index in new]), strict=True):
                found[index] = self._known[words[index]] = ids
                self._known_bytes += len(words[index]) + len(ids) + _ENTRY_BYTES
        return Tokens(np.frombuffer(b"".join(found), np.uint32), offsets_of(lengths_of(found) // 4))

    def _tokenize(self, words: list[bytes]) -> list[bytes]:
        groups = (words[first : first + _WORDS_PER_TEXT] for first in range(0, len(words), _WORDS_PER_TEXT))
        texts = [b" " + (JOINT + b" ").join(group) + JOINT for group in groups]
        ids = (
            self._reference.encode(texts).ids
            if len(texts) > 1
            else np.array(self._reference.encode_one(texts[0]), np.uint32)
        )
        data, joints = ids.tobytes(), [-4, *(4 * np.flatnonzero(ids == self._joint)).tolist()]
        return [data[start + 4 : stop] for start, stop in pairwise(joints)]
