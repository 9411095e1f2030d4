"""List the files under a folder, or that a glob matches. Links are followed, unless they lead in a circle."""

import glob
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from streampack.errors import ConfigError
from streampack.storage import File, Store

Entries = dict[str, dict[str, Any]]  # fsspec's details, by path


def files_under(store: Store, folder: str) -> dict[str, File]:
    return _files(store, {folder: {"type": "directory"}}, descend=True)


def split_glob(store: Store, pattern: str) -> tuple[str, str]:
    """Split a glob into the folder in which its wildcards start, and the rest. A folder that exists is no wildcard."""
    parts = pattern.split("/")
    count = 0
    while count < len(parts) - 1 and _is_literal(store, parts[: count + 1]):
        count += 1
    root = "/".join(parts[:count])
    if not root and pattern.startswith("/"):
        root = "/"
    return root, "/".join(parts[count:])


def _is_literal(store: Store, parts: list[str]) -> bool:
    if not glob.has_magic(parts[-1]):
        return True
    path = "/".join(parts)
    return "*" not in parts[-1] and bool(store.retry(path, lambda: store.fs.isdir(path)))


def files_matching(store: Store, root: str, rest: str) -> dict[str, File]:
    """Find a glob's files. A matching folder stands for its files, except under `**`, which reaches those itself."""
    is_recursive = "**" in rest
    if not store.is_local:
        pattern = store.join(glob.escape(root), rest)
        matches = store.retry(root, lambda: store.fs.glob(pattern, detail=True))
    elif is_recursive:
        # fsspec's glob follows no link, and Python's follows them round in circles.
        below, start = glob_pattern(rest), len(store.join(root, ""))
        matches = files_under(store, root) if os.path.isdir(root) else {}
        matches = {path: file for path, file in matches.items() if below.match(path[start:])}
    else:
        paths = [store.join(root, name) for name in glob.glob(rest, root_dir=root, include_hidden=True)]
        matches = {path: store.retry(path, partial(store.fs.info, path)) for path in paths}
    if not matches:
        raise ConfigError(f"{store.name(store.join(root, rest))} matches no file")
    return matches if store.is_local and is_recursive else _files(store, matches, descend=not is_recursive)


def glob_pattern(pattern: str) -> re.Pattern[str]:
    if any("**" in part and part != "**" for part in pattern.split("/")):  # Python would read it as one `*`
        raise ConfigError(f"{pattern}: `**` must be a whole part of the path, as in data/**/*.jsonl")
    return re.compile(glob.translate(pattern, recursive=True, include_hidden=True, seps="/"))


def _files(store: Store, entries: Entries, descend: bool) -> dict[str, File]:
    files = {}
    for path, info in entries.items():
        if file := store.file(info, path):
            files[path] = file
        elif descend and not _leads_back(store, path, info):
            inside = store.retry(path, partial(store.fs.find, store.join(path, ""), detail=True))
            inside = {inner: details for inner, details in inside.items() if inner.rstrip("/") != path}
            files.update(_files(store, inside, descend))
    return files


def _leads_back(store: Store, path: str, info: dict[str, Any]) -> bool:
    """Tell whether a path is a link to a folder that it lies in."""
    if not (store.is_local and info.get("islink")):
        return False
    return any(os.path.samefile(path, folder) for folder in Path(path).parents)


def natural_order(path: str) -> tuple[list[str | int], str]:
    """Give a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], path
