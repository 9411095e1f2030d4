"""A store is one fsspec location. Calls to it are retried, can be cancelled, and fail with their true cause."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

from streampack.core import failures, retry
from streampack.core.failures import redact
from streampack.core.retry import Attempts, Retrier
from streampack.errors import Cancelled, ConfigError, DataError, Missing
from streampack.storage.archive import OpenMembers
from streampack.storage.ranges import CLIENTS, CONCURRENT_REQUESTS, Range, from_http

log = logging.getLogger("streampack")

LFS_POINTER_SIZES = range(120, 160)
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "CRC", "mtime", "LastModified", "created")
_CANCEL_SECONDS = 0.25  # how soon a wait notices that it is no longer wanted
_ARCHIVES = ("zip", "tar")
_GZIP_ENDINGS = (".gz", ".gzip", ".tgz")
_turns: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}  # each process has its own loop


@dataclass(frozen=True)
class File:
    """This describes a file as it was when it was listed."""

    store: Store
    path: str = field(repr=False)
    size: int
    version: str | None  # changes when the file is replaced; None where checksums guard it instead
    encoding: str = ""  # its Content-Encoding, where a listing tells

    @property
    def name(self) -> str:
        return self.store.name(self.path)

    @property
    def base_name(self) -> str:
        path = self.path.partition("?")[0] if self.store.is_http else self.path
        return path.rpartition("/")[2]

    @property
    def identity(self) -> Hashable:
        """A file's identity is the same for every link to it."""
        if not self.store.is_local:
            return self.name, self.path
        status = os.stat(self.path) if os.path.exists(self.path) else None  # an index may list one that is gone
        return (status.st_dev, status.st_ino) if status and status.st_ino else os.path.realpath(self.path)


class Store:
    """A store wraps the filesystem behind a URL, opened once in each process."""

    def __init__(self, url: str, options: dict[str, Any] | None, timeout_seconds: float, retry_seconds: float) -> None:
        self._url, self._options = url, options or {}
        self._timeout_seconds = timeout_seconds
        self._commits: dict[tuple[str, ...], str] = {}
        self._opened: dict[int, Any] = {}
        self.protocol = url.partition("://")[0] if "://" in url else "file"
        self.is_local = self.protocol in ("file", "local")
        self.is_hub = self.protocol == "hf"
        self.is_http = self.protocol in ("http", "https")
        self.is_archive = self.protocol in _ARCHIVES
        self.is_chained = is_chained(url)
        self.holds_gzip = False  # whatever its files are called
        self.is_small = False  # so small that a reader may keep all that it has read
        self._client = CLIENTS.get(self.protocol)
        self._retrier = Retrier(None if self.is_local else retry_seconds, self._options)
        self._members: dict[int, OpenMembers] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}, "_members": {}}

    @property
    def fs(self) -> Any:
        """The filesystem is opened in each process, because it does not survive a fork."""
        if os.getpid() not in self._opened:
            try:
                fs, self._inner_path = fsspec.core.url_to_fs(self._url, **self._all_options())
            except (ImportError, ValueError, TypeError) as error:
                message = f"cannot open {self._url}: {error}."
                if self._client and isinstance(error, ImportError):
                    message += f" Install streampack's `{self._client.extra}` extra."
                raise ConfigError(redact(message, self._options)) from None
            self._opened[os.getpid()] = fs
        return self._opened[os.getpid()]

    def _all_options(self) -> dict[str, Any]:
        if self.is_chained:
            return self._options
        # Listings would go stale, except on the Hub, where every path is pinned to a commit.
        options = {"use_listings_cache": self.is_hub, **self._options}
        for name, defaults in self._client.defaults().items() if self._client else ():
            options[name] = {**defaults, **(options.get(name) or {})}
        return options

    def path(self, url: str) -> str:
        if self.is_http:
            return url
        self.retry(url, lambda: self.fs)  # an archive is read as it is opened
        return str(self._inner_path if self.is_chained else fsspec.core.strip_protocol(url))

    def pinned(self, path: str) -> str:
        """Pin a path on the Hub to the commit that its revision means now, so that no push changes it."""
        if not self.is_hub:
            return path
        found = self.retry(path, lambda: self.fs.resolve_path(path))
        if not hasattr(found, "revision"):  # a bucket has no commits
            raise ConfigError(f"{self.name(path)} is not in a repository; give a data set's or a model's path")
        repository = found.repo_id, found.repo_type, found.revision
        if repository not in self._commits:
            from huggingface_hub import HfApi

            api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
            look_up = partial(api.repo_info, found.repo_id, repo_type=found.repo_type, revision=found.revision)
            self._commits[repository] = str(self.retry(path, look_up).sha)
        kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"{kind}{found.repo_id}@{self._commits[repository]}/{found.path_in_repo}".rstrip("/")

    def join(self, folder: str, name: str) -> str:
        base, mark, query = folder.partition("?") if self.is_http else (folder, "", "")
        return f"{base.rstrip('/')}/{name}{mark}{query}" if folder else name

    def name(self, path: str) -> str:
        """Give a path as it may be shown, without credentials."""
        if self.is_http:
            return redact(path.partition("?")[0])
        if self.is_local or "://" in path:
            return path if self.is_local else redact(path)
        if self.is_archive:
            return redact(f"{self.protocol}://{path}::{self._url.partition('::')[2]}")
        return redact(self.fs.unstrip_protocol(path))

    def stat(self, path: str) -> File | None:
        """Describe the file at `path`, or None for a folder."""
        attempts = Attempts()
        if self.is_http:  # a GET, because a signed URL is not valid for HEAD
            first_byte = partial(from_http, self.fs, path, 0, 1)
            found = self.retry(path, lambda: self._await(self._submit(first_byte), path, attempts), attempts)
            file = File(self, path, found.file_size, found.version)
            self._refuse_encoding(file, found.encoding)
            return file
        return self.file(self.retry(path, lambda: self._call(attempts, "info", path), attempts), path)

    def file(self, info: dict[str, Any], path: str) -> File | None:
        if self.is_local and info.get("islink"):
            info = self.retry(path, lambda: self.fs.info(os.path.realpath(path)))
        if info["type"] == "directory":
            return None
        encoding = info.get("contentEncoding") or (info.get("content_settings") or {}).get("content_encoding")
        return File(self, path, info["size"], _version(info), encoding or "")

    def read(self, file: File, start: int, stop: int, attempts: Attempts) -> bytes:
        def attempt() -> bytes:
            found = self._read_once(file, start, stop, attempts)
            self._refuse_encoding(file, found.encoding)
            is_whole = len(found.data) == stop - start
            if found.version is None and (file.version is not None or not is_whole):
                # The reply did not say which version it read. If the file is unchanged now, it was before.
                info = self._call(attempts, "info", file.path)
                found = Range(found.data, info["size"], _version(info))
            if found.file_size != file.size or file.version not in (None, found.version):
                raise _changed(file, found.file_size)
            if not is_whole:
                raise EOFError(f"got {len(found.data):,} of {stop - start:,} bytes")
            return found.data

        self._refuse_encoding(file, file.encoding)
        return self.retry(file.path, attempt, attempts) if start < stop else b""

    def _refuse_encoding(self, file: File, encoding: str) -> None:
        if "gzip" in encoding and not (self.holds_gzip or file.base_name.lower().endswith(_GZIP_ENDINGS)):
            raise DataError(
                f"{file.name} comes with `Content-Encoding: gzip`, so its ranges are not those of its content. "
                "Store it without that. If it is compressed text, you may instead end its name, or `format`, with .gz."
            )

    def read_whole(self, path: str) -> bytes:
        file = self.stat(path)
        if file is None:
            raise Missing(f"{self.name(path)} is a folder")
        return self.read(file, 0, file.size, Attempts())

    def _read_once(self, file: File, start: int, stop: int, attempts: Attempts) -> Range:
        if self.is_local:
            return _read_local(file, start, stop)
        if self.is_archive:
            members = self._members.setdefault(os.getpid(), OpenMembers(self.fs))
            return Range(members.read(file.path, start, stop), file.size, file.version)
        try:
            if self._client:
                sent = self._submit(partial(self._client.read, self.fs, file.path, start, stop))
                return self._await(sent, file.path, attempts)
            # The Hub's client has no ranged call but a file's, which would read megabytes ahead.
            options = {"cache_type": "none"} if self.is_hub else {}
            data = self._call(attempts, "cat_file", file.path, start=start, end=stop, **options)
        except Exception as error:
            if failures.status_of(error) != 416:  # the file ends before the range starts
                raise
            data = b""
        if len(data) == file.size:  # the whole file, from a server that ignores Range
            data = data[start:stop]
        return Range(data, file.size, file.version if self.is_hub else None)  # a commit never changes

    def write(self, path: str, data: bytes) -> None:
        """Write a whole file or nothing, unlike a file from `fs.open`, which publishes what it has when closed."""

        def attempt() -> None:
            if not self.is_local:
                self.fs.pipe_file(path, data)
                return
            unfinished = Path(f"{path}.{os.getpid()}.partial")
            unfinished.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(data)
            unfinished.replace(path)

        self.retry(path, attempt)

    def retry[T](self, path: str, attempt: Callable[[], T], attempts: Attempts | None = None) -> T:
        return self._retrier.call(partial(self.name, path), attempt, attempts)

    def _call(self, attempts: Attempts, method: str, path: str, **options: Any) -> Any:
        if not self.fs.async_impl:
            return getattr(self.fs, method)(path, **options)
        return self._await(self._submit(partial(getattr(self.fs, f"_{method}"), path, **options)), path, attempts)

    def _submit[T](self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        loop = self.fs.loop
        if loop not in _turns:
            _turns[loop] = asyncio.Semaphore(CONCURRENT_REQUESTS)

        async def in_turn() -> T:
            async with _turns[loop], asyncio.timeout(self._timeout_seconds):
                return await call()

        return asyncio.run_coroutine_threadsafe(in_turn(), loop)

    def _await[T](self, running: Future[T], path: str, attempts: Attempts) -> T:
        began = warned = time.monotonic()
        try:
            while not running.done():
                if attempts.cancelled.is_set():
                    raise Cancelled
                if time.monotonic() - warned > retry.STALL_SECONDS:
                    warned = time.monotonic()
                    log.warning("waiting %.0f s for %s", warned - began, self.name(path))
                wait([running], min(_CANCEL_SECONDS, retry.STALL_SECONDS))
            return running.result()
        finally:
            running.cancel()


def _read_local(file: File, start: int, stop: int) -> Range:
    """Read a range with few system calls: after each, this thread must win the GIL back from the trainer."""
    handle = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        os.lseek(handle, start, os.SEEK_SET)
        data = os.read(handle, stop - start)
        if file.version is None:
            return Range(data, file.size, None)
        status = os.fstat(handle)
        return Range(data, status.st_size, str(status.st_mtime))
    finally:
        os.close(handle)


def is_chained(url: str) -> bool:
    """Tell whether a URL is chained, as `zip://a.jsonl::s3://bucket/b.zip` is. An IPv6 address chains nothing."""
    return re.match(r"\w+::.*://|(zip|tar)://.*::", url) is not None


def _changed(file: File, size: int) -> DataError:
    found = "of another version" if size == file.size else f"and has {size:,}"
    remedy = "If it is a Git LFS pointer, run `git lfs pull`." if size in LFS_POINTER_SIZES else "Restore it."
    return DataError(f"{file.name} was cut or replaced: it should have {file.size:,} bytes {found}. {remedy}")


def _version(info: dict[str, Any]) -> str:
    # Listings and single look-ups differ in whether they quote an ETag.
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key) is not None), "")
