"""Find a pair's two conversations in a record, and the prompt that they share. `chat` reads each of them."""

import math
import re
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.objectives.chat.layouts import Conversation, LacksPrompt, Names, as_turns, conversation_in, spoken
from streampack.objectives.chat.messages import decoded
from streampack.objectives.chat.regrouping import regrouped
from streampack.objectives.chat.unread import verdict_in
from streampack.objectives.chat.values import plain
from streampack.packing.pairs import VALUE_NAMES

_SIDES = ("chosen", "rejected")
_ASKING_ROLES = ("system", "developer", "user")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # of a transcript, as in Anthropic's HH-RLHF
# Under these names, data sets say which of two numbered answers is the better.
CHOICE_FIELDS = (
    *("label", "labels", "choice", "best", "better_response_id", "safer_response_id"),
    *("winner", "winner_model_a", "preference", "overall_preference", "preferred"),
)
_OPEN_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant: ?", re.DOTALL)
_LARGEST_FLOAT32 = 3.4e38


class Pair(NamedTuple):
    """These are a record's two answers as they were saved, and the rest of it under the names that `chat` reads."""

    chosen: Any
    rejected: Any
    rest: dict[str, Any]
    names: Names

    @property
    def has_prompt(self) -> bool:
        """This is true if a prompt is saved beside the two."""
        names = (*self.names.conversation, self.names.prompt)
        if self.names.prompt == "instruction":
            names += ("input",)
        return any(plain(records.lookup(self.rest, name)) for name in names)


def pair_in(record: Record, names: Names, answer_fields: tuple[str, str]) -> Pair:
    """Take a record's answers out of it, or raise BadRecord."""
    chosen, rejected = (_answer(record, name, side) for name, side in zip(answer_fields, _SIDES, strict=True))
    taken = (*_SIDES, *map(str.lower, answer_fields))
    rest = {name: value for name, value in record.items() if str(name).lower() not in taken}
    if isinstance(request := plain(rest.get("input")), dict) and "messages" in request:  # OpenAI's, with its tools
        del rest["input"]
        rest |= request
    if verdict := _verdict(rest, names, answer_fields):
        raise BadRecord(
            f"its `{verdict}` may say which answer is the better. If `{answer_fields[0]}` always is, list "
            f"`{verdict}` in the objective's `harmless`; if not, put the answers in order with `transform`"
        )
    if plain(records.lookup(rest, names.prompt)) is None and plain(records.lookup(rest, "instruction")) is not None:
        names = names._replace(prompt="instruction")
    for name in filter(rest.__contains__, names.conversation):
        if plain(rest[name]) in (chosen, rejected):  # only a copy
            del rest[name]
    return Pair(chosen, rejected, rest, names._replace(completion="chosen"))


def _verdict(rest: dict[str, Any], names: Names, answer_fields: tuple[str, str]) -> str | None:
    fields = {str(name).lower(): plain(value) for name, value in rest.items()}
    are_numbered = answer_fields[0][:-1] == answer_fields[1][:-1]  # as `response_a` and `response_b` are
    for name in CHOICE_FIELDS if are_numbered else ():
        if fields.get(name) is not None and name not in names.harmless:
            return name
    return verdict_in(fields, names.harmless, is_pair=True)


def _answer(record: Record, name: str, side: str) -> Any:
    answer = decoded(plain(records.lookup(record, name)), name)
    if answer is None:
        raise BadRecord(f"it has no `{name}`, only {list(record)}; set the objective's `{side}_field`")
    if not isinstance(answer, str | list | dict) or answer in ([], {}):
        raise BadRecord(f"its `{name}` is {answer!r:.60}, not a text or messages; make it one with `transform`")
    return answer


def conversations_in(pair: Pair) -> tuple[Conversation, Conversation]:
    """Give the chosen and the rejected conversation, in which only what follows the prompt is to be learnt."""
    answers = [pair.chosen, pair.rejected]
    has_prompt = pair.has_prompt
    prompt = records.lookup(pair.rest, pair.names.prompt)
    if not has_prompt and isinstance(pair.chosen, list) and isinstance(pair.rejected, str):
        answers[1] = [*pair.chosen[:-1], *as_turns(pair.rejected, "assistant")]  # another last turn, as in ms-swift
    elif not has_prompt:
        answers = [_transcript(answer) if isinstance(answer, str) else answer for answer in answers]
    elif all(isinstance(answer, str) and _SPEAKER.match(answer) for answer in answers):
        raise BadRecord("its answers are whole transcripts, with a prompt beside them; remove that with `transform`")
    elif isinstance(prompt, str) and _OPEN_TRANSCRIPT.fullmatch(prompt):
        pair = pair._replace(rest={**pair.rest, pair.names.prompt: _transcript(prompt)[:-1]})
        answers = [answer.removeprefix(" ") if isinstance(answer, str) else answer for answer in answers]
    turns = [regrouped(as_turns(answer, "assistant")) for answer in answers]
    chosen, rejected = _conversation(pair, *turns), _conversation(pair, *reversed(turns))
    alike = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    num_prompts = len(list(takewhile(lambda both: both[0] == both[1], alike)))
    if has_prompt and spoken(turns[0][0], pair.names)[0] not in _ASKING_ROLES:
        num_prompts = min(num_prompts, len(chosen.messages) - len(turns[0]))  # answers may begin alike
    for side, conversation in zip(_SIDES, (chosen, rejected), strict=True):
        roles = [message["role"] for message in conversation.messages[num_prompts:]]
        if "assistant" not in roles:
            raise BadRecord(f"its {side} conversation has no answer by the assistant after the prompt")
        if not num_prompts or roles[0] in _ASKING_ROLES:
            raise BadRecord(
                f"its two conversations share no prompt: they part at message {num_prompts + 1}, before they answer "
                "the same question. If the prompt is in a field of its own, set the objective's `prompt_field`"
            )
        conversation.num_prompts = num_prompts
    return chosen, rejected


def _conversation(pair: Pair, own: list[Any], other: list[Any]) -> Conversation:
    """Read one answer as `chat` reads a chosen one. The other tells whether the prompt ends with an answer."""
    try:
        return conversation_in({**pair.rest, "chosen": own, "rejected": other}, pair.names)
    except LacksPrompt:
        raise BadRecord(
            "an answer is a whole conversation that lacks the prompt beside it. If the two conversations are "
            "right as they are, remove that prompt with `transform`"
        ) from None


def _transcript(text: str) -> list[dict[str, str]]:
    before, *pieces = _SPEAKER.split("\n\n" + text.lstrip())
    if before:
        raise BadRecord(
            "its answers are texts with no prompt beside them. Name that with the objective's `prompt_field`, "
            "or set `template: false` if each text holds the prompt and needs no chat template"
        )
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def plain_records_in(pair: Pair) -> list[Record]:
    """Give a record of a prompt and a completion for each answer. Two whole texts' prompt is how both start."""
    answers, rest = [pair.chosen, pair.rejected], pair.rest
    if not pair.has_prompt and all(isinstance(answer, str) for answer in answers):
        prompt = commonprefix(answers).removesuffix(" ")  # a space goes with the word after it
        if not prompt:
            raise BadRecord("its two texts share no prompt; if that has a field, set the objective's `prompt_field`")
        answers, rest = [answer[len(prompt) :] for answer in answers], {**rest, pair.names.prompt: prompt}
    return [{**rest, "chosen": answer} for answer in answers]


def values_in(record: Record) -> list[float]:
    """Give a pair's numbers, with NaN for those that it lacks."""
    values = [_number(record, name) for name in VALUE_NAMES]
    if math.isnan(values[1]) != math.isnan(values[2]):
        raise BadRecord(f"it has only one of `{VALUE_NAMES[1]}` and `{VALUE_NAMES[2]}`; give both or neither")
    return values


def _number(record: Record, name: str) -> float:
    given = plain(records.lookup(record, name))
    if given is None or given == "":
        return math.nan
    try:
        if abs(number := float(given)) < _LARGEST_FLOAT32:  # a table's cells are all text
            return number
    except TypeError, ValueError, OverflowError:
        pass
    raise BadRecord(f"its `{name}` is {given!r:.60}, not a finite number; mend or remove it with `transform`")
