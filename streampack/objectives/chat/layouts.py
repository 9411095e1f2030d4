"""Find the conversation in a record, in whichever of the usual layouts it was saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.objectives.chat import unread
from streampack.objectives.chat.calls import to_tool
from streampack.objectives.chat.messages import decoded, own_keys, to_message, usual_message
from streampack.objectives.chat.regrouping import regrouped
from streampack.objectives.chat.values import MEDIA_FIELDS, Message, parsed, plain, refuse_media, strings_in

_SYSTEM_FIELDS = ("system", "system_prompt")
_PREFERENCE_FIELDS = ("chosen", "rejected")
# All that may add to a conversation, or tell that a record is none.
OTHER_FIELDS = (
    *("instruction", "input", "output", "history", "tools", "functions", "documents", "chat_template_kwargs"),
    *MEDIA_FIELDS,
    *_SYSTEM_FIELDS,
    *_PREFERENCE_FIELDS,
    *unread.CHECKED_FIELDS,
)
_LAYOUT_FIELDS = frozenset(("instruction", "input", "output", *_PREFERENCE_FIELDS))
_MEANINGFUL = frozenset(OTHER_FIELDS)


class LacksPrompt(BadRecord):
    """A record's answer is a whole conversation, which does not hold the prompt that is saved beside it."""


class Names(NamedTuple):
    """These are the names that the settings give to a record's fields."""

    text: str
    prompt: str
    completion: str
    harmless: frozenset[str] = frozenset()  # the keys and roles, in lower case, that say nothing of what to learn

    @property
    def conversation(self) -> tuple[str, ...]:
        return ("messages", "conversations") if self.text == "text" else (self.text,)


@dataclass(slots=True)
class Conversation:
    """A conversation holds a record's messages as templates expect them, and says which must not be learnt."""

    messages: list[Message]
    unlearnt: frozenset[int] = frozenset()  # the messages that are marked so
    num_prompts: int = 0  # the first messages, which a completion follows
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and its own
    own_keys: tuple[str, ...] = ()  # of its messages, which the template must read

    @property
    def is_plain(self) -> bool:
        """This is true if each message is just a role and a text, and there are no variables."""
        return not self.variables and all(len(one) == 2 and type(one.get("content")) is str for one in self.messages)


def conversation_in(record: Record, names: Names) -> Conversation:
    """Read a record as a conversation, or raise BadRecord."""
    fields = {name: plain(value) for spelt, value in record.items() if (name := str(spelt).lower()) in _MEANINGFUL}
    if fields:
        given_names = {names.text.lower(), names.prompt.lower(), names.completion.lower()}
        for name in given_names - _LAYOUT_FIELDS:  # such a field has only the meaning that it was given
            fields.pop(name, None)
        refuse_media(fields)
        _refuse_preferences(fields, names)
        unread.refuse_marks(fields, names.harmless)
    items, num_prompts, has_prompt = _items(record, fields, names)
    messages: list[Any] = list(map(usual_message, items))
    unlearnt: list[int] = []
    keys: tuple[str, ...] = ()
    if None in messages:
        prompt = regrouped(items[:num_prompts])
        items, num_prompts = prompt + regrouped(items[num_prompts:]), len(prompt)
        messages = list(map(usual_message, items))
        items = [item if messages[at] else parsed(plain(item), "a message") for at, item in enumerate(items)]
        unlearnt = _convert_others(items, messages, names)
        keys = tuple(name for one in messages for name in own_keys(one) if name not in names.harmless)
    if system := _system_message(fields, messages, names):
        messages.insert(0, system)
        unlearnt = [number + 1 for number in unlearnt]
        num_prompts += 1
    variables = _variables(fields, is_sharegpt=any(item.get("from") for item in items)) if fields else {}
    if fields:
        unread.refuse_texts(fields, messages, has_prompt, names.harmless | given_names)
    return Conversation(messages, frozenset(unlearnt), num_prompts, variables, keys)


def _convert_others(items: list[Any], messages: list[Any], names: Names) -> list[int]:
    """Fill in the messages that are None, and give the numbers of those that are marked not to be learnt."""
    unlearnt = []
    for at, item in enumerate(items):
        if messages[at] is None:
            messages[at], mark = to_message(item, names.harmless)
            if mark and (role := messages[at]["role"]) != "assistant":
                raise BadRecord(f"a `{role}` turn is marked to be learnt, and only the assistant's can be")
            if mark is False:
                unlearnt.append(at)
    return unlearnt


def plain_texts_in(record: Record, names: Names) -> tuple[str, str] | None:
    """Give a record's prompt and completion, or None unless those two texts are all that it has."""
    prompt, completion = (records.lookup(record, name) for name in (names.prompt, names.completion))
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return None
    conversation = conversation_in(record, names)
    if not conversation.is_plain or len(conversation.messages) != 2:
        return None
    first, second = conversation.messages
    return first["content"], second["content"]


def _refuse_preferences(fields: dict[str, Any], names: Names) -> None:
    is_chosen_by_name = names.text != "text" or names.completion == "chosen"
    if not is_chosen_by_name and any(fields.get(name) for name in _PREFERENCE_FIELDS):
        raise BadRecord(
            "it is preference data, with `chosen` and `rejected`, not a chat to imitate. For DPO or a reward model, "
            'set objective="preference". To fine-tune on the chosen answers, set `text_field`, or the '
            'objective\'s `completion_field`, to "chosen"'
        )
    if name := unread.verdict_in(fields, names.harmless):
        raise BadRecord(
            f"it is preference data, with a `{name}` of {fields[name]}, not a chat to imitate. To fine-tune on "
            "the good answers, keep those with `where`. If the field is no verdict, list it in the objective's "
            "`harmless`"
        )


def _items(record: Record, fields: dict[str, Any], names: Names) -> tuple[list[Any], int, bool]:
    """Give a record's messages as they were saved, how many are a prompt, and whether a prompt's field gave those."""
    completion = plain(records.lookup(record, names.completion))
    if names.completion in _PREFERENCE_FIELDS:
        completion = decoded(completion, names.completion)
    for name in names.conversation:
        given = records.lookup(record, name)
        if type(given) is not list:
            given = parsed(plain(given), f"`{name}`")
        if given is None:
            continue
        if not isinstance(given, list):
            raise BadRecord(f"its conversation is a {type(given).__name__}, not a list of messages")
        return *_with_completion(given, name, completion, record, fields, names), False

    saved = plain(records.lookup(record, names.prompt))
    prompt = decoded(saved, names.prompt)
    if prompt is not saved:
        completion = decoded(completion, names.completion)
    is_alpaca = names.prompt.lower() == "instruction"
    if (prompt is None or completion is None) and fields.get("instruction") is not None:
        prompt, is_alpaca = fields["instruction"], True
        completion = fields.get("output") if completion is None else completion
    if prompt is None and names.completion in _PREFERENCE_FIELDS and isinstance(completion, list):
        prompt = completion[:-1]  # the pair's two conversations each hold it
    if prompt is None or completion is None:
        raise BadRecord(
            f"it has no `{names.conversation[0]}`, nor `{names.prompt}` and `{names.completion}`, only "
            f"{list(record)}; set `text_field`, or the objective's `prompt_field` and `completion_field`"
        )
    if is_alpaca and fields.get("input"):
        prompt = f"{prompt}\n{fields['input']}" if prompt else fields["input"]
    history = _history(fields.get("history"))
    items, num_prompts = _joined([*history, *as_turns(prompt, "user")], as_turns(completion, "assistant"), names)
    # As in LLaMA-Factory, the answers in an Alpaca record's history are learnt too.
    return items, 0 if is_alpaca else num_prompts, True


def _with_completion(
    given: list[Any], name: str, completion: Any, record: Record, fields: dict[str, Any], names: Names
) -> tuple[list[Any], int]:
    """Join the messages that a record holds under `name` to any prompt or completion that belongs with them."""
    if names.completion in _PREFERENCE_FIELDS and completion:
        given, answer = _unanswered(given, fields, names), as_turns(completion, "assistant")
        if not _awaits_answer(given, names) and spoken(answer[0], names)[0] == "assistant":
            given = [*given, *_prompt_turns(record, names)]  # they are only its history
        return _joined(given, answer, names)
    if name in _PREFERENCE_FIELDS and given and spoken(given[0], names)[0] == "assistant":
        return _joined(_prompt_turns(record, names), given, names)
    if completion and names.text == "text" and not set(strings_in(completion)) <= {"", *strings_in(plain(given))}:
        if _awaits_answer(given, names):
            return _joined(given, as_turns(completion, "assistant"), names)
        raise BadRecord(f"it has `{name}` and also another `{names.completion}`; join them with `transform`")
    return given, 0


def _prompt_turns(record: Record, names: Names) -> list[Any]:
    prompt = decoded(plain(records.lookup(record, names.prompt)), names.prompt)
    return as_turns(prompt, "user") if prompt else []


def _awaits_answer(items: list[Any], names: Names) -> bool:
    return bool(items) and spoken(items[-1], names)[0] not in ("system", "developer", "assistant")


def _joined(prompt: list[Any], completion: list[Any], names: Names) -> tuple[list[Any], int]:
    """Give a prompt's messages and its completion's, each once, and say how many come before the answer."""
    if len(completion) < 2 or not prompt:
        return [*prompt, *completion], len(prompt)
    asked, said = ([spoken(item, names) for item in items] for items in (prompt, completion))
    if said[0][0] not in ("system", "user"):
        return [*prompt, *completion], len(prompt)
    if asked[0][0] == "system" and said[0][0] != "system" and asked[1:2] == said[:1]:
        completion, said = [prompt[0], *completion], [asked[0], *said]
    unread = iter(said)
    if all(turn in unread for turn in asked):  # the completion is the whole conversation
        return completion, len(said) - len(list(unread))
    if asked[-1][0] == "user" or asked[0] == said[0]:
        raise LacksPrompt(
            f"its `{names.completion}` is a whole conversation that lacks its prompt. To read that alone, "
            f'set `text_field` to "{names.completion}"'
        )
    return [*prompt, *completion], len(prompt)


def _unanswered(conversation: list[Any], fields: dict[str, Any], names: Names) -> list[Any]:
    """Give a pair's conversation without its last message, if that is already one of the two answers."""
    answers = [as_turns(fields[name], "assistant")[-1] for name in _PREFERENCE_FIELDS if fields.get(name)]
    is_answered = conversation and spoken(conversation[-1], names) in [spoken(answer, names) for answer in answers]
    return conversation[:-1] if is_answered else conversation


def spoken(item: Any, names: Names) -> tuple[str, Any, Any]:
    """Give a saved message's role, content and calls, by which it can be compared with one in another layout."""
    message = usual_message(item) or to_message(regrouped([parsed(plain(item), "a message")])[0], names.harmless)[0]
    content = message.get("content", "")
    return message["role"], content.strip() if isinstance(content, str) else content, message.get("tool_calls")


def as_turns(given: Any, role: str) -> list[Any]:
    if isinstance(given, dict):
        return [given]
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _history(given: Any) -> list[Any]:
    turns = []
    for pair in parsed(given, "`history`") or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("its `history` is not a list of questions with their answers")
        question, answer = pair
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns


def _system_message(fields: dict[str, Any], messages: list[Message], names: Names) -> Message | None:
    text = next(filter(None, map(fields.get, _SYSTEM_FIELDS)), None)
    if text is None:
        return None
    message, _ = to_message({"role": "system", "content": text}, names.harmless)
    if not messages or messages[0]["role"] != "system":
        return message
    if messages[0].get("content") != message["content"]:
        raise BadRecord("it has a `system` field and another system message; keep one with `transform`")
    return None


def _variables(fields: dict[str, Any], is_sharegpt: bool) -> dict[str, Any]:
    variables: Any = {}
    if "chat_template_kwargs" in fields:
        variables = parsed(fields["chat_template_kwargs"], "`chat_template_kwargs`") or {}
    if not isinstance(variables, dict):
        raise BadRecord("its `chat_template_kwargs` is not an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    tools = []
    for name in filter(fields.__contains__, ("tools", "functions")):
        given = parsed(fields[name], f"`{name}`") or []
        is_bare = is_sharegpt or name == "functions"
        tools += [to_tool(tool, is_bare) for tool in (given if isinstance(given, list) else [given])]
    if tools:
        variables["tools"] = tools
    if fields.get("documents"):
        variables["documents"] = parsed(fields["documents"], "`documents`")
    return variables
