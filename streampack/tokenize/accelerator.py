"""Run a fast engine from any number of threads, and have the reference redo what it may get wrong."""

import logging
import os
import queue
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from math import inf
from typing import Any

import numpy as np
import psutil

from streampack.core.tokens import Tokens, lengths_of, offsets_of
from streampack.tokenize import engines
from streampack.tokenize.base import PROBES
from streampack.tokenize.disputed import CodePoints
from streampack.tokenize.engines import FastEngine, Prepared

log = logging.getLogger("streampack")

Encode = Callable[[list[bytes]], Tokens]

# Every rule that allows cuts ends a word after such a character, whatever lies further off.
CUT = re.compile(r"\w(?= )|[A-Za-z\u4e00-\u9fa5](?=[\n。，])")
_NEIGHBOURHOOD = 1024  # characters
_WEIGH_EVERY_BYTES = 4 << 20
_process = cache(psutil.Process)


@dataclass
class _Instance:
    """An engine cannot tell the size of its cache, so watch the process's memory while it works."""

    engine: FastEngine
    least_memory: float = inf
    unweighed_bytes: int = 0

    def is_overgrown(self, num_bytes: int) -> bool:
        self.unweighed_bytes += num_bytes
        if self.engine.bounds_its_cache or self.unweighed_bytes < _WEIGH_EVERY_BYTES:
            return False
        memory = _process(os.getpid()).memory_info().rss
        self.unweighed_bytes = 0
        self.least_memory = min(self.least_memory, memory)
        return memory - self.least_memory > engines.CACHE_BYTES


class Accelerator:
    """Instances of one engine. A thread takes whichever is free first, so it never waits for one to load."""

    def __init__(self, kind: type[FastEngine], prepared: Prepared) -> None:
        self.name = f"{kind.library} {metadata.version(kind.library)}{kind.note}"
        self.has_disputes = bool(prepared.disputed)
        self.gains_from_long_calls = kind.gains_from_long_calls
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
        """None unless it gives `expected` for the probes. Raises ImportError if its library is missing."""
        try:
            engine = kind(prepared.recipe)
        except (ValueError, RuntimeError) as error:
            log.debug("%s refuses this tokenizer: %s", kind.library, error)
            return None
        tokens, refused = engine.encode(list(PROBES), engines.join(list(PROBES)))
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
        """Give each an instance: a sibling of the first if there can be one, else one that loads in the background."""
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
        """The ids, and the indices of the texts whose ids are not to be trusted."""
        joined = engines.join(texts)
        disputed = self._disputed.find(texts, joined)
        instance = self._take()
        try:
            tokens, refused = instance.engine.encode(texts, joined)
            if instance.is_overgrown(len(joined)):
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
    """With `others` in place of the sequences at `indices`, which are in order."""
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
    """The instances that they were using never come back in a forked child, nor free the locks of their siblings."""
    for accelerator in _live:
        accelerator._lock = threading.Lock()
        if accelerator._idle.qsize() < accelerator._num_instances:
            accelerator._idle = queue.SimpleQueue()
        accelerator._num_instances = accelerator._idle.qsize()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_loading, after_in_child=_forget_other_threads)
