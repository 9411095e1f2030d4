"""This module says what the states of earlier releases mean today, so that no other needs to look at a version."""

from copy import copy
from dataclasses import replace
from itertools import zip_longest

import msgspec

from streampack.config import Phase
from streampack.core import fingerprints, keyed
from streampack.corpus.filters import Filters
from streampack.lanes.cursor import UNSIFTED, Cursor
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


def cursor_of(saved: Cursor) -> Cursor:
    """Have the stages that a cursor has seen act where it stands, if its release let a slice run on past them."""
    if saved.start.sifted_in != UNSIFTED:
        return saved
    changes = tuple(change._replace(tick=saved.tick) for change in saved.changes)
    return saved._replace(start=saved.start._replace(sifted_in=saved.start.filled_in), changes=changes)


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


def phases_without_sources(state: State, sources: list[Source], timeline: Timeline) -> str:
    """Give the phases' fingerprint as it was if each `exclude` named no sources, wherever that meant the same."""
    earlier = copy(timeline)
    known = [source for source in sources if source.name in state.sources]
    earlier.phases = [(start, _without_sources(phase, known)) for start, phase in timeline.phases]
    return earlier.fingerprint(state.step, state.rows)


def _without_sources(phase: Phase, sources: list[Source]) -> Phase:
    if not isinstance(phase.exclude, dict):
        return phase
    shared = Filters(list(dict.fromkeys(pattern for name in phase.exclude for pattern in phase.excluded(name))))
    for source in sources:
        own = Filters(phase.excluded(source.name))
        if any(own.excludes(one.name) != shared.excludes(one.name) for one in source.units.inputs):
            return phase
    return msgspec.structs.replace(phase, exclude=shared.exclude)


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
    return replace(source, documents=replace(source.documents, bounds_chunks=grid.order > 1, reads_unphased=False))
