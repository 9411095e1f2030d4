"""Decide which files are of which split, by the convention that `datasets` follows, and what share of them is read."""

import re
from collections.abc import Iterable

from streampack.config import Reading
from streampack.core import naming
from streampack.core.naming import ALL, TRAIN, VALIDATION
from streampack.errors import ConfigError, NoSuchSplit

Interval = tuple[float, float]

_AMBIGUOUS = "several splits"
_NUMBERED = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # the Hub's layout, in which a split may have any name
_NAMED_FILES = 3


def names_a_split(pattern: str) -> bool:
    """Tell whether the user chose a split by a glob, such as `valid-*`."""
    return any(naming.splits_named_in(part) for part in re.split(r"[/*?\[\]]", pattern))


def split_names(paths: Iterable[str], saved: dict[str, str]) -> dict[str, str | None]:
    """Name each path's split. `saved` has the folders that a saved data set lists as its splits, with their names."""
    numbered = {path: _NUMBERED.match(path.rpartition("/")[2]) for path in paths}
    is_hub_layout = any(found and naming.splits_named_in(found[1]) for found in numbered.values())
    names: dict[str, str | None] = {}
    for path, found in numbered.items():
        folder, _, name = path.rpartition("/")
        by_folder = {split for part in folder.split("/") for split in naming.splits_named_in(part)}
        if folder in saved:
            names[path] = saved[folder]
        elif is_hub_layout and found and not by_folder:
            names[path] = naming.usual_split(found[1])
        else:
            names[path] = _by_words(by_folder, name)
    return names | _by_twins([path for path, name in names.items() if name is None])


def _by_twins(paths: list[str]) -> dict[str, str | None]:
    """Name the splits of `mytrain` and `mytest`. A word inside another counts only if it has such a twin."""
    inside = {path: naming.splits_run_together(path) for path in paths}
    seen = {pair for pairs in inside.values() for pair in pairs}
    twins = {rest for split, rest in seen if split != TRAIN and (TRAIN, rest) in seen}
    if not twins:
        edges = [{split for split, rest in pairs if "*" in (rest[0], rest[-1])} for pairs in inside.values()]
        may_be_splits = all(edges) and {TRAIN} in edges and any(TRAIN not in splits for splits in edges)
        return dict.fromkeys(paths, _AMBIGUOUS) if may_be_splits else {}
    named = {path: {split for split, rest in pairs if rest in twins} for path, pairs in inside.items()}
    return {path: splits.pop() if len(splits) == 1 else _AMBIGUOUS for path, splits in named.items() if splits}


def _by_words(by_folder: set[str], name: str) -> str | None:
    """Name a file's split. Its folder outweighs its name, unless the name says nothing else: `train/test.jsonl`."""
    by_name = naming.splits_named_in(name)
    is_bare = len(naming.words_of(name.partition(".")[0])) == 1
    named = by_folder | by_name if is_bare or not by_folder else by_folder
    if len(named) > 1:
        return _AMBIGUOUS
    return named.pop() if named else None


def wanted_split(reading: Reading) -> str:
    """Name the split whose files are to be read. A holdout is taken from the training files."""
    is_held_out = reading.holdout and naming.usual_split(reading.split) == VALIDATION
    return TRAIN if is_held_out else reading.split


def chosen_split(source: str, names: dict[str, str | None], reading: Reading) -> str | None:
    """Find which of the paths' splits the `split` setting means, or give None if they have no splits."""
    found = list(dict.fromkeys(names.values()))
    if found == [None]:
        return None
    if None in found or _AMBIGUOUS in found:
        raise _ambiguous(source, names)
    splits, wanted = [name for name in found if name], wanted_split(reading)
    usual = naming.usual_split(wanted)
    matches = (
        [name for name in splits if name == wanted]
        or [name for name in splits if naming.usual_split(name) == usual]
        or [name for name in splits if naming.splits_named_in(name) == {usual}]
    )
    if len(matches) != 1:
        problem = f"has no split {wanted!r}" if not matches else f"has several splits that {wanted!r} may mean"
        more = ", or set `holdout`" if usual == VALIDATION and not matches else ""
        splits.sort(key=lambda name: (naming.is_for_evaluation(name), name))
        examples = list(names)[:_NAMED_FILES]
        error = ConfigError if matches else NoSuchSplit
        raise error(f'{source} {problem}, in files like {examples}; set `split` to one of {splits}, or "all"{more}')
    return matches[0]


def _ambiguous(source: str, names: dict[str, str | None]) -> ConfigError:
    groups = []
    for split in dict.fromkeys(names.values()):
        paths = [path for path, name in names.items() if name == split]
        groups.append(f"for {split or 'no split'}, {paths[:_NAMED_FILES]}")
    return ConfigError(
        f"cannot tell which files of {source} are meant, for they are named: {'; '.join(groups)}. "
        'Name the files with a list or a glob, or set `split` to "all" to read every one.'
    )


def split_interval(reading: Reading, is_own_split: bool, is_saved: bool) -> Interval:
    """Give the share of the chosen files that is read. `is_own_split` says that their names chose them."""
    split, holdout, subsample = naming.usual_split(reading.split), reading.holdout, reading.subsample
    if split == VALIDATION and holdout:
        return 0, holdout * subsample
    if split == ALL or (is_own_split and naming.is_for_evaluation(split)) or (is_saved and not holdout):
        return 0, subsample
    if split == TRAIN or is_own_split:
        # Saved states hold this very float, which even with no holdout need not equal `subsample`.
        return holdout, 1 - (1 - holdout) * (1 - subsample)
    raise NoSuchSplit(
        f'split={reading.split!r} has no data. Set `holdout` to the share that "validation" takes from '
        '"train", or use split="all" for files that are all for validation.'
    )
