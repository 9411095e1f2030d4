"""A *mark* says whether a turn is learnt. A key that may be one, and that is not understood, is an error."""

import re
from collections.abc import Collection
from typing import Any

from streampack.core.records import BadRecord

# The value of each mark that means "learn this".
MARKS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "loss_weight", "loss_scale"), True),
    "masked": False,
}
_OF_MARKS = re.compile(r"(?<!g)loss|mask|(?<!s)train|weight|learn|ignor|skip")  # but no glossary or constraint
# These keys may hold a 0, a 1 or a truth value, and are known to mean something else.
_NO_MARKS = re.compile(
    r"reasoning(_content)?|thinking|refusal|name|closed|prefix|wo_eos|eot|ipython|example|toxic|redacted"
    r"|(.*_)?(id|identifier|index|idx|turn|step|count|tokens|length|time|timestamp|created|temperature|top_p)"
)
_USUAL = frozenset(("role", "content"))
_YES_OR_NO = frozenset(("true", "false", "yes", "no", "0", "1"))


def take_mark(fields: dict[str, Any], is_answer: bool, harmless: Collection[str]) -> bool | None:
    """Remove the marks from a message or a piece of one, and tell whether they ask to learn it. None means no mark."""
    verdicts = []
    for name, value in list(fields.items()):
        if name in MARKS:
            if value not in (0, 1):
                raise BadRecord(
                    f"a turn has a `{name}` of {value!r:.60}, and a batch can only keep or ignore it: make that 0 or 1"
                )
            verdicts.append(fields.pop(name) == MARKS[name])
        elif name not in _USUAL and name.lower() not in harmless and _may_be_mark(name, value, is_answer):
            raise BadRecord(
                f"a turn has `{name}`: {value!r:.60}, which may say what to learn. If it does, turn it into the "
                "turn's `weight` with `transform`; if not, list it in the objective's `harmless`"
            )
    return all(verdicts) if verdicts else None


def refuse_mark(piece: dict[str, Any], is_answer: bool, harmless: Collection[str]) -> None:
    """Raise BadRecord if a part or a call is marked otherwise than the whole of such a turn is by default."""
    if take_mark(piece, is_answer, harmless) not in (None, is_answer):
        raise BadRecord("a part of a turn has a mark of its own, and only a whole turn can be kept or ignored")


def _may_be_mark(name: str, value: Any, is_answer: bool) -> bool:
    if _OF_MARKS.search(name.lower()):
        return True
    if not is_answer or _NO_MARKS.fullmatch(name):
        return False
    if isinstance(value, dict):  # such as `metadata`
        return any(_OF_MARKS.search(str(key).lower()) and inner in (0, 1) for key, inner in value.items())
    return value.lower() in _YES_OR_NO if isinstance(value, str) else value in (0, 1)
