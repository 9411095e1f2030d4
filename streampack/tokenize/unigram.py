"""Remember each word's ids, for the Unigram tokenizers that split at white space first (T5, XLM-R).

No token of theirs spans a space, so a text's ids are its words' ids end to end, and `tokenizers` need
see each distinct word only once. Their normalizer reads a space together with any marks after it,
so a word is tokenized with its space in front.
"""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from streampack.tokenize.engines import JOINT, FastEngine, Prepared, Reference, added_token, ordinary_added_tokens
from streampack.tokens import Tokens, lengths_of, offsets_of

_WORDS_PER_TEXT = 256  # longer texts are slower for each word, and leave tokenizers' threads idle


class WordCache(FastEngine):
    library, note = "tokenizers", " with a word cache"

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        splits = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
        if (
            not isinstance(spec["model"]["vocab"], list)
            or (spec["normalizer"] or {"type": "Precompiled"})["type"] != "Precompiled"
            or [split["type"] for split in splits] != ["WhitespaceSplit", "Metaspace"]
            or splits[1].get("prepend_scheme") == "first"
            or ordinary_added_tokens(spec)
        ):
            return None
        joint = max(len(spec["model"]["vocab"]) - 1, *(token["id"] for token in spec["added_tokens"]), 0) + 1
        return Prepared(
            json.dumps({**spec, "added_tokens": [*spec["added_tokens"], added_token(JOINT.decode(), joint)]})
        )

    def __init__(self, spec_json: str) -> None:
        self._reference = Reference(spec_json)
        (self._joint,) = self._reference.encode_one(JOINT)
        self._known: dict[bytes, bytes] = {}

    def encode(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        refused = [index for index, text in enumerate(texts) if JOINT in text]
        # After a line end, as at the start of a text, marks stand alone. So a first word is given one.
        words = [(b"\n" + text).replace(b"\n", b" \n").split(b" ") if JOINT not in text else [] for text in texts]
        if new := list(set().union(*words).difference(self._known)):
            self._learn(new)
        look_up = self._known.__getitem__
        encoded = [b"".join(map(look_up, own)) for own in words]
        lengths = lengths_of(encoded) // 4
        return Tokens(np.frombuffer(bytearray().join(encoded), np.uint32), offsets_of(lengths)), refused

    def _learn(self, words: list[bytes]) -> None:
        groups = (words[first : first + _WORDS_PER_TEXT] for first in range(0, len(words), _WORDS_PER_TEXT))
        texts = [b" " + (JOINT + b" ").join(group) + JOINT for group in groups]
        ids = (
            self._reference.encode(texts).ids
            if len(texts) > 1
            else np.array(self._reference.encode_one(texts[0]), np.uint32)
        )
        data, joints = ids.tobytes(), [-4, *(4 * np.flatnonzero(ids == self._joint)).tolist()]
        self._known.update(zip(words, (data[start + 4 : stop] for start, stop in pairwise(joints)), strict=True))
