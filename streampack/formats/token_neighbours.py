"""Tell by their names which files belong to a token file: its index, its loss mask, and other tools' caches."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

from streampack.errors import DataError, Missing
from streampack.storage import File, Store

# The endings of the files that belong to a token file, and the ending of that file.
_COMPANIONS = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds", ".ds.metadata": ".ds", ".csv.gz": ".npy"}
_ARRAYS = (".bin", ".npy")
_LOSS_WORDS = frozenset(("label", "labels", "mask", "masks", "loss", "targets"))
_ROLE_WORDS = _LOSS_WORDS | {
    "token",
    "tokens",
    "input",
    "inputs",
    "ids",
    "text",
    "completion",
    "assistant",
    "attention",
    "weights",
}
_CACHE_WORDS = frozenset(("idx", "index", "indices", "indexmap"))
# A web server cannot be listed, so it is asked for the names that open-instruct, OLMo and GPT-NeoX give a mask.
_USUAL_MASKS = {"token_ids": "labels_mask", "input_ids": "label_mask", "_document": "_label_document"}
_LISTED: WeakKeyDictionary[Store, dict[str, dict[str, list[str]]]] = WeakKeyDictionary()


def beside(file: File, ending: str, instead_of: str = "") -> File | None:
    """Find the file whose name has this ending, if there is one. A signed URL has no neighbours."""
    if file.store.is_http and "?" in file.path:
        return None
    stem = file.path[: len(file.path) - len(instead_of)]
    try:
        return file.store.stat(stem + (ending.upper() if file.path[len(stem) :].isupper() else ending))
    except Missing:
        return None


def words_in(name: str) -> list[str]:
    """Split a name into words, also where they are run together, as in `trainTokens` or `lossmask`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|mask)", " ", re.sub(r"(?i)\.(bin|npy)\b", "", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


def _names_loss(name: str) -> bool:
    return not _LOSS_WORDS.isdisjoint(words_in(name))


def _subject(path: str) -> tuple[str, ...]:
    """Give what the path of a token file shares with that of its mask."""
    folder, name = posixpath.split(path)
    return folder, *(word for word in words_in(name) if word not in _ROLE_WORDS)


def _masks_among(paths: Iterable[str]) -> dict[str, list[str]]:
    """Map each array of ids to the arrays that are named as its loss."""
    masks, subjects = defaultdict(list), {}
    for path in paths:
        name = posixpath.basename(path)
        is_array = name.lower().endswith(_ARRAYS)
        if _names_loss(name if is_array else posixpath.splitext(name)[1]):
            masks[_subject(path)].append(path)
        elif is_array:
            subjects[path] = _subject(path)
    found = {path: masks[subject] for path, subject in subjects.items() if subject in masks}
    # A mask that is left over may have its word in place of another, as `mask_0` has beside `shard_0`.
    left = masks.keys() - subjects.values()
    for path, subject in subjects.items() if left else ():
        shorter = {subject[:at] + subject[at + 1 :] for at in range(1, len(subject)) if not subject[at].isdigit()}
        if path not in found and (own := [mask for one in shorter & left for mask in masks[one]]):
            found[path] = own
    return found


def _masks_in(store: Store, folder: str) -> dict[str, list[str]]:
    """List a folder once, however many token files it has."""
    listed = _LISTED.setdefault(store, {})
    if folder not in listed:
        paths = store.retry(folder, lambda: store.fs.ls(folder, detail=False))
        listed[folder] = _masks_among(map(posixpath.basename, paths))
    return listed[folder]


def mask_of(file: File) -> File | None:
    """Find the file that says which of a token file's ids have a loss."""
    name = file.base_name
    if name.lower().endswith(".ds"):
        return beside(file, ".loss")
    if file.store.is_http:
        usual = (name.replace(own, other) for own, other in _USUAL_MASKS.items() if own in name)
        return next(filter(None, (beside(file, other, instead_of=name) for other in usual)), None)
    masks = _masks_in(file.store, posixpath.dirname(file.path))
    found = masks.get(name, [])
    if len(found) > 1:
        raise DataError(f"each of {sorted(found)} may give the loss of {file.name}. Move all but one away.")
    if found:
        return file.store.stat(file.path.removesuffix(name) + found[0])
    for other, own in masks.items():
        if name in own:
            raise DataError(f"{file.name} gives the loss of {other}. Give that file alone: it finds this one.")
        if re.sub(r"\d", "", other) == re.sub(r"\d", "", name):
            raise DataError(f"{file.name} has no loss mask beside it, as {other} has in {own[0]}. Restore it.")
    return None


def companions_among(paths: Collection[str], token_paths: Collection[str]) -> set[str]:
    """Give the paths that are no data, since they belong to one of the token files."""
    owners = [path.lower() for path in token_paths]
    arrays = {re.sub(r"\.idx$", ".bin", path) for path in token_paths}
    if not arrays:
        return set()
    _refuse_mask_folders(arrays)
    masks = {mask.lower() for found in _masks_among(arrays.union(paths)).values() for mask in found}
    own = masks.union(owners)
    companions = {path.removesuffix(of) + end for end, of in _COMPANIONS.items() for path in own if path.endswith(of)}
    found = {path for path in paths if path.lower() in companions or path.lower() in masks}
    if any(path.lower().endswith((".idx", ".ds.index")) for path in found):
        found.update(filter(is_cache, paths))
    return found


def _refuse_mask_folders(arrays: Collection[str]) -> None:
    """Masks in a folder of their own would be read as ids."""
    by_name = defaultdict(list)
    for path in sorted(arrays):
        by_name[posixpath.basename(path)].append(path)
    for twins in by_name.values():
        masks = [path for path in twins if _names_loss(posixpath.dirname(path))]
        if masks and (others := [path for path in twins if path not in masks]):
            raise DataError(
                f"{masks[0]} may give the loss of {others[0]}. If so, move it beside that file, and add `_mask` or "
                "`_labels` to its name. If not, give the folders of the data as a list."
            )


def is_cache(path: str) -> bool:
    """Tell whether a path near an indexed token file is one of the orders that a trainer keeps, or a note on one."""
    name = posixpath.basename(path).lower()
    if name.endswith(".npy"):
        return not _CACHE_WORDS.isdisjoint(words_in(name))
    return name.endswith(("description.txt", ".dsc"))
