"""Ranged GETs on fsspec's HTTP session.

fsspec's own calls hide what a reader must see: the status of a failure, whether the server honoured
the range, and which version of the file it sent.
"""

from contextlib import AbstractAsyncContextManager
from typing import Any


class RangeIgnored(OSError):
    """The server would send too much to reach the bytes that were asked for."""


_MOST_SKIPPED_BYTES = 64 << 20


async def _get(fs: Any, url: str, start: int, stop: int) -> AbstractAsyncContextManager[Any]:
    options = dict(fs.kwargs)
    headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    session = await fs.set_session()
    return session.get(fs.encode_url(url), headers=headers, auto_decompress=False, **options)


def _describe(response: Any) -> tuple[int, int, str]:
    """The first byte sent, the file's size and its version."""
    headers = response.headers
    version = headers.get("ETag") or headers.get("Last-Modified", "")
    if response.status == 416:  # the file ends before the range starts
        return 0, int(headers.get("Content-Range", "/0").rpartition("/")[2]), version
    response.raise_for_status()
    if response.status == 206:
        span, _, size = headers["Content-Range"].removeprefix("bytes ").partition("/")
        return int(span.partition("-")[0]), int(size), version
    if response.content_length is None:
        raise ValueError("the server gives neither ranges nor the file's size")
    return 0, response.content_length, version


async def stat(fs: Any, url: str) -> tuple[int, str]:
    """A GET, because a signed URL is not valid for HEAD."""
    async with await _get(fs, url, 0, 1) as response:
        return _describe(response)[1:]


async def read(fs: Any, url: str, start: int, stop: int) -> tuple[bytes, int, str]:
    async with await _get(fs, url, start, stop) as response:
        first, size, version = _describe(response)
        if start >= size:
            return b"", size, version
        if not 0 <= start - first <= _MOST_SKIPPED_BYTES:
            raise RangeIgnored("the server ignores Range; use one that honours it, or copy the file to disk")
        data = await response.content.readexactly(min(stop, size) - first)
        return data[start - first :], size, version
