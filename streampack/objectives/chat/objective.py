"""The `chat` objective."""

import json
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Literal

from streampack.core import keyed
from streampack.core.records import BadRecord, Record
from streampack.core.tokens import ID_MASK, Tokens
from streampack.errors import ConfigError
from streampack.objectives.causal import Causal
from streampack.objectives.chat import runs
from streampack.objectives.chat.layouts import OTHER_FIELDS, Conversation, Names, conversation_in, plain_texts_in
from streampack.objectives.chat.writer import Learnt, Writer
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer


class Chat(Causal, tag="chat", frozen=True):
    """The loss is on what the assistant says."""

    default_packing: ClassVar[str] = "best_fit"
    reads_text_only: ClassVar[bool] = False
    adds_bos_and_eos: ClassVar[bool] = False
    template: str | bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    prompt_field: str = "prompt"
    completion_field: str = "completion"

    def identity(self, tokenizer: Tokenizer) -> object:
        fixed = [self._source(tokenizer), self.train_on, self.prompt_field, self.completion_field]
        return keyed.digest(*fixed, self.chat_template_kwargs) if self.chat_template_kwargs else keyed.digest(*fixed)

    def adapt(self, spec: RowSpec, packing: Packing, tokenizer: Tokenizer) -> RowSpec:
        if not packing.keeps_documents_whole or packing.is_asked_to_split:
            raise ConfigError(
                "`chat` keeps conversations whole: use the packing best_fit, greedy or none, "
                'with an `overflow` of "truncate", "drop" or "error"'
            )
        if spec.bos is not None or spec.eos is not None:
            raise ConfigError("a chat template places its own BOS and EOS: leave `bos` and `eos` out")
        writer = self._writer(tokenizer)
        known = sorted(writer.template.variable_names) if writer else []
        if unknown := [name for name in self.chat_template_kwargs or {} if name not in known]:
            raise ConfigError(f"chat_template_kwargs: the chat template has no `{unknown[0]}`, only {known}")
        if writer:
            self._try_template(writer, tokenizer, spec)
        elif "eos" not in tokenizer.roles:
            raise ConfigError("the tokenizer has no chat template, nor an EOS to end a completion: give a `template`")
        return replace(super().adapt(spec, packing, tokenizer), overflow="truncate")

    def _try_template(self, writer: Writer, tokenizer: Tokenizer, spec: RowSpec) -> None:
        """On a plain conversation, so that one that can never work is refused at construction."""
        messages = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(("user", "assistant") * 2)]
        try:
            found = writer.runs(Conversation(messages), Learnt((1, 3), has_rest=False))
        except BadRecord as error:
            raise ConfigError(f"{error}. Give the objective a `template` that writes each message as it is.") from None
        names = {token: name for name, token in tokenizer.controls.items()}
        text = "".join(item if isinstance(item, str) else names[item] for item, _ in found)
        ids = self.encode([runs.to_document(found)], tokenizer, spec, Counter()).ids & ID_MASK
        if tokenizer.encode_with_controls(text) not in (None, ids.tolist()):
            raise ConfigError("this tokenizer reads text differently beside special tokens, so `chat` cannot use it")

    def _source(self, tokenizer: Tokenizer) -> str | None:
        if self.template is False:
            return None
        return self.template if self.template and self.template is not True else tokenizer.chat_template

    def _writer(self, tokenizer: Tokenizer, has_tools: bool = False) -> Writer | None:
        source = self._source(tokenizer)
        if has_tools and source == tokenizer.chat_template:
            source = tokenizer.tool_template or source
        variables = json.dumps(self.chat_template_kwargs) if self.chat_template_kwargs else "{}"
        return _compiled(source, tokenizer, variables) if source else None

    def fields(self, text_field: str) -> tuple[str, ...]:
        names = Names(text_field, self.prompt_field, self.completion_field)
        return tuple(dict.fromkeys((*names.conversation, names.prompt, names.completion, *OTHER_FIELDS)))

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        names = Names(text_field, self.prompt_field, self.completion_field)
        conversation = conversation_in(record, names)
        writer = self._writer(tokenizer, "tools" in conversation.variables)
        if writer is None:
            return self._without_template(record, names, tokenizer)
        learnt = self._learnt(conversation)
        if not (learnt.turns or (learnt.has_rest and conversation.messages)):
            return b""
        return runs.to_document(writer.runs(conversation, learnt))

    def _learnt(self, conversation: Conversation) -> Learnt:
        turns = [number for number, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if self.train_on == "last":
            turns = turns[-1:]
        first = 0 if self.train_on == "all" else conversation.num_prompts
        if first or conversation.unlearnt:
            turns = [number for number in turns if number >= first and number not in conversation.unlearnt]
        return Learnt(tuple(turns), self.train_on == "all")

    def _without_template(self, record: Record, names: Names, tokenizer: Tokenizer) -> bytes:
        texts = plain_texts_in(record, names)
        if texts is None:
            raise ConfigError(
                "the tokenizer has no chat template, so it can take only a plain prompt and completion: "
                "give the objective a `template`, in Jinja"
            )
        prompt, completion = texts
        bos: list[runs.Run] = [(token, None) for token in tokenizer.template.prefix]
        text = (prompt + completion, 0 if self.train_on == "all" else len(prompt))
        return runs.to_document([*bos, text, (tokenizer.roles["eos"], 0)]) if prompt or completion else b""

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        first_text = 0 if self._source(tokenizer) else len(tokenizer.template.prefix)
        return runs.to_tokens(documents, tokenizer, counts, first_text)


@lru_cache(8)
def _compiled(source: str, tokenizer: Tokenizer, variables_json: str) -> Writer:
    return Writer(source, tokenizer, json.loads(variables_json))
