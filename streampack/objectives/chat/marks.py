"""A *mark* says whether a turn is learnt. A key that may be one, and that is not understood, is an error."""

import re
from collections.abc import Collection
from typing import Any

from streampack.core.records import BadRecord

# The value of each mark that means "learn this".
_MARKS = {**dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "loss_weight"), True), "masked": False}
_OF_MARKS = re.compile(r"loss|mask|train|weight|learn|ignor|skip")
# These keys may hold a 0, a 1 or a truth value, and are known to mean something else.
_NO_MARKS = frozenset(("content", "id", "index", "turn", "closed", "prefix", "end_turn", "wo_eos", "eot"))
_YES_OR_NO = frozenset(("true", "false", "yes", "no", "0", "1"))


def take_mark(fields: dict[str, Any], is_answer: bool, harmless: Collection[str]) -> bool | None:
    """Remove the marks from a message or a piece of one, and tell whether they ask to learn it. None means no mark."""
    verdicts = []
    for name, value in list(fields.items()):
        if name in _MARKS:
            if value not in (0, 1):
                raise BadRecord(
                    f"a turn has a `{name}` of {value!r:.60}, and a batch can only keep or ignore it: make that 0 or 1"
                )
            verdicts.append(fields.pop(name) == _MARKS[name])
        elif name not in _NO_MARKS and name.lower() not in harmless and _may_be_mark(name, value, is_answer):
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
    if isinstance(value, str):
        return is_answer and value.lower() in _YES_OR_NO and not name.endswith("id")
    return is_answer and isinstance(value, int | float) and 0 <= value <= 1
