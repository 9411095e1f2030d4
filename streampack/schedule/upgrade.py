"""This module says what the states of earlier releases mean today, so that no other needs to look at a version."""

from dataclasses import replace
from itertools import zip_longest

from streampack.core import fingerprints
from streampack.lanes.grid import Grid
from streampack.lanes.source import Source
from streampack.schedule.state import SourceState, State


def settings_of(state: State, ours: dict[str, str]) -> dict[str, str]:
    """Give the fingerprints of a state's settings. It takes on those of ours that version 1 did not keep."""
    return {name: ours[name] for name in fingerprints.SINCE_VERSION_2 if name in ours} | state.settings


def fingerprint_of(saved: SourceState, source: Source) -> dict[str, str]:
    """Give a saved source's fingerprints by name. Those that its release did not take are empty."""
    return dict(zip_longest(source.fingerprint, saved.fingerprint, fillvalue=""))


def as_first_read(source: Source, grid: Grid) -> Source:
    """Have a source cut its chunks as the release did that chose its grid, since the saved cursors count them."""
    if grid.order > 1:
        return source
    return replace(source, documents=replace(source.documents, bounds_chunks=False))
