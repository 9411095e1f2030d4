"""Find a tokenizer.json and its special tokens, and make a private copy in which no text can spell one."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from streampack.errors import ConfigError
from streampack.tokenize.base import Frame, usual_roles
from streampack.tokenize.loading.files import Merge, read_files

# No pre-tokenizer leaves a space and a line break inside one word.
_UNSPELLABLE = "\x00 \n\U0010ffff "
_ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet")


@dataclass
class Spec:
    """A spec holds a tokenizer.json, and what the files beside it say."""

    original: dict[str, Any]
    private: dict[str, Any]  # no truncation, padding, dropout or post-processor; control tokens renamed
    vocabulary: dict[str, int]
    controls: dict[str, int]
    roles: dict[str, int]
    frame: Frame
    settings: dict[str, Any]  # the side files, merged

    @property
    def first_position(self) -> int:
        kind = self.settings.get("model_type")
        is_roberta = kind in _ROBERTA_TYPES if kind else len(self.frame.between) == 2
        return self.roles.get("pad", -1) + 1 if is_roberta else 0


def is_spec_source(source: Any) -> bool:
    library = type(source).__module__.partition(".")[0]
    is_wrapper = hasattr(source, "backend_tokenizer")
    return isinstance(source, str | os.PathLike) or is_wrapper or library in ("tokenizers", "transformers")


def load_spec(source: Any, framing: tuple[str | int, ...], retry_seconds: float) -> Spec:
    try:
        return _describe(*read_files(source, retry_seconds), framing)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"tokenizer: {source!s:.200} holds no valid tokenizer.json ({cause})") from None


def _describe(original: dict[str, Any], settings: dict[str, Any], framing: tuple[str | int, ...]) -> Spec:
    pieces, added = original["model"]["vocab"], original.get("added_tokens") or []
    vocabulary = dict(pieces) if isinstance(pieces, dict) else {p: i for i, (p, _) in enumerate(pieces)}
    vocabulary.update({token["content"]: token["id"] for token in added})
    frame = _frame(original.get("post_processor"))

    def named(*roles: str) -> int | None:
        names = [settings.get(f"{role}_token") for role in roles]
        names = [name["content"] if isinstance(name, dict) else name for name in names]
        return next((vocabulary[name] for name in names if name in vocabulary), None)

    roles = {"bos": named("bos", "cls"), "eos": named("eos", "sep"), "pad": named("pad"), "mask": named("mask")}
    control_ids = {*roles.values(), *frame.prefix, *frame.suffix, named("unk")}
    for token in added:
        if token["special"] or token["id"] in framing or token["content"] in framing:
            control_ids.add(token["id"])
    # A single character is text first: CLIP pads with "!".
    controls = {name: token for name, token in vocabulary.items() if token in control_ids and len(name) > 1}

    found = _roles(roles, controls, vocabulary, settings)
    if settings.get("add_bos_token") and "bos" in found and not frame.prefix:
        frame.prefix = [found["bos"]]
    if frame.prefix:
        found["bos"] = frame.prefix[0]
    if frame.suffix:
        found["eos"] = frame.suffix[0]
    private = _private(original, controls)
    _encode_merges(original["model"], private["model"])
    return Spec(original, private, vocabulary, controls, found, frame, settings)


def _encode_merges(original: dict[str, Any], private: dict[str, Any]) -> None:
    """Turn the merges into JSON once, since from here on they are only written out, several times over."""
    if "merges" in original:
        are_same = private["merges"] is original["merges"]
        original["merges"] = msgspec.Raw(msgspec.json.encode(original["merges"]))
        private["merges"] = original["merges"] if are_same else msgspec.Raw(msgspec.json.encode(private["merges"]))


def _roles(
    named: dict[str, int | None], controls: dict[str, int], vocabulary: dict[str, int], settings: dict[str, Any]
) -> dict[str, int]:
    """Find BOS, EOS, PAD and MASK in the tokenizer's files, else in the model's config, else by their usual names."""
    found = usual_roles(controls)
    for role in ("bos", "eos", "pad"):
        ids = settings.get(f"{role}_token_id")
        first: Any = ids[0] if isinstance(ids, list) and ids else ids
        # Model configs often carry a stale default, such as GPT-2's 50256 over another vocabulary.
        if first in controls.values() or (role not in found and first in vocabulary.values()):
            found[role] = first
    for role, token in named.items():
        if token is not None:
            found[role] = token
        elif settings.get(f"{role}_token", "") is None:  # the files say that there is none
            found.pop(role, None)
    return found


def _frame(processor: dict[str, Any] | None) -> Frame:
    if not processor:
        return Frame()
    if "processors" in processor:
        found = map(_frame, processor["processors"])
        return next((frame for frame in found if frame != Frame()), Frame())
    if "cls" in processor:
        cls, sep, is_bert = processor["cls"][1], processor["sep"][1], processor["type"] == "BertProcessing"
        return Frame([cls], [sep], [sep] if is_bert else [sep, sep], is_bert)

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
    return Frame(around_texts(single)[0], around_texts(single)[1], around_texts(pair)[1], has_types)


def _private(original: dict[str, Any], controls: dict[str, int]) -> dict[str, Any]:
    """Rename the control tokens, so that no text spells one, even to a Unigram or word model. No id moves."""

    def hide(name: str) -> str:
        return f"{_UNSPELLABLE}{controls[name]}" if name in controls else name

    model = dict(original["model"])
    has_controls = any(name in model["vocab"] for name in controls) if "merges" in model else True
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hide(piece), score] for piece, score in model["vocab"]]
    elif has_controls:
        model["vocab"] = {hide(piece): token for piece, token in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = hide(model["unk_token"])
    if "merges" in model:
        if has_controls:
            model["merges"] = [merge for merge in model["merges"] if not _touches(merge, controls)]
        model["dropout"] = None  # its draws could not be replayed
    added = [
        {**token, "content": hide(token["content"]), "special": True, "normalized": False}
        if token["content"] in controls
        else token
        for token in original.get("added_tokens") or []
    ]
    off = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    return {**original, **off, "model": model, "added_tokens": added}


def _touches(merge: Merge, controls: dict[str, int]) -> bool:
    return merge.left in controls or merge.right in controls or merge.left + merge.right in controls
