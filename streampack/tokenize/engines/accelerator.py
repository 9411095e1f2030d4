"""Run a fast engine from any number of threads, and have the reference redo what it may get wrong."""

import logging
import os
import queue
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np

from streampack.core.tokens import Tokens, lengths_of, offsets_of
from streampack.tokenize.base import PROBES
from streampack.tokenize.engines.base import FastEngine, Prepared, join
from streampack.tokenize.engines.disputed import CodePoints

log = logging.getLogger("streampack")

Encode = Callable[[list[bytes]], Tokens]

# Every rule that allows cuts ends a word after such a character, whatever lies further off.
CUT = re.compile(r"\w(?= )|[A-Za-z\u4e00-\u9fa5](?=[\n。，])")
_NEIGHBOURHOOD = 1024  # characters
_BYTES_PER_INSTANCE = 256 << 20
_RARE_WORDS_WEIGHT = 16  # a cache grew by 0.2 bytes for each byte of English or code, and by 10 for random words


@dataclass
class _Instance:
    """An engine cannot tell the size of its cache of words, so it is replaced after a fixed amount of text."""

    engine: FastEngine
    weighted_bytes: int = 0

    def is_worn_after(self, num_bytes: int, num_tokens: int) -> bool:
        has_rare_words = 2 * num_tokens > num_bytes
        self.weighted_bytes += num_bytes * (_RARE_WORDS_WEIGHT if has_rare_words else 1)
        return self.weighted_bytes > _BYTES_PER_INSTANCE and not self.engine.bounds_its_cache


class Accelerator:
    """An accelerator holds instances of one engine, and a thread takes whichever is free first."""

    def __init__(self, kind: type[FastEngine], prepared: Prepared) -> None:
        self.name = f"{kind.library} {metadata.version(kind.library)}{kind.note}"
        self.has_disputes = bool(prepared.disputed)
        self.leaves_spares = kind.leaves_spares
        self._kind = kind
        self._prepared = prepared
        self._disputed = CodePoints(prepared.disputed)
        self._idle: queue.SimpleQueue[_Instance] = queue.SimpleQueue()
        self._num_instances = 0  # with those that are in use or loading
        self._lock = threading.Lock()
        _live.add(self)

    @classmethod
    def tried(cls, kind: type[FastEngine], prepared: Prepared, expected: list[list[int]]) -> Accelerator | None:
        """Return an accelerator if the engine gives `expected` for the probes. Its library may raise ImportError."""
        try:
            engine = kind(prepared.recipe)
        except (ValueError, RuntimeError) as error:
            log.debug("%s refuses this tokenizer: %s", kind.library, error)
            return None
        tokens, refused = engine.encode(list(PROBES), join(list(PROBES)))
        for index, ids in enumerate(tokens.split()):
            if index not in refused and ids.tolist() != expected[index]:
                return None
        accelerator = cls(kind, prepared)
        accelerator._num_instances = 1
        accelerator._idle.put(_Instance(engine))
        return accelerator

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, (self._kind, self._prepared)

    def new_engine(self) -> FastEngine:
        return self._kind(self._prepared.recipe)

    def prepare_for(self, threads: int) -> None:
        """Give each thread an instance, which is a sibling of the first or else loads in the background."""
        if not self._kind.gains_from_threads:
            return
        first = self._take()
        self._idle.put(first)
        with self._lock:
            missing = threads - self._num_instances
            self._num_instances = max(threads, self._num_instances)
        while missing > 0 and (sibling := first.engine.sibling()):
            self._idle.put(_Instance(sibling))
            missing -= 1
        if missing > 0:
            loader = threading.Thread(target=self._load, args=(missing,), name="streampack-engine")
            _loaders.add(loader)
            loader.start()

    def _load(self, count: int) -> None:
        for _ in range(count):
            self._idle.put(_Instance(self.new_engine()))

    def _take(self) -> _Instance:
        with self._lock:
            has_none = self._num_instances == 0
            self._num_instances = max(1, self._num_instances)
        return _Instance(self.new_engine()) if has_none else self._idle.get()

    def _run(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        """Return the ids, and the indices of the texts whose ids are not to be trusted."""
        joined = join(texts)
        disputed = self._disputed.find(texts, joined)
        instance = self._take()
        try:
            tokens, refused = instance.engine.encode(texts, joined)
            if instance.is_worn_after(len(joined), int(tokens.lengths.sum())):
                instance = _Instance(self.new_engine())
        finally:
            self._idle.put(instance)
        return tokens, sorted({*refused, *disputed})

    def encode(self, texts: list[bytes], reference: Encode) -> Tokens:
        tokens, doubtful = self._run(texts)
        if not doubtful:
            return tokens
        redo = [texts[index] for index in doubtful]
        return replaced(
            tokens, doubtful, self._in_pieces(redo, reference) if self._prepared.may_cut else reference(redo)
        )

    def _in_pieces(self, texts: list[bytes], reference: Encode) -> Tokens:
        """The reference is slow and takes a hundred bytes for each of text, so it gets only the doubtful pieces."""
        by_text = [_cut(text) for text in texts]
        pieces = [piece for own in by_text for piece in own]
        tokens, doubtful = self._run(pieces)
        tokens = replaced(tokens, doubtful, reference([pieces[index] for index in doubtful]))
        return Tokens(tokens.ids, tokens.offsets[offsets_of(lengths_of(by_text))])


def replaced(tokens: Tokens, indices: list[int], others: Tokens) -> Tokens:
    """Put `others` in place of the sequences at `indices`, which are in order."""
    lengths = tokens.lengths
    lengths[indices] = others.lengths
    parts = np.split(tokens.ids, [edge for index in indices for edge in tokens.offsets[index : index + 2]])
    parts[1::2] = others.split()
    return Tokens(np.concatenate(parts, dtype=np.uint32, casting="unsafe"), offsets_of(lengths))


def _cut(data: bytes) -> list[bytes]:
    text, start, pieces = data.decode(), 0, []
    while cut := CUT.search(text, start + _NEIGHBOURHOOD):
        pieces.append(text[start : cut.end()].encode())
        start = cut.end()
    return [*pieces, text[start:].encode()]


_live: weakref.WeakSet[Accelerator] = weakref.WeakSet()
_loaders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _finish_loading() -> None:
    for loader in list(_loaders):
        if loader.is_alive():
            loader.join()


def _forget_other_threads() -> None:
    """In a forked child, the instances that other threads were using never come back, nor free their locks."""
    for accelerator in _live:
        accelerator._lock = threading.Lock()
        if accelerator._idle.qsize() < accelerator._num_instances:
            accelerator._idle = queue.SimpleQueue()
        accelerator._num_instances = accelerator._idle.qsize()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_loading, after_in_child=_forget_other_threads)
