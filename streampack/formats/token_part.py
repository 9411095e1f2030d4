"""Read the token files that `streampack tokenize` wrote. Their manifest says what a sample must tell of others."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from streampack.config import Reading
from streampack.core import keyed
from streampack.core.tokenized import Framing
from streampack.errors import ConfigError
from streampack.formats.base import Chunk, Vocabulary, Wanted
from streampack.formats.token_layout import Layout
from streampack.formats.token_separators import Separators
from streampack.formats.tokens import TokenFile
from streampack.shards.manifest import PartEntry, TokenManifest
from streampack.storage import File, Reader


class TokenPart(TokenFile):
    """This input is one `.bin` that a manifest lists. Each entry of its index is a document, whatever ids it has."""

    def __init__(self, file: File, reading: Reading, entry: PartEntry, manifest: TokenManifest) -> None:
        super().__init__(file, reading)
        self.entry = entry
        self._tokenizer, self._bos, self._eos = manifest.tokenizer, manifest.bos, manifest.eos

    def check_tokenizer(self, digest: str) -> None:
        if digest != self._tokenizer:
            raise ConfigError(
                f"{self.name} was made by another tokenizer: its manifest has the fingerprint {self._tokenizer}, and "
                f"this one has {digest}. Use the tokenizer that made it, or run `streampack tokenize` with this one."
            )

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        if vocabulary := wanted.vocabulary:
            tail = None if vocabulary.eos == self._eos else vocabulary.eos
            framing = Framing(tail=tail, adds_bos=vocabulary.bos != self._bos)
            self._separators[vocabulary] = Separators(framing, are_seen=True)
        return super().open(unit, reader, wanted)

    def _spans(self, ids: np.ndarray, edges: np.ndarray, vocabulary: Vocabulary) -> Iterable[tuple[int, int]]:
        """Leave out a BOS or an EOS that was written and is not wanted now, as the text would not have had it."""
        starts, stops = edges[:-1], edges[1:]
        if self._bos is not None and not (vocabulary.adds_bos and vocabulary.bos == self._bos):
            starts = starts + (ids[starts] == self._bos)
        if self._eos is not None and not (vocabulary.adds_eos and vocabulary.eos == self._eos):
            stops = stops - (ids[stops - 1] == self._eos)
        return [(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True) if start < stop]

    def _layout(self, reader: Reader) -> Layout:
        return replace(super()._layout(reader), sha256=self.entry.bin_sha256)

    def fingerprint(self, reader: Reader | None) -> object:
        return self.version

    @property
    def version(self) -> object:
        return keyed.digest(self.entry.bin_sha256, self.entry.idx_sha256)

    @property
    def checksum_bytes(self) -> None:
        return None  # its fingerprint already covers every byte
