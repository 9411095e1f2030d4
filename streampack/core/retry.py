"""Try a remote call again for as long as its failure may pass."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from streampack.core import failures
from streampack.errors import Cancelled, Missing, StorageError, StreampackError

log = logging.getLogger("streampack")

STALL_SECONDS = 10.0  # a wait this long is logged as a warning
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 20.0
_UNKNOWN_HOST_SECONDS = 3.0  # for a name that has never resolved, which is most likely misspelt
# A store that says when it will serve again is not broken, so such a wait counts for less towards the deadline.
_RATE_LIMIT_WEIGHT = 0.1


@dataclass(eq=False)
class Attempts:
    """The remote calls of one iteration share these counters, and this signal to give up."""

    counts: Counter[str] = field(default_factory=Counter)
    cancelled: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def timed[**P, T](self, stage: str, work: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
        began = time.perf_counter_ns()
        result = work(*args, **options)
        self.count(stage, time.perf_counter_ns() - began)
        return result

    def take_counts(self) -> Counter[str]:
        with self._lock:
            counts, self.counts = self.counts, Counter()
        return counts


@dataclass
class Retrier:
    """A retrier repeats the failed calls to one host. Its `options` hold the secrets that no message may show."""

    seconds: float | None  # for all tries of one call; None where no failure ever passes
    options: Mapping[str, Any] = field(default_factory=dict)
    has_succeeded: bool = False

    def call[T](self, name: Callable[[], str], attempt: Callable[[], T], attempts: Attempts | None = None) -> T:
        attempts = attempts or Attempts()
        began, pause, forgiven = time.monotonic(), _FIRST_PAUSE, 0.0
        while True:
            try:
                result = attempt()
            except StreampackError, Cancelled:
                raise
            except Exception as error:
                failure = error.with_traceback(None)  # a future that its frames hold may hold it in turn
            else:
                self.has_succeeded = True
                return result
            # Raised outside the handler, so that no traceback carries the original and its signed URL.
            cause = failures.redact(failures.describe(failure), self.options)
            is_missing, may_pass = failures.is_missing(failure), failures.may_pass(failure)
            is_unknown_host = failures.is_unknown_host(failure)
            renewal, least_wait = failures.rate_limit_seconds(failure), failures.retry_after_seconds(failure)
            del failure  # its causes lead back to this frame, and that cycle would keep all that the callers hold
            if is_missing:
                raise Missing(f"{name()} is missing ({cause})")
            if self.seconds is None or not may_pass:
                raise StorageError(f"{name()}: {cause}")
            wait = max(pause * (0.5 + random.random()), least_wait, renewal)
            forgiven += renewal * (1 - _RATE_LIMIT_WEIGHT)
            waited = time.monotonic() - began
            if not self.has_succeeded and is_unknown_host and waited + wait > _UNKNOWN_HOST_SECONDS:
                raise StorageError(f"{name()}: its host is unknown: {cause}")
            if waited + wait - forgiven > self.seconds:
                raise StorageError(f"{name()}: gave up after {waited:.0f} s (`retry_seconds`): {cause}")
            level = logging.WARNING if waited + wait > STALL_SECONDS else logging.DEBUG
            log.log(level, "retrying %s in %.1f s: %s", name(), wait, cause)
            attempts.count("retries")
            if attempts.cancelled.wait(wait):
                raise Cancelled
            pause = min(2 * pause, _LONGEST_PAUSE)
