"""A record's other fields may hold a part of its conversation, or say not to learn it. Either is an error."""

from typing import Any

from streampack.core.records import BadRecord
from streampack.objectives.chat.marks import MARKS
from streampack.objectives.chat.values import Message, strings_in

_VERDICT_FIELDS = ("label", "kto_tag")
_YES = ("true", "1", "1.0", "chosen")
_NO = ("false", "0", "-1", "0.0", "-1.0", "rejected")
# The values of each mark that ask for nothing unusual. NeMo's `mask` names the role that has no loss.
_RECORD_MARKS: dict[str, tuple[str, ...]] = {
    **{name: _YES if learns else _NO for name, learns in MARKS.items()},
    **dict.fromkeys(("trainable", "sample_weight", "desirable", "train_on_turns"), _YES),
    **dict.fromkeys(("ignore", "skip"), _NO),
    "mask": ("user",),
}
_SYSTEM_FIELDS = ("system_message", "system_instruction")
_QUESTION_FIELDS = ("instruction", "input", "context")
_ANSWER_FIELDS = ("output", "response")
_TEXT_FIELDS = frozenset(("history", *_SYSTEM_FIELDS, *_QUESTION_FIELDS, *_ANSWER_FIELDS))
CHECKED_FIELDS = (*_VERDICT_FIELDS, *_RECORD_MARKS, *_SYSTEM_FIELDS, *_QUESTION_FIELDS, *_ANSWER_FIELDS)


def verdict_in(fields: dict[str, Any], harmless: frozenset[str], is_pair: bool = False) -> str | None:
    """Name the field that seems to call an answer bad, or to choose between those of a pair, if there is one."""
    verdicts = _YES + _NO if is_pair else _NO
    for name in _VERDICT_FIELDS:
        if name in fields and str(fields[name]).lower() in verdicts and name not in harmless:
            return name
    return None


def refuse_marks(fields: dict[str, Any], harmless: frozenset[str]) -> None:
    for name in filter(_RECORD_MARKS.__contains__, fields):
        value = fields[name]
        if name not in harmless and str(value).lower() not in ("none", "", *_RECORD_MARKS[name]):
            raise BadRecord(
                f"it has `{name}`: {value!r:.60}, which may say what to learn. If it does, leave the record out with "
                "`where`, or give its turns a `weight` with `transform`; if not, list it in the objective's `harmless`"
            )


def refuse_texts(fields: dict[str, Any], messages: list[Message], has_prompt: bool, harmless: frozenset[str]) -> None:
    """Raise BadRecord if a field that usually belongs to a conversation has a text that its messages lack."""
    if _TEXT_FIELDS.isdisjoint(fields):
        return
    is_answered = messages and messages[-1]["role"] == "assistant"
    names = _SYSTEM_FIELDS + (_QUESTION_FIELDS if has_prompt else ("history",))
    if not is_answered:
        names += _ANSWER_FIELDS
    for name in filter(fields.get, names):
        said = "\n".join(strings_in(messages))
        if name not in harmless and any(text != "[]" and text.strip() not in said for text in strings_in(fields[name])):
            raise BadRecord(
                f"its `{name}` is not in its conversation, and would be left out. If it belongs there, add it with "
                "`transform`; if not, list it in the objective's `harmless`"
            )
