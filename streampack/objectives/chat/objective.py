"""The `chat` objective checks its settings, and takes each record through the steps that this package lists."""

import json
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

from streampack.core import keyed
from streampack.core.records import BadRecord, Record
from streampack.core.tokens import ID_MASK, Tokens
from streampack.errors import ConfigError
from streampack.objectives.causal import Causal
from streampack.objectives.chat.document import to_document, to_tokens
from streampack.objectives.chat.layouts import OTHER_FIELDS, Conversation, Names, conversation_in, plain_texts_in
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.writer import TrainOn, Writer
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer


class Chat(Causal, tag="chat", frozen=True):
    """The loss is on what the assistant says."""

    default_packing: ClassVar[str] = "best_fit"
    reads_text_only: ClassVar[bool] = False
    adds_bos_and_eos: ClassVar[bool] = False
    drops_filled_nulls: ClassVar[bool] = True
    template: str | bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    train_on: TrainOn = "assistant"
    prompt_field: str = "prompt"
    completion_field: str = "completion"
    harmless: tuple[str, ...] = ()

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
            self._try_template(writer, tokenizer)
        elif "eos" not in tokenizer.roles:
            raise ConfigError("the tokenizer has no chat template, nor an EOS to end a completion: give a `template`")
        return replace(super().adapt(spec, packing, tokenizer), overflow="truncate")

    def _try_template(self, writer: Writer, tokenizer: Tokenizer) -> None:
        """Write a plain conversation, so that a template that can never work is refused at construction."""
        messages = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(("user", "assistant") * 2)]
        try:
            found = writer.write(Conversation(messages, variables=writer.habits.needed_variables))
        except BadRecord as error:
            raise ConfigError(f"{error}. Give the objective a `template` that writes each message as it is.") from None
        names = {token: name for name, token in tokenizer.controls.items()}
        text = "".join(item if isinstance(item, str) else names[item] for item, _ in found)
        ids = to_tokens([to_document(found)], tokenizer, Counter()).ids & ID_MASK
        if tokenizer.encode_with_controls(text) not in (None, ids.tolist()):
            raise ConfigError("this tokenizer reads text differently beside special tokens, so `chat` cannot use it")

    def _source(self, tokenizer: Tokenizer) -> str | None:
        if self.template is False:
            return None
        return self.template if self.template and self.template is not True else tokenizer.chat_template

    def _writer(self, tokenizer: Tokenizer, has_tools: bool = False) -> Writer | None:
        source, variables = self._source(tokenizer), self.chat_template_kwargs or {}
        if has_tools and tokenizer.tool_template and source == tokenizer.chat_template:
            source = tokenizer.tool_template
        return _compiled(source, tokenizer, json.dumps(variables), self.train_on) if source else None

    def _names(self, text_field: str) -> Names:
        return Names(text_field, self.prompt_field, self.completion_field, frozenset(map(str.lower, self.harmless)))

    def fields(self, text_field: str) -> tuple[str, ...]:
        names = self._names(text_field)
        return tuple(dict.fromkeys((*names.conversation, names.prompt, names.completion, *OTHER_FIELDS)))

    def document(self, record: Record, text_field: str, tokenizer: Tokenizer) -> bytes:
        names = self._names(text_field)
        conversation = conversation_in(record, names)
        writer = self._writer(tokenizer, has_tools="tools" in conversation.variables)
        runs = writer.write(conversation) if writer else self._without_template(record, names, tokenizer)
        return to_document(runs) if runs else b""

    def _without_template(self, record: Record, names: Names, tokenizer: Tokenizer) -> list[Run]:
        texts = plain_texts_in(record, names)
        if texts is None:
            raise ConfigError(
                "the tokenizer has no chat template, so it can take only a plain prompt and completion: "
                "give the objective a `template`, in Jinja"
            )
        prompt, completion = texts
        bos: list[Run] = [(token, None) for token in tokenizer.frame.prefix]
        text = (prompt + completion, 0 if self.train_on == "all" else len(prompt))
        return [*bos, text, (tokenizer.roles["eos"], 0)] if prompt or completion else []

    def encode(self, documents: list[bytes], tokenizer: Tokenizer, spec: RowSpec, counts: Counter[str]) -> Tokens:
        first_text = 0 if self._source(tokenizer) else len(tokenizer.frame.prefix)
        return to_tokens(documents, tokenizer, counts, first_text)


@lru_cache(8)
def _compiled(source: str, tokenizer: Tokenizer, variables_json: str, train_on: TrainOn) -> Writer:
    return Writer(source, tokenizer, json.loads(variables_json), train_on)
