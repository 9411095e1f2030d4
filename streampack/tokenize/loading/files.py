"""Read a tokenizer.json and the files beside it, from an object, a folder or the Hub."""

import codecs
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from streampack.core.retry import Retrier
from streampack.errors import ConfigError, Missing, StorageError

Json = dict[str, Any]
Fetch = Callable[[str], bytes | None]  # a file by its name; None if there is none

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Merge(msgspec.Struct, array_like=True, gc=False):
    """A merge is no list, since 300,000 lists keep the garbage collector busy for longer than loading takes."""

    left: str
    right: str


def read_files(source: Any, retry_seconds: float) -> tuple[Json, Json]:
    """Return the tokenizer.json, and the merged settings of the files beside it."""
    if hasattr(source, "backend_tokenizer"):
        return _parsed(source.backend_tokenizer.to_str()), _settings_of_object(source)
    if hasattr(source, "to_str"):
        return _parsed(source.to_str()), {}
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"tokenizer: {type(source).__name__} cannot give its tokenizer.json. Pass a fast transformers "
            "tokenizer, a `tokenizers.Tokenizer` that is not compiled, or a Hub name or folder."
        )
    path = Path(source).expanduser()
    if path.exists():
        fetch = _from_folder(path.parent if path.is_file() else path)
    else:
        fetch = _HubRepository(str(source), retry_seconds).fetch
    found = path.read_bytes() if path.is_file() else fetch("tokenizer.json")
    if found is None:
        raise ConfigError(
            f"tokenizer: found no tokenizer.json for {str(source)!r}. Give a Hub name that this machine can "
            'reach, a folder, a tokenizer.json or SentencePiece .model file, an object, or "bytes".'
        )
    return _parsed(found.removeprefix(codecs.BOM_UTF8)), _settings_of_files(fetch)


def _parsed(spec_json: bytes | str) -> Json:
    spec = _decode_object(spec_json)
    model = _decode_object(spec["model"])
    parsed = {name: msgspec.json.decode(value) for name, value in spec.items() if name != "model"}
    parsed["model"] = {name: msgspec.json.decode(value) for name, value in model.items() if name != "merges"}
    if "merges" in model:
        merges = msgspec.json.decode(model["merges"], type=list[Merge | str])
        parsed["model"]["merges"] = [Merge(*merge.split(" ")) if type(merge) is str else merge for merge in merges]
    return parsed


def _settings_of_files(fetch: Fetch) -> Json:
    """Merge the files' settings in the order in which transformers does. A token that is null stays null."""

    def read(name: str) -> Json:
        return dict(json.loads(fetch(name) or "{}"))

    config = read("tokenizer_config.json")
    layers = [read("config.json"), config]
    if "added_tokens_decoder" not in config:
        layers.append(read("special_tokens_map.json"))
    settings = {}
    for layer in layers:
        settings.update({key: value for key, value in layer.items() if value is not None or key.endswith("_token")})
    if chat_template := fetch("chat_template.jinja"):
        settings["chat_template"] = chat_template.decode()
    return settings


def _settings_of_object(source: Any) -> Json:
    settings = _model_config(source.name_or_path)
    given = getattr(source, "init_kwargs", {})
    settings.update({name: None for name, token in given.items() if name.endswith("_token") and token is None})
    settings.update({name: str(token) for name, token in source.special_tokens_map.items()})
    settings["chat_template"] = source.chat_template
    return settings


def _model_config(name: str) -> Json:
    """Return the config.json that transformers read when it loaded a tokenizer, if it is still on this disk."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, TypeError):
        path = Path(name, "config.json") if os.path.isdir(name) else try_to_load_from_cache(name, "config.json")
        return dict(json.loads(Path(path).read_bytes()))  # type: ignore[arg-type]
    return {}


def _from_folder(folder: Path) -> Fetch:
    return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None


class _HubRepository:
    """All files of `name` or `name@revision` come from one commit, and a failure never reads as a missing file."""

    def __init__(self, name: str, retry_seconds: float) -> None:
        self._name = name
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._is_pinned = False
        self._retrier = Retrier(retry_seconds)

    def fetch(self, file: str) -> bytes | None:
        try:
            path = self._retrier.call(lambda: f"{file} of {self._name!r}", lambda: self._download(file))
        except Missing:
            path = None
        except StorageError as error:
            raise ConfigError(f"tokenizer: cannot fetch from the Hub: {error}") from None
        if path is None:
            return None
        if not self._is_pinned:
            self._revision, self._is_pinned = path.parent.name, True  # the cache's folder for the commit
        return path.read_bytes()

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        if self._is_pinned:
            cached = try_to_load_from_cache(self._repository, file, revision=self._revision)
            if cached is not None and not isinstance(cached, str):  # it is known not to exist
                return None
        try:
            return Path(hf_hub_download(self._repository, file, revision=self._revision))
        except errors.HFValidationError:
            return None
        except errors.LocalEntryNotFoundError as error:  # the Hub did not answer, and the cache lacks the file
            if constants.HF_HUB_OFFLINE:
                return None
            cause = error.__cause__ or ConnectionError(str(error))
        raise cause
