"""Find the control tokens that a text spells, and read them as the tokenizer's own library would."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain, groupby

import numpy as np

from streampack.core.tokens import ID_MASK, SPECIAL, SpacedTokens, Tokens, distinct, lengths_of, offsets_of
from streampack.tokenize.base import Tokenizer

# What `tokenizers` takes for white space, which is less than Python does.
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, chain(range(0x1C), range(0x20, 0x3001)))))
_PROBE = "{0}Ab {0} c{0}d\n{0}{0}\n\n{0}"
_PROBED_NAMES = 300


class KeepingControls(Tokenizer):
    """This tokenizer cuts texts at the names of control tokens, and has another's fast engine encode the rest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.size, self.controls, self.added = tokenizer.size, tokenizer.controls, tokenizer.added
        self.roles, self.frame = tokenizer.roles, tokenizer.frame
        self._ids = {name.encode(): token for name, token in tokenizer.controls.items() if name}
        self.pattern = re.compile(b"(%b)" % (_longest_of(sorted(self._ids)) if self._ids else b"(?!)"))
        self._stripping: dict[bytes, tuple[bool, bool]] = {
            name: sides
            for name, token in self._ids.items()
            if any(sides := tokenizer.stripping.get(token, (False, False)))
        }

    def encode(self, texts: list[bytes]) -> Tokens:
        """Return the ids of texts, in which the name of a control token gives that token."""
        if self._agrees_with_library:
            return self._encode_between_names(texts)
        tokens = Tokens.join([np.array(self._tokenizer.encode_with_controls(text.decode())) for text in texts])
        tokens.ids[np.isin(tokens.ids, list(self._ids.values()))] |= SPECIAL
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_id(token)

    @cached_property
    def _agrees_with_library(self) -> bool:
        """This is false for the rare tokenizer whose control tokens depend on the text around them."""
        texts = [_PROBE.format(name.decode()) for name in sorted(self._ids, key=self._ids.__getitem__)[:_PROBED_NAMES]]
        found = self._encode_between_names([text.encode() for text in texts]).split()
        pairs = zip(map(self._tokenizer.encode_with_controls, texts), found, strict=True)
        return all(theirs in (None, (ours & ID_MASK).tolist()) for theirs, ours in pairs)

    def _encode_between_names(self, texts: list[bytes]) -> Tokens:
        if not texts:
            return Tokens.join([])
        runs: list[bytes] = []
        names: list[bytes] = []
        cut = list(map(self.pattern.split, texts))
        for parts in cut:
            if self._stripping:
                self._strip(parts)
            runs += parts[::2]
            names += parts[1::2]
        firsts = offsets_of(lengths_of(cut) // 2 + 1)  # of each text's runs
        encoded = self._tokenizer.encode_runs(runs, firsts[:-1].tolist())
        controls = np.fromiter(map(self._ids.__getitem__, names), np.uint32, len(names)) | SPECIAL
        if isinstance(encoded, SpacedTokens):  # the spare place after a run takes the name that follows it
            lasts = firsts[1:] - 1
            encoded.spaced[np.delete(encoded.spares, lasts)] = controls
            return SpacedTokens(encoded.spaced, encoded.spares[lasts])
        ids = np.insert(encoded.ids.astype(np.uint32, copy=False), np.delete(encoded.offsets, firsts), controls)
        return Tokens(ids, encoded.offsets[firsts] + firsts - np.arange(len(firsts)))

    def _strip(self, parts: list[bytes]) -> None:
        """Remove the white space beside those control tokens that swallow it."""
        for at in range(1, len(parts), 2):
            swallows_left, swallows_right = self._stripping.get(parts[at], (False, False))
            if swallows_left:
                parts[at - 1] = parts[at - 1].decode().rstrip(_WHITE_SPACE).encode()
            if swallows_right:
                parts[at + 1] = parts[at + 1].decode().lstrip(_WHITE_SPACE).encode()


@lru_cache(4)
def keeping_controls(tokenizer: Tokenizer) -> KeepingControls:
    return KeepingControls(tokenizer)


def without_spelled_frames(tokens: Tokens, bos: int | None, eos: int | None) -> Tokens:
    """Take off the BOS and EOS that a text spells at its own ends, so that it gets no second."""
    is_filled = tokens.lengths > 0
    ends = ((tokens.offsets[:-1][is_filled], bos), (tokens.offsets[1:][is_filled] - 1, eos))
    spelled = [at[tokens.ids[at] & (ID_MASK | SPECIAL) == token | SPECIAL] for at, token in ends if token is not None]
    places = distinct(np.empty(0, np.int64), *spelled)
    if not len(places) and tokens.frames is None:
        return tokens
    bare = Tokens(np.delete(tokens.ids, places), tokens.offsets - places.searchsorted(tokens.offsets))
    bare.labels, bare.owners = tokens.labels, tokens.owners
    if tokens.cuts is not None:
        bare.cuts = tokens.cuts - places.searchsorted(tokens.cuts)
    return bare


def _longest_of(names: list[bytes]) -> bytes:
    """Make a pattern for sorted names in the shape of a tree, so that a thousand cost little more than one."""
    branches = [
        re.escape(first) + _longest_of([name[1:] for name in alike]) if first else b""
        for first, alike in groupby(names, lambda name: name[:1])
    ]
    return branches[0] if len(branches) == 1 else b"(?:%b)" % b"|".join(reversed(branches))
