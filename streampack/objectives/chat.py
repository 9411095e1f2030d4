"""Conversations through a chat template, with loss on what the assistant says.

Nothing here relies on generation marks or on a tokenizer's offsets. The template is rendered twice:
with the real messages, and with a marker in place of each. What lies between the markers is the
template's own text, the only place where control tokens are recognised, and it shows where each
message is in the real rendering. A template for which the two do not line up is refused.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from streampack.core import keyed, records
from streampack.core.records import MISSING, BadRecord, Record
from streampack.core.tokens import CONTEXT, ID_MASK, SPECIAL, Tokens, lengths_of, offsets_of, ranges
from streampack.errors import ConfigError
from streampack.objectives.causal import Causal
from streampack.objectives.template import ChatTemplate, Message, Run, Unmaskable
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}

_decode_runs = msgspec.msgpack.Decoder(list[Run]).decode


class Chat(Causal, tag="chat", frozen=True):
    default_packing: ClassVar[str] = "best_fit"
    reads_text_only: ClassVar[bool] = False
    adds_bos_and_eos: ClassVar[bool] = False
    template: str | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    prompt_field: str = "prompt"
    completion_field: str = "completion"

    def identity(self, tokenizer: Tokenizer) -> object:
        return keyed.digest(
            self.template or tokenizer.chat_template, self.train_on, self.prompt_field, self.completion_field
        )

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        if not packing.keeps_documents_whole or packing.is_asked_to_split:
            raise ConfigError(
                "`chat` keeps conversations whole: use the packing best_fit, greedy or none, "
                'with an `overflow` of "truncate", "drop" or "error"'
            )
        if spec.bos is not None or spec.eos is not None:
            raise ConfigError("a chat template places its own BOS and EOS: leave `bos` and `eos` out")
        self._try_template(tokenizer, spec)
        return replace(super().adapt(spec, packing, tokenizer), overflow="truncate")

    def _try_template(self, tokenizer: Tokenizer, spec: RowSpec) -> None:
        """On a plain conversation, so that one that can never work is refused at construction."""
        messages = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(("user", "assistant") * 2)]
        try:
            document = self.document({"messages": messages}, "messages", tokenizer)
        except BadRecord as error:
            raise ConfigError(
                f"{error}. Give the objective a `template` that writes each message once, as it is."
            ) from None
        expected = tokenizer.encode_with_controls(self._template(tokenizer).render(messages))
        if expected not in (None, (self.encode([document], tokenizer, spec, Counter()).ids & ID_MASK).tolist()):
            raise ConfigError("this tokenizer reads text differently beside special tokens, so `chat` cannot use it")

    def _template(self, tokenizer: Tokenizer) -> ChatTemplate:
        source = self.template or tokenizer.chat_template
        if not source:
            raise ConfigError("the tokenizer has no chat template: give the objective a `template`, in Jinja")
        return _compiled(source, tokenizer)

    def fields(self, text_field: str) -> tuple[str, ...]:
        return (*_conversation_fields(text_field), self.prompt_field, self.completion_field)

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        messages = self._messages(record, text_field)
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not (messages if self.train_on == "all" else turns):
            return b""
        try:
            scored = {"assistant": turns, "last": turns[-1:], "all": None}[self.train_on]
            return msgspec.msgpack.encode(self._template(tokenizer).runs(messages, scored))
        except Unmaskable as error:
            raise BadRecord(str(error)) from None

    def _messages(self, record: Record, text_field: str) -> list[Message]:
        names = _conversation_fields(text_field)
        given = next((found for name in names if (found := records.lookup(record, name)) not in (MISSING, None)), None)
        if given is None:
            prompt, completion = (records.lookup(record, name) for name in (self.prompt_field, self.completion_field))
            if MISSING in (prompt, completion):
                raise BadRecord(
                    f"it has no `{names[0]}`, nor `{self.prompt_field}` and `{self.completion_field}`, only "
                    f"{list(record)}; set `text_field`, or the objective's `prompt_field` and `completion_field`"
                )
            given = [*_as_turns(prompt, "user"), *_as_turns(completion, "assistant")]
        if isinstance(given, str):  # as in a CSV cell
            with suppress(ValueError):
                given = msgspec.json.decode(given)
        if not isinstance(given, list):
            raise BadRecord(f"its conversation is a {type(given).__name__}, not a list of messages")
        return [_message(item) for item in given]

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        conversations = [_decode_runs(document) for document in documents]
        runs = [run for conversation in conversations for run in conversation]
        firsts = offsets_of(lengths_of(conversations))
        # Where the loss starts inside a text, the ids of what comes before tell at which token.
        heads = [item[:start].encode() if start and isinstance(item, str) else b"" for item, start in runs]
        texts = [item.encode() if isinstance(item, str) else b"" for item, _ in runs]
        whole, before = (tokenizer.encode_runs(part, firsts[:-1].tolist()) for part in (texts, heads))
        controls = np.array([item if isinstance(item, int) else -1 for item, _ in runs])
        is_control = controls >= 0
        ids = np.insert(whole.ids, whole.offsets[:-1][is_control], controls[is_control] | SPECIAL)
        lengths = whole.lengths + is_control
        offsets = offsets_of(lengths)

        unscored = np.where([start is None for _, start in runs], lengths, _common_lengths(before, whole))
        ids[ranges(offsets[:-1], unscored)] |= CONTEXT
        return Tokens(ids, offsets[firsts])


_compiled = lru_cache(8)(ChatTemplate)


def _conversation_fields(text_field: str) -> tuple[str, ...]:
    return ("messages", "conversations") if text_field == "text" else (text_field,)


def _common_lengths(heads: Tokens, wholes: Tokens) -> np.ndarray:
    """A token that straddles the edge, such as a space joined to the answer's first word, comes after it."""
    lengths = np.minimum(heads.lengths, wholes.lengths)
    differs = heads.ids[ranges(heads.offsets[:-1], lengths)] != wholes.ids[ranges(wholes.offsets[:-1], lengths)]
    np.minimum.at(lengths, np.repeat(np.arange(len(lengths)), lengths)[differs], ranges(0, lengths)[differs])
    return lengths


def _as_turns(given: Any, role: str) -> list[Any]:
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _message(item: Any) -> Message:
    role, content = records.lookup(item, "role"), records.lookup(item, "content")
    if role is MISSING:
        role, content = records.lookup(item, "from"), records.lookup(item, "value")
    if not isinstance(role, str) or content is MISSING:
        raise BadRecord(f"a message needs `role` and `content`, or `from` and `value`: {item!r:.100}")
    # A role is written into the template's own text, so it must not be able to spell a control token.
    if not re.fullmatch(r"[\w -]{1,40}", role):
        raise BadRecord(f"the role {role!r:.60} is not a plain word")
    if item.get("tool_calls") or item.get("function_call"):
        raise BadRecord(
            "a message has tool calls, which cannot be masked; write them into its content with `transform`"
        )
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": records.as_utf8(content, "content").decode()}
