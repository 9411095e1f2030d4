"""Other tools' layouts give what the same conversation gives in transformers' layout, or name what is left out."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dataset
from test_chat_meanings import BAD, GOOD, SYSTEM, chat, stretches
from test_chat_records import QUESTION, read
from test_chat_templates import CALL, CITY, TEMPLATES, TOOLS, same_day, tokenizer_for, turn  # noqa: F401

from streampack import DataError

FUNCTION = CALL["function"]
SPOKEN = json.dumps(FUNCTION)
DRY, WET = turn("tool", "dry"), turn("tool", "wet")
AGENT = [SYSTEM, QUESTION, turn("assistant", "Wait", tool_calls=[CALL, CALL]), DRY, WET, GOOD]
USE = {"type": "tool_use", "id": "a", "name": "zWeather", "input": FUNCTION["arguments"]}
TEXTS = {"prompt": "Rain?", "completion": "Good"}


@pytest.fixture(scope="module")
def qwen():
    return tokenizer_for(TEMPLATES["qwen2_5"].read_text("utf-8"))


def text_part(text):
    return {"type": "text", "text": text}


def result_part(content):
    return {"type": "tool_result", "tool_use_id": "a", "content": content}


def as_file(record, folder):
    pq.write_table(pa.Table.from_pylist([record]), path := folder / "a.parquet")
    return path


def read_pair(source, tokenizer, **options):
    (batch,) = dataset(source, tokenizer=tokenizer, objective={"kind": "preference", **options}, seq_len=2048)
    return batch["input_ids"].tolist(), batch["labels"].tolist()


SWIFT = [*AGENT[:2], turn("assistant", "Wait"), *[turn("tool_call", SPOKEN)] * 2, turn("tool_response", "dry"), WET]
RESPONSES = [
    turn("developer", "Rules"),
    QUESTION,
    {"type": "message", "id": "m", **turn("assistant", [{"type": "output_text", "text": "Wait"}])},
    *({"type": "function_call", "id": name, "call_id": name, "status": "completed", **FUNCTION} for name in "ab"),
    *({"type": "function_call_output", "call_id": "a", "output": sky} for sky in ("dry", "wet")),
]
ANTHROPIC = {
    "system": [text_part("Rules")],
    "tools": [{"name": "zWeather", "description": "Of a city", "input_schema": CITY}],
    "messages": [
        QUESTION,
        turn("assistant", [text_part("Wait"), USE, USE]),
        turn("user", [result_part("dry"), result_part([text_part("wet")])]),
        GOOD,
    ],
}


@pytest.mark.parametrize(
    "record",
    [{"messages": [*SWIFT, GOOD], "tools": TOOLS}, {"messages": [*RESPONSES, GOOD], "tools": TOOLS}, ANTHROPIC],
)
def test_calls_and_results_are_regrouped_into_messages(qwen, record):
    (ids, learnt), (_, expected) = read([record, {"messages": AGENT, "tools": TOOLS}], qwen)
    assert ids == qwen.apply_chat_template(AGENT, tools=TOOLS, return_dict=False)
    assert learnt == expected


def test_a_call_keeps_its_own_mark_and_a_prompt_its_calls(qwen):
    marked = chat(turn("assistant", "Wait"), turn("tool_call", SPOKEN, loss=False), DRY, GOOD)
    found = read([marked, {"prompt": SWIFT, "completion": [GOOD]}], qwen)
    assert [learnt for _, learnt in found] == ["Wait<|im_end|>Good<|im_end|>", "Good<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (chat({**GOOD, "toxic": False, "redacted": False, "turn_id": 0, "latency": 0.4, "constraints": ["a"]}), {}),
        (chat({**GOOD, "num_tool_calls": 2, "tools": "[]", "thought": "Good", "channel": "final"}), {}),
        ({**chat(GOOD), "label": 1, "weight": "1", "mask": "User", "history": "[]", "input": "Other"}, {}),
        ({"messages": [{"role": "USER", "message": "Rain?"}, {"role": "assistant", "text": "Good"}]}, {}),
        (chat(turn("assistant", [{"type": "text", "content": "Good"}], masked=False, ipython=False)), {}),
        ({"prompt": json.dumps([QUESTION]), "completion": json.dumps([GOOD])}, {}),
        ({**TEXTS, "input": "Rain?", "context": ""}, {}),
        ({"messages": [QUESTION], "response": "Good"}, {"completion_field": "response"}),
        ({"history": "Rain?", "completion": "Good"}, {"prompt_field": "history"}),
        ({"instruction": "Rain?", "chosen": "Good", "rejected": "Bad"}, {"completion_field": "chosen"}),
    ],
)
def test_a_good_record_needs_no_transform(qwen, record, options):
    assert read([record], qwen, **options) == read([chat(GOOD)], qwen)


def test_an_answer_or_a_reasoning_is_taken_as_it_is_spelt(qwen):
    spelt = json.dumps([GOOD])
    assert read([{**TEXTS, "completion": spelt}], qwen)[0][1] == spelt + "<|im_end|>"
    thinking = tokenizer_for(TEMPLATES["qwen3"].read_text("utf-8"))
    nested = turn("assistant", [{"type": "thinking", "thinking": [text_part("0")]}, text_part("Good")])
    for _, learnt in read([chat({**GOOD, "reasoning": "0"}), chat(nested)], thinking):
        assert learnt == "<think>\n0\n</think>\n\nGood<|im_end|>"


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({**chat(GOOD), "weight": 0}, "weight"),
        ({**chat(GOOD), "loss_mask": [0, 0]}, "loss_mask"),
        ({**chat(GOOD), "mask": "Assistant"}, "mask"),
        ({**chat(GOOD), "system_message": "Rules"}, "system_message"),
        ({**chat(GOOD), "history": [["Snow?", "No"]]}, "history"),
        ({**chat(GOOD, QUESTION), "response": "Later"}, "response"),
        ({**TEXTS, "context": "It is dry."}, "context"),
        ({**TEXTS, "input": "In Oslo"}, "input"),
        (chat({**GOOD, "metadata": {"train": False}}), "metadata"),
        (chat({**GOOD, "thought": "Why"}), "thought"),
        (chat({**GOOD, "channel": "analysis"}), "channel"),
        ({"messages": [{**SYSTEM, "tools": TOOLS}, QUESTION, GOOD]}, "tools"),
    ],
)
def test_what_would_be_left_out_is_named_until_it_is_called_harmless(qwen, tmp_path, record, name):
    for source in ([record], as_file(record, tmp_path)):
        with pytest.raises(DataError, match=f"`{name}`.*`harmless`"):
            read(source, qwen)
    assert read([record], qwen, harmless=[name])[0][1] == "Good<|im_end|>"


def test_a_key_that_the_template_reads_is_written():
    calling = turn("assistant", "", function_calls="look()")
    record = {"messages": [{**SYSTEM, "functions": "look"}, QUESTION, calling, turn("environment", "dry"), GOOD]}
    assert stretches("olmo3_instruct", record)[0] == "<function_calls>look()</function_calls><|im_end|>"


def test_the_token_that_ends_a_message_inside_a_turn_is_learnt():
    first, _ = stretches("muse_glimmer", chat(turn("assistant", "Why", recipient="self"), GOOD))
    assert first == " to=self<|message|>Why<|eom|>"


EARLIER = [QUESTION, turn("assistant", "Where?"), turn("user", "Oslo")]
ANSWERS = {"chosen": "Good", "rejected": "Bad", "tools": TOOLS}


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"input": {"messages": EARLIER, "tools": TOOLS}, "good": [GOOD], "bad": [BAD]}, ("good", "bad")),
        ({"messages": [*EARLIER, GOOD], "other": "Bad", "tools": TOOLS}, ("messages", "other")),
        ({**ANSWERS, "messages": EARLIER[:2], "prompt": "Oslo"}, ()),
        ({**ANSWERS, "prompt": json.dumps(EARLIER), "chosen": json.dumps(GOOD)}, ()),
        ({**ANSWERS, "prompt": "\n\nHuman: Rain?\n\nAssistant: Where?\n\nHuman: Oslo\n\nAssistant:"}, ()),
    ],
)
def test_a_pair_in_another_layout_gives_the_same(qwen, record, names):
    options = dict(zip(("chosen_field", "rejected_field"), names, strict=False))
    assert read_pair([record], qwen, **options) == read_pair([{**ANSWERS, "prompt": EARLIER}], qwen)


def test_numbered_answers_beside_a_verdict_are_refused(qwen, tmp_path):
    path = as_file({"prompt": "Rain?", "answer_a": "Bad", "answer_b": "Good", "winner": "b"}, tmp_path)
    with pytest.raises(DataError, match="`winner` may say which"):
        read_pair(path, qwen, chosen_field="answer_a", rejected_field="answer_b")


def test_messages_as_python_prints_them_are_not_taken_for_an_answer(qwen):
    with pytest.raises(DataError, match="seems to hold messages"):
        read_pair([{"prompt": "Rain?", "chosen": str([GOOD]), "rejected": str([BAD])}], qwen)
