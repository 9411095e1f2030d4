"""Tell a failure that may pass from one that will not, and describe it without giving away a secret."""

import re
import socket
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "httpx", "requests", "urllib3")
_PERMANENT_NAMES = re.compile(
    "Auth|Cert|Credential|InvalidURL|NoRegion|Profile|Refresh|Token|Validation|TooManyRedirects"
)
_RATE_LIMIT = re.compile(r"\br=0;\s*t=(\d+)")  # no requests remain, for this many seconds
_PERMANENT_TYPES = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError)
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection|sas|cookie|sig", re.IGNORECASE)
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    text = _QUERY.sub("", _USER_INFO.sub("", text))
    for secret in _secrets(options or {}):
        text = text.replace(secret, "***")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(str(name)):
            yield value


def _response(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """Find the HTTP status and headers behind an error, wherever its client library keeps them."""
    # aiohttp gives a reply that it cannot parse, such as a cut one, a status 400 of its own.
    if error is None or "aiohttp.http_exceptions" in (type(error).__module__, type(error.__cause__).__module__):
        return None, {}
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403, {}
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        details = response.get("ResponseMetadata", {})
        return details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
    for holder in (error, response):
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status, getattr(holder, "headers", None) or getattr(response, "headers", None) or {}
    return _response(error.__cause__)


def status_of(error: BaseException) -> int | None:
    return _response(error)[0]


def is_missing(error: BaseException) -> bool:
    status = status_of(error)
    return status == 404 if status else isinstance(error, FileNotFoundError | NotADirectoryError)


def may_pass(error: BaseException) -> bool:
    status = status_of(error)
    if status and status >= 300:
        is_idle_socket = "RequestTimeout" in str(error.__cause__ or error)  # which S3 gives the status 400
        return (status >= 500 and status not in (501, 505)) or status in (408, 429) or is_idle_socket
    names = " ".join(type(cause).__name__ for cause in _causes(error))
    if isinstance(error, _PERMANENT_TYPES) or _PERMANENT_NAMES.search(names):
        return False
    return isinstance(error, OSError | EOFError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_unknown_host(error: BaseException) -> bool:
    return any(isinstance(cause, socket.gaierror) for cause in _causes(error))


def _header(error: BaseException, name: str) -> str:
    return {own.lower(): value for own, value in _response(error)[1].items()}.get(name, "")


def rate_limit_seconds(error: BaseException) -> float:
    """Return the seconds until a used-up quota is renewed, as the Hub's header tells it, or else 0."""
    found = _RATE_LIMIT.search(_header(error, "ratelimit"))
    return float(found[1]) if found else 0


def retry_after_seconds(error: BaseException) -> float:
    value = _header(error, "retry-after") or "0"
    try:
        return float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time()
    except ValueError:
        return 0


def describe(error: BaseException) -> str:
    status = status_of(error)
    return f"{f'HTTP {status}, ' if status else ''}{type(error).__name__}: {error}".rstrip(": ")
