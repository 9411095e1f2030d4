"""Every template that trl ships, by every kind of conversation, against transformers' own rendering.

A cell is right, or is refused because transformers too fails on it or leaves a part of it out.
"""

import copy
import json
import re
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from streampack.core.records import BadRecord
from streampack.core.tokens import CONTEXT, ID_MASK
from streampack.objectives import Chat
from streampack.objectives.chat import template as our_template
from streampack.tokenize import load_tokenizer

TEMPLATES = {
    path.stem: path for path in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
}
TOKEN = re.compile(r"<[|｜][^\s<>'\"]+>|</?[a-z_]+(?:\|)?>|\[/?[A-Z_]+\]|\[gMASK\]")
NOT_SPECIAL = re.compile(
    r"</?(think|tool_call|tool_response|arg_key|arg_value|tools|function\w*|parameter)>|<｜(User|Assistant|tool.*)｜>"
)
COMPOSED = ["<|user|>", "<|assistant|>", "<|system|>"]  # which some templates put together from a role

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "zWeather", "description": "Of a city", "parameters": CITY}}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "zWeather", "arguments": {"city": "aOslo"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


# What the model must learn starts with "a", what it must not with "u", and a tool's name with "z".
PLAIN = [turn("user", "uOne"), turn("assistant", "aOne"), turn("user", "uTwo"), turn("assistant", "aTwo")]
RESULT = turn("tool", "uResult", name="zWeather", tool_call_id="call12345")
CASES = {
    "plain": {"messages": PLAIN},
    "system": {"messages": [turn("system", "uRules"), *PLAIN]},
    "reasoning": {"messages": [*PLAIN[:3], turn("assistant", "aTwo", reasoning_content="aWhy")]},
    "inline reasoning": {"messages": [*PLAIN[:3], turn("assistant", "<think>\naWhy\n</think>\n\naTwo")]},
    "tools": {"messages": PLAIN, "tools": TOOLS},
    "calls": {"messages": [PLAIN[0], turn("assistant", "", tool_calls=[CALL]), RESULT, PLAIN[3]], "tools": TOOLS},
    "last call": {"messages": [PLAIN[0], turn("assistant", "", tool_calls=[CALL])]},
    "weights": {"messages": [PLAIN[0], turn("assistant", "uWrong", weight=0), *PLAIN[2:]]},
    "consecutive": {"messages": [PLAIN[0], PLAIN[2], PLAIN[1], PLAIN[3]]},
}
WORD = re.compile(r"\b[auz][A-Z][a-z]+")


def tokenizer_for(source):
    """One token a byte, and one for each that the template names."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    names = sorted({*TOKEN.findall(source), *COMPOSED})
    inner.add_tokens([name for name in names if NOT_SPECIAL.fullmatch(name)])
    inner.add_special_tokens([name for name in names if not NOT_SPECIAL.fullmatch(name)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<BOS>", eos_token="<EOS>", chat_template=source)


@pytest.fixture(autouse=True)
def same_day(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", type("Fixed", (), {"now": lambda: our_template._TODAY}))


def their_forms(record):
    """As it is, then with a call's arguments as text, then with contents as lists of parts."""
    yield record["messages"]
    messages = copy.deepcopy(record["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    yield messages
    yield [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in record["messages"]]


def their_text(theirs, record):
    """None if the template cannot write all of it."""
    for messages in their_forms(record):
        try:
            text = theirs.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
        except Exception:
            continue
        words = set(WORD.findall(json.dumps(record).replace("\\n", " ")))
        if all(word in text for word in words) and ("tools" not in record or "Of a city" in text):
            return text, messages
    return None, None


def our_spans(ours, record):
    """The ids, and each stretch that has a loss."""
    objective = Chat()
    flagged = objective.encode([objective.document(record, "text", ours)], ours, None, Counter()).ids
    ids, has_loss = (flagged & ID_MASK).tolist(), [False, *(flagged & CONTEXT == 0).tolist(), False]
    edges = [at for at in range(len(ids) + 1) if has_loss[at] != has_loss[at + 1]]
    return ids, list(zip(edges[::2], edges[1::2], strict=True))


def check_cell(name, theirs, ours, record):
    text, messages = their_text(theirs, record)
    if text is None:
        with pytest.raises(BadRecord):
            our_spans(ours, record)
        return "refused"
    ids, spans = our_spans(ours, record)
    expected = theirs.encode(text, add_special_tokens=False)
    stops_with_next_role = name.startswith("glm")
    assert ids == expected or (stops_with_next_role and ids[:-1] == expected)
    learnt = "".join(theirs.decode(ids[start:stop]) + " " for start, stop in spans)
    for word in set(WORD.findall(json.dumps(record["messages"]).replace("\\n", " "))):
        assert (word in learnt) == (word[0] != "u"), word
    assert "Of a city" not in learnt
    assert ids[spans[-1][1] - 1] in ours.controls.values()

    # What a model is given before the last turn is exactly what has no loss.
    if messages[-2]["role"] != "assistant":
        prompt = theirs.apply_chat_template(
            messages[:-1], tools=record.get("tools"), add_generation_prompt=True, tokenize=False
        )
        if text.startswith(prompt):
            assert theirs.decode(ids[: spans[-1][0]]) == prompt
        else:
            shared = next(prompt[:stop] for stop in range(len(prompt), -1, -1) if text.startswith(prompt[:stop]))
            assert len(theirs.decode(ids[: spans[-1][0]])) >= len(shared.rpartition("<")[0])
    if re.search(r"\{%-?\s*generation", theirs.chat_template) and "uWrong" not in text:
        check_against_marks(theirs, messages, record, ids, spans)
    return "right"


def check_against_marks(theirs, messages, record, ids, spans):
    """Marks may differ from us only at a turn's edges.

    They may include what a model is given (a header, or a <think> that the generation prompt opens), and what
    follows the stop token (white space, or a closing EOS). They may leave out white space after the prompt, and
    the reasoning of a template whose prompt has already closed it: we learn what the record holds. One Gemma
    writes a header after a tool's result that its prompt lacks, so a model must generate that too.
    """
    options = {"tools": record.get("tools"), "return_dict": True, "return_assistant_tokens_mask": True}
    marks = theirs.apply_chat_template(messages, **options)["assistant_masks"]
    ours = {at for start, stop in spans for at in range(start, stop)}
    only_theirs = theirs.decode([token for at, token in enumerate(ids[: len(marks)]) if marks[at] and at not in ours])
    only_ours = theirs.decode([ids[at] for at in sorted(ours) if at >= len(marks) or not marks[at]])
    assert re.fullmatch(r"(\s|assistant|thought|<[^<>]+>)*", only_theirs), only_theirs
    assert re.fullmatch(r"(\s|</?think>|aWhy|<\|turn>model)*", only_ours), only_ours


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_table(name):
    theirs = tokenizer_for(TEMPLATES[name].read_text("utf-8"))
    ours = load_tokenizer(theirs)
    row = {}
    for case, record in CASES.items():
        try:
            row[case] = check_cell(name, theirs, ours, record)
        except (AssertionError, BadRecord, pytest.fail.Exception) as error:
            row[case] = f"{type(error).__name__}: {error}"[:200]
    assert {case: found for case, found in row.items() if found not in ("right", "refused")} == {}
    assert row["plain"] == row["weights"] == "right"


def test_a_template_for_tools_alone_may_count_on_them():
    usual = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    usual += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    theirs = tokenizer_for(usual)
    theirs.chat_template = {"default": usual, "tool_use": "{% for t in tools %}{{ t | tojson }}{% endfor %}" + usual}
    ours = load_tokenizer(theirs)
    for record in (CASES["plain"], CASES["tools"]):
        ids, spans = our_spans(ours, record)
        assert theirs.decode(ids) == theirs.apply_chat_template(PLAIN, tools=record.get("tools"), tokenize=False)
        assert [theirs.decode(ids[start:stop]) for start, stop in spans] == ["aOne<|end|>", "aTwo<|end|>"]
