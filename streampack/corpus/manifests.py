"""Find the inputs that one of streampack's own manifests lists: shards, or the parts of a tokenized corpus."""

import os
import posixpath
from contextlib import suppress
from functools import lru_cache

import numpy as np

from streampack.config import Reading
from streampack.errors import DataError, Missing
from streampack.formats import Format
from streampack.formats.shard import Shard
from streampack.formats.token_part import TokenPart
from streampack.formats.tokens import TokenFile
from streampack.shards.manifest import MANIFEST_NAME, WORK_FOLDER, Manifest, TokenManifest, decode_manifest
from streampack.storage import File, Store


def listed_in(store: Store, folder: str, reading: Reading) -> list[Format]:
    """Give the inputs that a folder's manifest lists, or none if it has no manifest."""
    manifest = _manifest_in(store, folder)
    if manifest is None:
        return []
    if isinstance(manifest, Manifest):
        real_folder = os.path.realpath(folder) if store.is_local else store.name(folder)
        return [Shard(store, folder, entry, manifest, real_folder) for entry in manifest.shards]
    width = np.dtype(manifest.dtype).itemsize
    files = (File(store, store.join(folder, f"{one.name}.bin"), one.num_tokens * width, None) for one in manifest.parts)
    return [TokenPart(file, reading, entry, manifest) for file, entry in zip(files, manifest.parts, strict=True)]


def as_part(found: TokenFile) -> TokenFile:
    """Give a token file that was named by itself, or by a glob, what the manifest beside it says."""
    file = found.file
    if manifest := _token_manifest_in(file.store, posixpath.dirname(file.path)):
        name = file.base_name.removesuffix(".bin")
        if entry := next((entry for entry in manifest.parts if entry.name == name), None):
            return TokenPart(file, found.reading, entry, manifest)
    return found


def unfinished(name: str) -> DataError:
    return DataError(
        f"{name} holds shards or token files without a {MANIFEST_NAME}, so the job that wrote them did not finish. "
        "Run the same `streampack shard` or `streampack tokenize` command again."
    )


def _manifest_in(store: Store, folder: str) -> Manifest | TokenManifest | None:
    path = store.join(folder, MANIFEST_NAME)
    try:
        return decode_manifest(store.read_whole(path), store.name(path))
    except Missing:
        return None


@lru_cache(1)  # a glob's files come folder by folder, and each search has a store of its own
def _token_manifest_in(store: Store, folder: str) -> TokenManifest | None:
    if isinstance(manifest := _manifest_in(store, folder), TokenManifest):
        return manifest
    with suppress(Missing):
        store.stat(store.join(folder, f"{WORK_FOLDER}/job"))
        raise unfinished(store.name(folder))
    return None
