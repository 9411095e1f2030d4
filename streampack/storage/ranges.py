"""Make one request for one range, on each store's own client.

fsspec's `cat_file` hides what a reader must see: the status of a failure, whether the range was
honoured, how the bytes are encoded, and which version of the file they are from.
"""

from collections.abc import Callable, Coroutine, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote
from urllib.request import getproxies

Defaults = Mapping[str, Mapping[str, Any]]  # for `storage_options`

CONCURRENT_REQUESTS = 48
_MOST_SKIPPED_BYTES = 64 << 20
_BUFFER_BYTES = 1 << 20  # so that a range arrives without a pause
_URL_CHARACTERS = "%/:?#[]@!$&'()*+,;="


class Range(NamedTuple):
    data: bytes
    file_size: int
    version: str | None  # None if the reply does not tell
    encoding: str = ""


class RangeIgnored(ValueError):
    """The server would send too much to reach the bytes that were asked for."""


def _span(content_range: str | None, content_length: int | None) -> tuple[int, int]:
    """Read from a reply's headers the first byte that was sent, and the file's size."""
    if content_range:
        span, _, size = content_range.removeprefix("bytes ").partition("/")
        return int(span.partition("-")[0]), int(size)
    if content_length is None:
        raise ValueError("the server gives neither ranges nor the file's size")
    return 0, content_length


@lru_cache(1024)
def _as_given(url: str) -> Any:
    """Keep a URL's exact spelling, which a signature covers and aiohttp would change."""
    from yarl import URL

    return URL(quote(url, _URL_CHARACTERS), encoded=True)


async def _get(session: Any, url: str, start: int, stop: int, options: Mapping[str, Any]) -> tuple[Range, Any]:
    """Fetch a range over HTTP, and give it with the reply's headers, in which the caller finds its version."""
    headers = {"Accept-Encoding": "identity", **options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
    options = {**options, "headers": headers, "auto_decompress": False, "read_bufsize": _BUFFER_BYTES}
    async with session.get(_as_given(url), **options) as response:
        replied = response.headers
        if response.status == 416:  # the file ends before the range starts
            return Range(b"", int(replied.get("Content-Range", "/0").rpartition("/")[2]), None), replied
        response.raise_for_status()
        encoding = replied.get("Content-Encoding", "")
        if "gzip" in encoding and response.content_length is None:
            return Range(b"", 0, None, encoding), replied
        first, size = _span(replied["Content-Range"] if response.status == 206 else None, response.content_length)
        if start >= size:
            return Range(b"", size, None), replied
        if not 0 <= start - first <= _MOST_SKIPPED_BYTES:
            raise RangeIgnored("the server ignores Range; use one that honours it, or copy the file to disk")
        data = await response.content.readexactly(min(stop, size) - first)
        return Range(data[start - first :], size, None, encoding), replied


async def from_http(fs: Any, url: str, start: int, stop: int) -> Range:
    found, headers = await _get(await fs.set_session(), url, start, stop, fs.kwargs)
    return found._replace(version=headers.get("ETag") or headers.get("Last-Modified", ""))


async def from_gcs(fs: Any, path: str, start: int, stop: int) -> Range:
    headers = {"Accept-Encoding": "gzip"}  # or it would inflate what is stored so, and send it whole
    fs.credentials.apply(headers)
    url = fs.url(path)
    if fs.requester_pays:
        url += f"&userProject={fs.project if fs.requester_pays is True else fs.requester_pays}"
    found, replied = await _get(await fs._set_session(), url, start, stop, {"headers": headers})
    return found._replace(version=replied.get("x-goog-generation"))


async def from_s3(fs: Any, path: str, start: int, stop: int) -> Range:
    bucket, key, version_id = fs.split_path(path)
    options = {**fs.req_kw, **({"VersionId": version_id} if version_id else {})}
    reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options)
    try:
        data = await reply["Body"].read()
    finally:
        reply["Body"].close()
    first, size = _span(reply.get("ContentRange"), len(data))
    version = reply["ETag"].strip('"') if reply.get("ETag") else None
    return Range(data[start - first : stop - first], size, version, reply.get("ContentEncoding", ""))


async def from_azure(fs: Any, path: str, start: int, stop: int) -> Range:
    container, blob, version_id = fs.split_path(path)
    client = fs.service_client.get_blob_client(container, blob)
    # With the client's own retries, which start at 15 s, a failure would only show as a timeout.
    options = {"version_id": version_id, "decompress": False, "retry_total": 0}
    download = await client.download_blob(start, stop - start, **options)
    found = download.properties
    _, size = _span(found.content_range, None)
    return Range(await download.readall(), size, found.etag.strip('"'), found.content_settings.content_encoding or "")


class Client(NamedTuple):
    extra: str  # of streampack, which installs it
    read: Callable[[Any, str, int, int], Coroutine[Any, Any, Range]]
    defaults: Callable[[], Defaults]


def _proxies() -> dict[str, bool]:
    """Set `trust_env` only if there is a proxy: reading the environment doubles the cost of each request."""
    return {"trust_env": bool(getproxies().keys() - {"no"})}


def _http_defaults() -> Defaults:
    return {"client_kwargs": {**_proxies(), "requote_redirect_url": False}}


def _s3_defaults() -> Defaults:
    return {"config_kwargs": {"max_pool_connections": CONCURRENT_REQUESTS}}


def _gcs_defaults() -> Defaults:
    return {"session_kwargs": _proxies()}


_HTTP = Client("http", from_http, _http_defaults)
_S3 = Client("s3", from_s3, _s3_defaults)
_GCS = Client("gcs", from_gcs, _gcs_defaults)
_AZURE = Client("azure", from_azure, dict)
CLIENTS = {
    **dict.fromkeys(("http", "https"), _HTTP),
    **dict.fromkeys(("s3", "s3a"), _S3),
    **dict.fromkeys(("gs", "gcs"), _GCS),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
}
