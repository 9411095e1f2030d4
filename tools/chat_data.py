"""Many conversations with the shapes of a few real ones, and new words in each, for benchmark.py."""

import json
from copy import deepcopy
from itertools import cycle, islice

_NUM_RECORDS = 12_000
_REASONING_CHARACTERS = 1200
_SPEAKERS = ("user", "assistant", "human", "gpt")


def turns_of(record):
    return record.get("messages") or record["conversations"]


def _text_field(turn):
    return "value" if "value" in turn else "content"


def text_of(record):
    return "\n".join(turn.get(_text_field(turn)) or "" for turn in turns_of(record)).encode()


def kinds(path, words):
    """Lists of records by their kind. What people and models say is taken from `words`, at the same length."""
    content = path.read_text()
    real = json.loads(content) if path.suffix == ".json" else [json.loads(line) for line in content.split("\n") if line]
    place = 0

    def next_words(length):
        nonlocal place
        start = place if place + length <= len(words) else 0
        place = start + length
        return words[start:place].strip() or "Yes"

    records = [deepcopy(record) for record in islice(cycle(real), _NUM_RECORDS)]
    for turn in (turn for record in records for turn in turns_of(record)):
        field = _text_field(turn)
        if turn.get("role", turn.get("from")) in _SPEAKERS and turn.get(field):
            turn[field] = next_words(len(turn[field]))

    others = deepcopy(records)
    if any("tools" in record for record in real):
        for number, record in enumerate(others):
            tools = record.get("tools") or ""
            tools = tools if isinstance(tools, str) else json.dumps(tools)
            record["tools"] = tools.replace('"description": "', f'"description": "({number}) ')
        return {"shared tools": records, "own tools": others}
    for record in others:
        last = turns_of(record)[-1]
        last[_text_field(last)] = f"<think>\n{next_words(_REASONING_CHARACTERS)}\n</think>\n\n{last[_text_field(last)]}"
    return {"plain": records, "inline reasoning": others}
