"""Write a conversation through its template, and cut the text into runs that say where the loss is."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from streampack.core.records import BadRecord
from streampack.objectives.chat import forms, reach, runs
from streampack.objectives.chat.breaks import Breaks
from streampack.objectives.chat.habits import Habits
from streampack.objectives.chat.layouts import Conversation
from streampack.objectives.chat.masking import Masked, Span, mask
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.skeleton import Skeleton, blank_messages
from streampack.objectives.chat.template import Refused, Template
from streampack.objectives.chat.values import Message
from streampack.tokenize import Tokenizer

TrainOn = Literal["assistant", "last", "all"]

_KEPT_SKELETONS = 4096
_MOST_SKELETON_MESSAGES = 64  # longer conversations seldom have the same roles


class Writer:
    """A writer turns conversations into runs, for one template, tokenizer and choice of turns to learn."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any], train_on: TrainOn) -> None:
        self.template = Template(source, tokenizer, variables)
        self.habits = Habits(self.template, tokenizer)
        self._train_on = train_on
        self._controls = tokenizer.controls
        self._stripping = {token: sides for token, sides in tokenizer.stripping.items() if any(sides)}
        self._skeleton = lru_cache(_KEPT_SKELETONS)(self._new_skeleton)

    def write(self, conversation: Conversation) -> list[Run]:
        """Give a conversation's runs, or none if it has nothing to learn, or raise BadRecord."""
        learnt = self._learnt_turns(conversation)
        learns_rest = self._train_on == "all" and conversation.messages
        if not learnt and not learns_rest:
            return []
        for name in conversation.own_keys:
            if name not in self.template.keys:
                raise BadRecord(
                    f"the chat template leaves out a message's `{name}`. With `transform`, make that the message's "
                    "`reasoning_content` or `tool_calls`, or the record's `tools`; if it is none of those, list it in "
                    "the objective's `harmless`"
                )
        found = self._by_skeleton(conversation, learnt)
        if found is None:
            found = self._by_masking(conversation.messages, conversation.variables, learnt)
        return runs.stripped(found, self._stripping) if self._stripping else found

    def _learnt_turns(self, conversation: Conversation) -> tuple[int, ...]:
        """Give the numbers of those of the assistant's messages that have a loss."""
        turns = [number for number, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if self._train_on == "last":
            turns = turns[-1:]
        first = 0 if self._train_on == "all" else conversation.num_prompts
        return tuple(number for number in turns if number >= first and number not in conversation.unlearnt)

    def _by_skeleton(self, conversation: Conversation, learnt: tuple[int, ...]) -> list[Run] | None:
        """Give a plain conversation's runs from one rendering, or None if it has to be masked."""
        messages = conversation.messages
        if len(messages) > _MOST_SKELETON_MESSAGES or not conversation.is_plain:
            return None
        contents = [message["content"] for message in messages]
        skeleton = self._skeleton(tuple(message["role"] for message in messages), learnt)
        if skeleton is None or self.habits.has_tokens("".join(contents)):
            return None
        return skeleton.runs_for(contents, self._rendered(messages))

    def _new_skeleton(self, roles: tuple[str, ...], learnt: tuple[int, ...]) -> Skeleton | None:
        messages = blank_messages(roles)
        try:
            return Skeleton(self._rendered(messages), self._by_masking(messages, {}, learnt))
        except BadRecord:  # masking a real conversation will say what is wrong with it, if anything
            return None

    def _rendered(self, plain_messages: list[Message]) -> str:
        messages = forms.preferred(plain_messages, self.habits) if self.habits.needs_parts else plain_messages
        return self.template.render(messages, {})

    def _by_masking(self, messages: list[Message], variables: dict[str, Any], learnt: tuple[int, ...]) -> list[Run]:
        """Give the runs of any conversation, by finding its turns in its own rendered text."""
        habits = self.habits
        messages = forms.preferred(messages, habits)  # before any break, as an escape in JSON may spell a token
        for name, value in variables.items():
            is_switch = isinstance(value, bool) or not value
            if name not in self.template.variable_names and not is_switch:
                raise BadRecord(f"the chat template leaves out its `{name}`")
        whole = json.dumps([messages, variables], ensure_ascii=False, default=str)
        mark, in_control, in_tag = islice(_unused_characters(whole), 3)
        breaks = Breaks(in_control, in_tag) if habits.has_tokens(whole) else None
        if breaks:
            messages, variables = breaks.put_in(messages, variables, habits)

        masked, num_dropped = self._masked(messages, variables, mark)
        if any(habits.token.search(masked.text, *span) for span in masked.typed.values()):
            raise BadRecord("the chat template would make one of its own tokens out of a message's text")
        found = runs.cut(masked.text, self._spans_with_loss(masked, learnt), habits.control, self._controls)
        if breaks:
            found = breaks.take_out(found)
        if num_dropped:
            found.append((runs.DROPPED_REASONING, num_dropped))
        return found

    def _masked(self, messages: list[Message], variables: dict[str, Any], mark: str) -> tuple[Masked, int]:
        """Mask the first form that the template writes in full, and count the turns whose reasoning it dropped."""
        errors = []
        for form in forms.to_try(messages):
            try:
                masked = mask(self.template, self.habits, form, variables, mark)
                return masked, reach.check(masked, variables, self.habits)
            except BadRecord as error:
                errors.append(error)
        raise next((error for error in errors if not isinstance(error, Refused)), errors[0])

    def _spans_with_loss(self, masked: Masked, learnt: tuple[int, ...]) -> list[Span]:
        if self._train_on != "all":
            return [span for number in learnt for span in masked.generated(number)]
        unlearnt = [span for number, span in masked.turns.items() if number not in learnt]
        edges = [0, *(edge for span in unlearnt for edge in span), len(masked.text)]
        return list(map(Span, edges[::2], edges[1::2], strict=True))


def _unused_characters(text: str) -> Iterator[str]:
    """Yield the characters of a private-use plane that the text does not hold."""
    candidates = map(chr, range(0x10FFFD, 0xF0000, -1))
    used = set(text) if any(chr(0x10FFFD - back) in text for back in range(3)) else set()
    return (character for character in candidates if character not in used)
