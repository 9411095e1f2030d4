"""Check the sources and the files that phases name.

A phase that has begun may name a source that has since left the mix. Only a state can tell such a name from a
mistake, so it is refused when an iteration starts. All others are refused at construction.
"""

import json
from difflib import get_close_matches

from streampack.config import Phase
from streampack.corpus.filters import Patterns
from streampack.errors import ConfigError
from streampack.lanes.source import Source


def check_names(phases: list[tuple[int, Phase]], sources: list[Source], is_mix: bool) -> list[tuple[int, str]]:
    """Raise ConfigError for a name that must be wrong. Return the step and the fault of each that may be."""
    files = {}  # by source, and then by pattern
    for source in sources:
        patterns = Patterns(pattern for _, phase in phases for pattern in phase.excluded(source.name))
        files[source.name] = patterns.files(one.name for one in source.units.inputs)
    doubts = []
    for start, phase in phases:
        doubts += [(start, fault) for fault in _unknown_sources(phase, list(files), is_mix)]
        _check_files(start, phase, files, is_mix)
    return doubts


def _unknown_sources(phase: Phase, names: list[str], is_mix: bool) -> list[str]:
    faults = []
    for setting in (phase.weights, phase.where, phase.exclude):
        if not isinstance(setting, dict):
            continue
        unnamed = [name for name in names if name not in setting]
        for name in sorted(setting.keys() - names):
            faults.append(
                f"a phase names {name!r}, which is not one of the sources {names}. "
                "Correct it, or keep that source in the mix with a weight of 0."
            )
            if not is_mix or get_close_matches(name, unnamed, cutoff=0.7):
                raise ConfigError(faults[-1])
    return faults


def _check_files(start: int, phase: Phase, files: dict[str, dict[str, set[str]]], is_mix: bool) -> None:
    by_source = isinstance(phase.exclude, dict)
    for scope in [[name] for name in files] if by_source else [list(files)]:
        for pattern in phase.excluded(scope[0]):
            excludes = f"the phase at step {start:,} excludes {pattern!r}"
            owners = [name for name in scope if pattern in files[name]]
            if not owners:
                fault = f"{excludes}, which matches no file" + (f" of source {scope[0]!r}" if by_source else "")
                if is_mix and not by_source:
                    fault += ". If its source has left the mix, make `exclude` a mapping that names that source."
                raise ConfigError(fault)
            if any(files[name][pattern] != files[owners[0]][pattern] for name in owners):
                raise ConfigError(
                    f"{excludes}, which matches different files in the sources {owners}. Name the sources that "
                    f"you mean, as in {json.dumps({'exclude': {name: [pattern] for name in owners}})}."
                )
