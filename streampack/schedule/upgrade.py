"""This module says what the states of earlier releases mean today, so that no other needs to look at a version."""

from copy import copy
from dataclasses import replace
from itertools import zip_longest

import msgspec

from streampack.core import fingerprints, keyed
from streampack.lanes.grid import Grid
from streampack.lanes.recipe import Recipe
from streampack.lanes.source import Source
from streampack.packing import Packing
from streampack.packing.whole import WholeDocuments
from streampack.schedule.state import SourceState, State
from streampack.schedule.timeline import Timeline


def settings_of(state: State, ours: dict[str, str]) -> dict[str, str]:
    """Give the fingerprints of a state's settings. It takes on those of ours that version 1 did not keep."""
    return {name: ours[name] for name in fingerprints.SINCE_VERSION_2 if name in ours} | state.settings


def fingerprint_of(saved: SourceState, source: Source) -> dict[str, str]:
    """Give a saved source's fingerprints by name. Those that its release did not take are empty."""
    return dict(zip_longest(source.fingerprint, saved.fingerprint, fillvalue=""))


def settings_without_overflow(
    state: State, shared: Recipe, sources: list[Source], timeline: Timeline
) -> dict[str, str]:
    """Give the fingerprints that this stream had if it truncated its chats without naming that `overflow`."""
    if not all(source.recipe.is_chat or source.config.packing for source in sources):
        return {}  # for plain text, an unset `overflow` means another thing
    earlier = copy(timeline)
    earlier.phases = [
        (start, msgspec.structs.replace(phase, packing=phase.packing and _without_truncate(phase.packing)))
        for start, phase in timeline.phases
    ]
    return {
        fingerprints.PACKING: keyed.digest(_without_truncate(shared.packing).identity()),
        fingerprints.PHASES: earlier.fingerprint(state.step, state.rows),
    }


def recipes_without_overflow(source: Source, shared: Recipe) -> list[str]:
    """Give the fingerprints that a source's recipe may have had if it truncated its chats without saying so."""
    if not source.recipe.is_chat:
        return []
    earlier = replace(source.recipe, packing=_without_truncate(source.recipe.packing))
    is_shared = not source.config.objective and earlier.packing == shared.packing
    return [keyed.digest(earlier.fingerprint)[:8], *(["-"] if is_shared else [])]


def _without_truncate(packing: Packing) -> Packing:
    if isinstance(packing, WholeDocuments) and packing.overflow == "truncate":
        return msgspec.structs.replace(packing, overflow=None)
    return packing


def as_first_read(source: Source, grid: Grid) -> Source:
    """Have a source cut chunks and stripes as the release did that chose its grid, since its cursors count them."""
    if grid.order > 3:
        return source
    return replace(source, documents=replace(source.documents, bounds_chunks=grid.order > 1, sizes_records=False))
