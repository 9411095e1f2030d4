"""Tell a failure that may pass from one that will not, and describe it without giving away a secret."""

import re
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "httpx", "urllib3")
_PERMANENT_NAMES = ("Auth", "Certificate", "Credential", "InvalidURL", "ParamValidation", "TooManyRedirects")
_PERMANENT_TYPES = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError)
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection|sas|cookie|sig", re.IGNORECASE)
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


class Cancelled(Exception):
    """The iteration that asked for this work has ended."""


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
    """The HTTP status and headers behind an error, wherever its client library keeps them."""
    # aiohttp gives a reply that it cannot parse, such as a cut one, a status 400 of its own.
    if error is None or "aiohttp.http_exceptions" in (type(error).__module__, type(error.__cause__).__module__):
        return None, {}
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
    if status and status >= 400:
        return status >= 500 or status in (408, 429)
    if isinstance(error, _PERMANENT_TYPES) or any(name in type(error).__name__ for name in _PERMANENT_NAMES):
        return False
    return isinstance(error, OSError | EOFError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def retry_after_seconds(error: BaseException) -> float:
    value = {name.lower(): value for name, value in _response(error)[1].items()}.get("retry-after", "0")
    try:
        return float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time()
    except ValueError:
        return 0


def describe(error: BaseException) -> str:
    status = status_of(error)
    return f"{f'HTTP {status}, ' if status else ''}{type(error).__name__}: {error}".rstrip(": ")
