"""Make sure that the user's own code gives in a worker what it gives in the parent.

A worker that is not forked imports modules anew, so it misses whatever the script did to them. Nothing in a
function shows that, so both processes run it on each source's first records and compare the results.
"""

from contextlib import suppress
from functools import partial

import numpy as np

from streampack.core import keyed
from streampack.core.rows import FlaggedRows
from streampack.custom import CustomFormat
from streampack.errors import ConfigError
from streampack.lanes.recipe import Recipe
from streampack.lanes.source import Source
from streampack.objectives.custom import Custom
from streampack.schedule.setup import Setup
from streampack.storage import Reader
from streampack.tokenize.base import PROBES

_PROBED_RECORDS = 64
_THREADS = 8


def results(setup: Setup) -> int:
    """Return a fingerprint of what the user's code gives in this process, at this moment."""
    sources = [source for source in setup.sources if _parts(source)]
    if not sources:
        return 0
    with setup.reader() as reader:
        found = reader.map(partial(_results_of, reader), sources, _THREADS)
    return keyed.key(found)


def require_results(setup: Setup, expected: int) -> None:
    """In a worker, raise ConfigError unless the user's code gives the results that it gave in the parent."""
    if results(setup) != expected:
        parts = " or ".join(sorted({part for source in setup.sources for part in _parts(source)}))
        raise ConfigError(
            f"your {parts} gives other results in a worker than in the main process, so workers would train on "
            "another stream. It must not draw random numbers, or read a variable that is set after its module "
            "was imported. Pass such values in with functools.partial or as attributes, or use num_workers=0."
        )


def _parts(source: Source) -> list[str]:
    """Name the settings of a source that hold the user's code."""
    is_own = {
        "`transform`": source.config.transform is not None,
        "`format`": isinstance(source.config.format, CustomFormat),
        "`objective`": isinstance(source.recipe.objective, Custom),
        "`tokenizer`": source.recipe.tokenizer.version is None,
    }
    return [name for name in is_own if is_own[name]]


def _results_of(reader: Reader, source: Source) -> list[object]:
    recipe = source.recipe
    found: list[object] = [source.documents.first_documents(_PROBED_RECORDS, reader)]
    with suppress(Exception):  # the stream itself reports a fault; here it only ends the results
        if recipe.tokenizer.version is None:
            found.append(recipe.tokenizer.encode(list(PROBES)).ids.tobytes())
        if isinstance(recipe.objective, Custom):
            found.append(_made_up_batch(recipe))
    return found


def _made_up_batch(recipe: Recipe) -> dict[str, bytes]:
    row = np.arange(recipe.spec.width, dtype=np.uint32) % recipe.tokenizer.size
    given = FlaggedRows(row[None], lambda: np.zeros(1, np.uint64))
    (batch,) = recipe.objective.batches(given, 1, recipe.spec, recipe.tokenizer)
    arrays = {key: np.asarray(value) for key, value in batch.items()}
    return {key: array.tobytes() for key, array in arrays.items() if array.dtype != object}
