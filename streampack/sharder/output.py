"""A job claims its output folder, keeps each task's result there, and ends by writing a manifest."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from streampack.config import Reading
from streampack.corpus.listing import glob_pattern
from streampack.errors import ConfigError, Missing
from streampack.shards.manifest import MANIFEST_NAME, WORK_FOLDER, Manifest, TokenManifest, decode_manifest
from streampack.storage import Store


@dataclass
class Output:
    """An output is the folder that a job writes, in any store."""

    store: Store
    folder: str

    @staticmethod
    def at(url: str, options: dict[str, Any] | None, reading: Reading) -> Output:
        """Open a folder with these options for fsspec, or else with those of the inputs."""
        options = reading.storage_options if options is None else options
        store = Store(url, options, reading.timeout_seconds, reading.retry_seconds)
        return Output(store, store.path(url).rstrip("/"))

    def path(self, name: str) -> str:
        """Give the path of a file that is kept only until the job ends."""
        return self.store.join(self.folder, f"{WORK_FOLDER}/{name}")

    def write(self, name: str, data: bytes) -> None:
        self.store.write(self.store.join(self.folder, name), data)

    def once[T](self, name: str, kind: type[T], work: Callable[[], T]) -> T:
        try:
            return msgspec.json.decode(self.store.read_whole(self.path(f"{name}.done")), type=kind)
        except Missing, msgspec.DecodeError:
            pass
        result = work()
        self.store.write(self.path(f"{name}.done"), msgspec.json.encode(result))
        return result

    def refuse_overlap(self, inputs: Sequence[str], first_name: str) -> None:
        """Raise ConfigError if the inputs would take in this folder, or the first file that is written there."""
        store = self.store

        def resolved(path: str) -> str:
            return os.path.realpath(path) if store.is_local else path.rstrip("/")

        written = PurePosixPath(resolved(self.folder), first_name)
        for pattern in inputs:
            if (pattern.partition("://")[0] if "://" in pattern else "file") == store.protocol:
                path = resolved(store.path(pattern))
                covers = any(path == str(p) or glob_pattern(path).match(str(p)) for p in (written, *written.parents))
                if covers or PurePosixPath(path).is_relative_to(written.parent):
                    raise ConfigError(
                        f"the output {store.name(self.folder)} overlaps the input {store.name(path)}, and would be "
                        "read as input. Choose an --output outside it."
                    )

    def claim[T: (Manifest, TokenManifest)](self, kind: type[T], job: str, attempt: str) -> T | None:
        """Make sure that the folder is empty or this job's own. Give the manifest if the job is done."""
        store, name = self.store, self.store.name(self.folder)

        def read(path: str) -> bytes | None:
            try:
                return store.read_whole(path)
            except Missing:
                return None

        if (data := read(store.join(self.folder, MANIFEST_NAME))) is not None:
            manifest = decode_manifest(data, name)
            if not isinstance(manifest, kind) or manifest.job != job:
                raise ConfigError(f"{name} already holds another corpus. Choose another --output, or delete it.")
            return manifest
        claim = read(self.path("job"))
        if claim is None:
            if any(WORK_FOLDER not in path for path in store.retry(self.folder, lambda: store.fs.find(self.folder))):
                raise ConfigError(f"{name} is not empty. Choose another --output, or empty it.")
            store.write(self.path("job"), attempt.encode())
        elif claim != attempt.encode():
            raise ConfigError(f"{name} holds unfinished work on other input or options. Finish that, or delete it.")
        return None

    def clear_work(self) -> None:
        store, work = self.store, self.path("").rstrip("/")
        if store.retry(work, lambda: store.fs.exists(work)):
            store.retry(work, lambda: store.fs.rm(work, recursive=True))
        if store.is_local:
            for leftover in Path(self.folder).glob("*.partial"):
                leftover.unlink()
