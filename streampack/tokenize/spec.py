"""Find a tokenizer.json and its special tokens, and make a private copy in which no text can spell one."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streampack.errors import ConfigError
from streampack.tokenize.base import Template, usual_roles

# No pre-tokenizer leaves a space and a line break inside one word.
_UNSPELLABLE = "\x00 \n\U0010ffff "
_SIDE_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
_ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet")


@dataclass
class Spec:
    original: dict[str, Any]
    private: dict[str, Any]  # no truncation, padding, dropout or post-processor; control tokens renamed
    vocabulary: dict[str, int]
    controls: dict[str, int]
    roles: dict[str, int]
    template: Template
    settings: dict[str, Any]  # the side files, merged

    @property
    def first_position(self) -> int:
        kind = self.settings.get("model_type")
        is_roberta = kind in _ROBERTA_TYPES if kind else len(self.template.between) == 2
        return self.roles.get("pad", -1) + 1 if is_roberta else 0


def is_spec_source(source: Any) -> bool:
    library = type(source).__module__.partition(".")[0]
    is_wrapper = hasattr(source, "backend_tokenizer")
    return isinstance(source, str | os.PathLike) or is_wrapper or library in ("tokenizers", "transformers")


def load_spec(source: Any, framing: tuple[str | int, ...] = ()) -> Spec:
    try:
        return _describe(*_read(source), framing)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"tokenizer: {source!s:.200} holds no valid tokenizer.json ({cause})") from None


def _read(source: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if hasattr(source, "backend_tokenizer"):
        settings = _model_config(source.name_or_path)
        settings.update({name: str(token) for name, token in source.special_tokens_map.items()})
        settings["chat_template"] = source.chat_template
        return json.loads(source.backend_tokenizer.to_str()), settings
    if hasattr(source, "to_str"):
        return json.loads(source.to_str()), {}
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"tokenizer: {type(source).__name__} cannot give its tokenizer.json. Pass a fast transformers "
            "tokenizer, a `tokenizers.Tokenizer` that is not compiled, or a Hub name or folder."
        )
    path = Path(source).expanduser()
    fetch = _from_folder(path.parent if path.is_file() else path) if path.exists() else _from_hub(str(source))
    found = path.read_bytes() if path.is_file() else fetch("tokenizer.json")
    if found is None:
        raise ConfigError(
            f"tokenizer: found no tokenizer.json for {str(source)!r}. Give a Hub name that this machine can "
            'reach, a folder, a tokenizer.json file, a tokenizer object, or "bytes".'
        )
    settings = {}
    for name in _SIDE_FILES:
        settings.update({key: value for key, value in json.loads(fetch(name) or "{}").items() if value is not None})
    if chat_template := fetch("chat_template.jinja"):
        settings["chat_template"] = chat_template.decode()
    return json.loads(found), settings


def _model_config(name: str) -> dict[str, Any]:
    """The config.json that transformers read when it loaded a tokenizer, if it is still on this disk."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, TypeError):
        path = Path(name, "config.json") if os.path.isdir(name) else try_to_load_from_cache(name, "config.json")
        return dict(json.loads(Path(path).read_bytes()))  # type: ignore[arg-type]
    return {}


def _from_folder(folder: Path) -> Callable[[str], bytes | None]:
    return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None


def _from_hub(repo: str) -> Callable[[str], bytes | None]:
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> bytes | None:
        try:
            return Path(hf_hub_download(repo, name)).read_bytes()
        except (errors.EntryNotFoundError, errors.HFValidationError):
            return None
        except OSError as error:
            raise ConfigError(f"tokenizer: cannot fetch {name} of {repo!r} from the Hub: {error}") from error

    return fetch


def _describe(original: dict[str, Any], settings: dict[str, Any], framing: tuple[str | int, ...]) -> Spec:
    pieces, added = original["model"]["vocab"], original.get("added_tokens") or []
    vocabulary = dict(pieces) if isinstance(pieces, dict) else {p: i for i, (p, _) in enumerate(pieces)}
    vocabulary.update({token["content"]: token["id"] for token in added})
    template = _template(original.get("post_processor"))

    def named(*roles: str) -> int | None:
        names = [settings.get(f"{role}_token") for role in roles]
        names = [name["content"] if isinstance(name, dict) else name for name in names]
        return next((vocabulary[name] for name in names if name in vocabulary), None)

    roles = {"bos": named("bos", "cls"), "eos": named("eos", "sep"), "pad": named("pad"), "mask": named("mask")}
    control_ids = {*roles.values(), *template.prefix, *template.suffix, named("unk")}
    control_ids |= {t["id"] for t in added if t["special"] or t["id"] in framing or t["content"] in framing}
    # A single character is text first: CLIP pads with "!".
    controls = {name: i for name, i in vocabulary.items() if i in control_ids and len(name) > 1}

    found = usual_roles(controls)
    for role in ("bos", "eos", "pad"):
        ids = settings.get(f"{role}_token_id")
        first: Any = ids[0] if isinstance(ids, list) and ids else ids
        # Model configs often carry a stale default, such as GPT-2's 50256 over another vocabulary.
        if first in controls.values() or (first in vocabulary.values() and role not in found):
            found[role] = first
    found.update({role: token for role, token in roles.items() if token is not None})
    if settings.get("add_bos_token") and "bos" in found and not template.prefix:
        template.prefix = [found["bos"]]
    found.update({role: ids[0] for role, ids in (("bos", template.prefix), ("eos", template.suffix)) if ids})
    return Spec(original, _private(original, controls), vocabulary, controls, found, template, settings)


def _template(processor: dict[str, Any] | None) -> Template:
    if not processor:
        return Template()
    if "processors" in processor:
        found = map(_template, processor["processors"])
        return next((template for template in found if template != Template()), Template())
    if "cls" in processor:
        cls, sep, is_bert = processor["cls"][1], processor["sep"][1], processor["type"] == "BertProcessing"
        return Template([cls], [sep], [sep] if is_bert else [sep, sep], is_bert)

    def around_texts(items: list[dict[str, Any]]) -> list[list[int]]:
        groups: list[list[int]] = [[]]
        for item in items:
            if "Sequence" in item or "seq" in item:
                groups.append([])
            else:  # tokenizers 1.x writes the ids in place
                groups[-1] += (
                    processor["special_tokens"][item["SpecialToken"]["id"]] if "SpecialToken" in item else item
                )["ids"]
        return [*groups, []]

    single, pair = processor.get("single") or [], processor.get("pair") or []
    has_types = any(item.get("Sequence", item).get("type_id") for item in pair)
    return Template(around_texts(single)[0], around_texts(single)[1], around_texts(pair)[1], has_types)


def _private(original: dict[str, Any], controls: dict[str, int]) -> dict[str, Any]:
    """Renaming, unlike `encode_special_tokens`, also stops a Unigram or word model, and moves no id."""

    def hide(name: str) -> str:
        return f"{_UNSPELLABLE}{controls[name]}" if name in controls else name

    model = dict(original["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hide(piece): token for piece, token in model["vocab"].items()}
    else:
        model["vocab"] = [[hide(piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = hide(model["unk_token"])
    if "merges" in model:
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [m for m in merges if controls.keys().isdisjoint((*m, "".join(m)))]
        model["dropout"] = None  # its draws could not be replayed
    added = [
        {**token, "content": hide(token["content"]), "special": True, "normalized": False}
        if token["content"] in controls
        else token
        for token in original.get("added_tokens") or []
    ]
    off = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    return {**original, **off, "model": model, "added_tokens": added}
