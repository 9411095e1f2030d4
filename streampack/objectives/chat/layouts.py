"""The ways in which people save a conversation in a record."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.objectives.chat.messages import Message, parsed, plain, refuse_media, strings_in, to_message, to_tool

_USUAL_ROLES = frozenset(("system", "user", "assistant"))
_SYSTEM_FIELDS = ("system", "system_prompt")
_PREFERENCE_FIELDS = ("chosen", "rejected")
_VERDICT_FIELDS = ("label", "kto_tag")
# All that may add to a conversation, or tell that a record is none.
OTHER_FIELDS = (
    *("instruction", "input", "output", "history", "tools", "functions", "documents", "chat_template_kwargs"),
    *("image", "images", "video", "videos", "audio", "audios"),
    *_SYSTEM_FIELDS,
    *_PREFERENCE_FIELDS,
    *_VERDICT_FIELDS,
)
_MEANINGFUL = frozenset(OTHER_FIELDS)


class Names(NamedTuple):
    """The fields that the settings name."""

    text: str
    prompt: str
    completion: str

    @property
    def conversation(self) -> tuple[str, ...]:
        return ("messages", "conversations") if self.text == "text" else (self.text,)


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    unlearnt: frozenset[int] = frozenset()  # the messages that are marked so
    num_prompts: int = 0  # the first messages, which a completion follows
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and its own
    is_plain: bool = False  # whether each message is only a role and a text, and there are no variables


def conversation_in(record: Record, names: Names) -> Conversation:
    given = record.get(names.conversation[0])
    has_more = any(name in _MEANINGFUL or name == names.completion for name in map(str.lower, map(str, record)))
    if not has_more and type(given) is list and all(map(_is_usual, given)):
        return Conversation(given, is_plain=True)

    fields = {str(name).lower(): value for name, value in record.items()}
    refuse_media(fields)
    fields = {name: plain(fields[name]) for name in _MEANINGFUL.intersection(fields)}
    _refuse_preferences(fields, names)
    items, num_prompts = _items(record, fields, names)
    # A table gives every message all the fields that any has, so there a null is an absence.
    is_filled = any(None in item.values() and not _is_assistants(item) for item in items if isinstance(item, dict))
    converted = [to_message(item, keeps_nulls=not is_filled) for item in items]
    messages, marks = [message for message, _ in converted], [mark for _, mark in converted]
    for message, mark in converted:
        if mark and message["role"] != "assistant":
            raise BadRecord(f"a `{message['role']}` turn is marked to be learnt, and only the assistant's can be")
    if system := _system_message(fields, messages):
        messages, marks = [system, *messages], [None, *marks]
        num_prompts += 1
    is_sharegpt = any(isinstance(item, dict) and item.get("from") for item in items)
    variables = _variables(fields, not is_filled, is_sharegpt)
    unlearnt = frozenset(number for number, mark in enumerate(marks) if mark is False)
    is_plain = not variables and all(len(one) == 2 and type(one.get("content")) is str for one in messages)
    return Conversation(messages, unlearnt, num_prompts, variables, is_plain)


def plain_texts_in(record: Record, names: Names) -> tuple[str, str] | None:
    """Its prompt and completion, if those two texts are all that it has."""
    prompt, completion = (records.lookup(record, name) for name in (names.prompt, names.completion))
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return None
    conversation = conversation_in(record, names)
    if not conversation.is_plain or len(conversation.messages) != 2:
        return None
    first, second = conversation.messages
    return first["content"], second["content"]


def _is_usual(item: Any) -> bool:
    return type(item) is dict and len(item) == 2 and type(item.get("content")) is str and _has_usual_role(item)


def _has_usual_role(item: dict[str, Any]) -> bool:
    return type(role := item.get("role")) is str and role in _USUAL_ROLES


def _is_assistants(item: dict[str, Any]) -> bool:
    return item.get("role") == "assistant"


def _refuse_preferences(fields: dict[str, Any], names: Names) -> None:
    is_chosen_by_name = names.text != "text" or names.completion == "chosen"
    if not is_chosen_by_name and any(fields.get(name) for name in _PREFERENCE_FIELDS):
        raise BadRecord(
            "it is preference data, with `chosen` and `rejected`, not a chat to imitate. To fine-tune on the "
            'chosen answers, set `text_field`, or the objective\'s `completion_field`, to "chosen"'
        )
    for name in _VERDICT_FIELDS:
        if str(fields.get(name)).lower() in ("true", "false"):
            raise BadRecord(
                f"it is preference data, with a true or false `{name}`, not a chat to imitate. To fine-tune on "
                "the good answers, keep those with a `transform` that removes the field"
            )


def _items(record: Record, fields: dict[str, Any], names: Names) -> tuple[list[Any], int]:
    """The messages as they were saved, and how many of them are a prompt."""
    prompt, completion = (plain(records.lookup(record, name)) for name in (names.prompt, names.completion))
    for name in names.conversation:
        given = parsed(plain(records.lookup(record, name)), f"`{name}`")
        if given is None:
            continue
        if not isinstance(given, list):
            raise BadRecord(f"its conversation is a {type(given).__name__}, not a list of messages")
        if names.completion == "chosen" and completion:
            return [*given, *_as_turns(completion, "assistant")], len(given)
        if names.text == "text" and not set(strings_in(completion)) <= {"", *strings_in(given)}:
            raise BadRecord(f"it has `{name}` and also another `{names.completion}`; join them with `transform`")
        return [parsed(item, "a message") for item in given], 0

    is_alpaca = names.prompt.lower() == "instruction"
    if completion is None and fields.get("instruction") is not None:
        prompt, completion, is_alpaca = fields["instruction"], fields.get("output"), True
    if prompt is None or completion is None:
        raise BadRecord(
            f"it has no `{names.conversation[0]}`, nor `{names.prompt}` and `{names.completion}`, only "
            f"{list(record)}; set `text_field`, or the objective's `prompt_field` and `completion_field`"
        )
    if is_alpaca and fields.get("input"):
        prompt = f"{prompt}\n{fields['input']}" if prompt else fields["input"]
    history = _history(fields.get("history"))
    prompts = [*history, *_as_turns(prompt, "user")]
    # As in LLaMA-Factory, the answers in an Alpaca record's history are learnt too.
    return [*prompts, *_as_turns(completion, "assistant")], 0 if is_alpaca else len(prompts)


def _as_turns(given: Any, role: str) -> list[Any]:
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


def _system_message(fields: dict[str, Any], messages: list[Message]) -> Message | None:
    text = next(filter(None, map(fields.get, _SYSTEM_FIELDS)), None)
    if text is None:
        return None
    message = {"role": "system", "content": records.as_utf8(text, "system").decode()}
    if not messages or messages[0]["role"] != "system":
        return message
    if messages[0].get("content") != message["content"]:
        raise BadRecord("it has a `system` field and another system message; keep one with `transform`")
    return None


def _variables(fields: dict[str, Any], keeps_nulls: bool, is_sharegpt: bool) -> dict[str, Any]:
    variables = plain(parsed(fields.get("chat_template_kwargs"), "`chat_template_kwargs`"), keeps_nulls=False) or {}
    if not isinstance(variables, dict):
        raise BadRecord("its `chat_template_kwargs` is not an object")
    tools = []
    for name in ("tools", "functions"):
        given = parsed(fields.get(name), f"`{name}`") or []
        is_bare = is_sharegpt or name == "functions"
        tools += [to_tool(tool, keeps_nulls, is_bare) for tool in (given if isinstance(given, list) else [given])]
    if tools:
        variables["tools"] = tools
    if fields.get("documents"):
        variables["documents"] = plain(parsed(fields["documents"], "`documents`"), keeps_nulls)
    return variables
