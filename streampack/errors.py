"""These are the errors that streampack raises. Each takes one message, so that it survives a DataLoader worker."""

from importlib import import_module
from typing import Any

_LONGEST_MESSAGE = 1200  # characters: most of a terminal's screen


def shortened(message: str) -> str:
    """Cut the middle out of a long message, which keeps the cause at its start and the remedy at its end."""
    if len(message) <= _LONGEST_MESSAGE:
        return message
    half = _LONGEST_MESSAGE // 2
    return f"{message[:half]} ... {message[-half:]}"


class StreampackError(Exception):
    """Every error that streampack raises derives from this one."""

    unreadable = ""  # the name of a file that could not be read, which a phase may exclude

    def __init__(self, message: str) -> None:
        super().__init__(shortened(message))


class ConfigError(StreampackError, ValueError):
    """A setting is unknown, impossible or at odds with another."""


class NoSuchSplit(ConfigError):
    """The sources have no data for the split that was asked for."""


class DataError(StreampackError):
    """A file or a record is damaged, or is not what the settings say."""


class StorageError(StreampackError):
    """A file could not be listed, read or written."""


class Missing(StorageError):
    """There is no such file."""


class Cancelled(Exception):
    """The iteration that asked for this work has ended."""


class StateError(StreampackError):
    """A state does not belong to this dataset, or cannot be taken."""


def import_extra(module: str, extra: str) -> Any:
    """Import an optional library, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(f"this needs {module}: install streampack's `{extra}` extra ({error})") from None
