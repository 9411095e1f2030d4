"""What a record says under other tools' names is followed or refused, and only what the model generates has a loss."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli, dataset, write_jsonl
from test_chat_records import ANSWER, QUESTION, read
from test_chat_templates import CALL, TEMPLATES, TOOLS, our_spans, same_day, tokenizer_for, turn  # noqa: F401

from streampack import DataError
from streampack.tokenize import load_tokenizer

GOOD, BAD = turn("assistant", "Good"), turn("assistant", "Bad")
SYSTEM = turn("system", "Rules")
LOOP = "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"


@pytest.fixture(scope="module")
def qwen3():
    return tokenizer_for(TEMPLATES["qwen3"].read_text("utf-8"))


def chat(*turns):
    return {"messages": [QUESTION, *turns]}


def calling(**call):
    return turn("assistant", "", tool_calls=[{"name": "look", **call}])


def parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


def stretches(template, record):
    """Check the text against transformers', and give each stretch that has a loss."""
    theirs = tokenizer_for(TEMPLATES[template].read_text("utf-8") if template in TEMPLATES else template)
    ids, spans = our_spans(load_tokenizer(theirs), record)
    assert theirs.decode(ids) == theirs.apply_chat_template(record["messages"], tokenize=False)
    return [theirs.decode(ids[start:stop]) for start, stop in spans]


@pytest.mark.parametrize(
    ("theirs", "usual"),
    [
        ({**BAD, "loss_mask": False}, {**BAD, "weight": 0}),
        ({**BAD, "loss_weight": 0}, {**BAD, "weight": 0}),
        ({**BAD, "masked": True, "eot": True}, {**BAD, "weight": 0}),
        ({**GOOD, "masked": False, "id": 1, "seconds": 12, "language": "en"}, GOOD),
        (turn("Chatbot", "Good"), GOOD),
        (calling(args={"a": 1}), calling(arguments={"a": 1})),
        (calling(input={"a": 1}, arguments=None, index=0), calling(arguments={"a": 1})),
        (turn("assistant", [{"type": "tool_use", "name": "look", "input": {"a": 1}}]), calling(arguments={"a": 1})),
        (
            turn("assistant", parts(("reasoning", "Why"), ("text", "So"), ("tool_call", json.dumps(CALL["function"])))),
            turn("assistant", "So", reasoning_content="Why", tool_calls=[CALL]),
        ),
    ],
)
def test_a_turn_under_other_names_gives_the_same(qwen3, theirs, usual):
    found, expected = read([chat(theirs, ANSWER), chat(usual, ANSWER)], qwen3)
    assert found == expected


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (chat({**GOOD, "keep": False}), "keep"),
        (chat({**GOOD, "use": "no"}), "use"),
        (chat({**GOOD, "train_detail": [{"begin_offset": 0}]}), "train_detail"),
        (chat(turn("assistant", [{"type": "text", "text": "Good", "keep": 0}])), "keep"),
        (chat(calling(params={"a": 1})), "params"),
        (chat(calling(arguments={"a": 1}, keep=False)), "keep"),
        (chat(turn("narrator", "Later"), GOOD), "narrator"),
        ({**chat(GOOD), "label": 0}, "label"),
    ],
)
def test_what_may_change_the_loss_is_named_until_it_is_called_harmless(record, name):
    calls = "{{ m.content }}{{ m.tool_calls or '' }}"
    tokenizer = tokenizer_for(LOOP.replace("{{ m.content }}", calls) + PROMPT)
    with pytest.raises(DataError, match=f"`{name}`.*`harmless`"):
        read([record], tokenizer)
    ((_, learnt),) = read([record], tokenizer, harmless=[name])
    assert ("Good" in learnt or "look" in learnt) and "Later" not in learnt


def test_a_state_resumes_when_a_name_is_called_harmless(qwen3):
    records = [chat(turn("assistant", str(number))) for number in range(40)]
    first, second = (
        dataset(records, tokenizer=qwen3, objective={"kind": "chat", **more}, seq_len=64)
        for more in ({}, {"harmless": ["keep"]})
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert next(iter(second))["labels"].equal(next(batches)["labels"])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (turn("assistant", [{"type": "text", "text": "Bad", "weight": 0}]), "mark of its own"),
        (turn("assistant", parts(("text", "So"), ("reasoning", "Why"))), "order"),
        (turn("assistant", parts(("search_result", "a"))), "search_result"),
        (calling(args={"a": 1}, arguments={"a": 2}), "two sets"),
        ({**GOOD, "toolCalls": [CALL]}, "toolcalls"),
        ({**calling(), "tool_responses": [{"name": "look", "response": "dry"}]}, "tool_responses"),
    ],
)
def test_a_turn_that_cannot_be_followed_is_refused(qwen3, answer, cause):
    with pytest.raises(DataError, match=cause):
        read([chat(answer)], qwen3)


def test_the_reader_says_which_nulls_were_filled_in(qwen3, tmp_path):
    records = [chat(calling(arguments={key: "x"})) for key in "ab"]
    records = [{"prompt": one["messages"][:1], "completion": one["messages"][1:]} for one in records]
    expected, table = read(records, qwen3), pa.Table.from_pylist(records)
    pq.write_table(table, path := tmp_path / "a.parquet")
    cli("shard", path, "--output", tmp_path / "once", "--no-shuffle")
    cli("shard", tmp_path / "once", "--output", tmp_path / "twice", "--no-shuffle")
    frames = [table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)]
    for source in (path, tmp_path / "once", tmp_path / "twice", table, datasets.Dataset(table), *frames):
        assert read(source, qwen3) == expected


def test_a_null_that_a_record_holds_is_written(qwen3, tmp_path):
    records = [{"messages": [{**QUESTION, "name": None}, calling(arguments={"a": None})]}]
    cli("shard", write_jsonl(tmp_path / "a.jsonl", records), "--output", tmp_path / "shards")
    pq.write_table(pa.table({"messages": [json.dumps(records[0]["messages"])]}), tmp_path / "a.parquet")
    exact = datasets.Dataset.from_list(records, datasets.Features(messages=datasets.List(datasets.Json())))
    for source in (records, pd.DataFrame(records), exact, *map(tmp_path.joinpath, ("a.jsonl", "a.parquet", "shards"))):
        assert '{"a": null}' in read(source, qwen3)[0][1]


def test_shards_whose_manifest_does_not_name_a_table_still_lose_its_nulls(qwen3, tmp_path):
    records = [chat(calling(arguments={key: "x"})) for key in "ab"]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    cli("shard", tmp_path / "a.parquet", "--output", tmp_path / "shards", "--no-shuffle")
    manifest = json.loads((path := tmp_path / "shards/manifest.json").read_text())
    del manifest["fills_nulls"]
    path.write_text(json.dumps(manifest))
    assert read(tmp_path / "shards", qwen3) == read(records, qwen3)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"prompt": "Rain?"},
        {"prompt": [SYSTEM, QUESTION]},
        {"prompt": [SYSTEM, QUESTION], "chosen": [QUESTION, GOOD]},
        {"messages": [SYSTEM, QUESTION, BAD]},
        {"messages": [SYSTEM, QUESTION, GOOD], "chosen": "Good"},
        {"conversations": [SYSTEM, {"from": "human", "value": "Rain?"}]},
    ],
)
def test_a_chosen_conversation_is_written_once(qwen3, given):
    pair = {"chosen": [SYSTEM, QUESTION, GOOD], "rejected": [SYSTEM, QUESTION, BAD], **given}
    assert read([pair], qwen3, completion_field="chosen") == read([{"messages": [SYSTEM, QUESTION, GOOD]}], qwen3)


def test_a_chosen_conversation_with_another_prompt_is_refused(qwen3):
    with pytest.raises(DataError, match="lacks its prompt"):
        read([{"prompt": "Snow?", "chosen": [QUESTION, GOOD]}], qwen3, completion_field="chosen")


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (LOOP + "<|open|>assistant:", "<|close|>"),
        (LOOP.replace(":", "\n") + "<|open|>assistant\n", "<|close|>"),  # Jinja drops the last line end
        (LOOP + PROMPT.replace("prompt", "prompt and messages[-1].role == 'user'"), "<|close|>"),
        (
            "{% for m in messages %}<|open|>{% if m.role == 'user' %}<|user|>{{ m.content }}{% else %}<|bot|><|say|>"
            "{{ m.content }}<|said|>{% endif %}<|close|>{% endfor %}<|open|><|bot|>"
            "{% if add_generation_prompt %}<|say|>{% endif %}",
            "<|said|><|close|>",
        ),
    ],
)
def test_no_header_is_learnt(template, end):
    assert stretches(template, chat(GOOD, ANSWER, QUESTION, GOOD)) == [text + end for text in ("Good", "No.", "Good")]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", "gemma4_v10_training"])
@pytest.mark.parametrize("is_in_one", [True, False])
def test_results_inside_a_message_are_not_learnt(name, is_in_one):
    results = [{"name": "zWeather", "response": {"sky": sky}} for sky in ("dry", "wet")]
    answer = turn("assistant", "Good" if is_in_one else "", tool_calls=[CALL, CALL], tool_responses=results)
    call, said = stretches(name, chat(answer) if is_in_one else chat(answer, GOOD))
    assert call.removesuffix("<|tool_response>").endswith("<tool_call|>") and call.count("aOslo") == 2
    assert said == "Good<turn|>"


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "qwen2_5"])
@pytest.mark.parametrize("result", [[], {}, 0, [1, 2]])
def test_a_result_without_text_is_written_as_it_is(name, result):
    record = chat(turn("assistant", "", tool_calls=[CALL]), turn("tool", result), GOOD)
    call, said = stretches(name, record)
    assert "aOslo" in call and "Good" in said


def test_reasoning_goes_in_a_part_where_the_template_reads_only_that():
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '(' + part.thinking + ')' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    )
    answer = turn("assistant", [{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "So"}])
    assert stretches(LOOP.replace("{{ m.content }}", content) + PROMPT, chat(answer)) == ["(Why)So<|close|>"]


@pytest.mark.parametrize("system", ["Rules /no_think", "/no_think", "/no_think Rules", "Rules\n/think\n/no_think "])
def test_a_templates_own_switch(system):
    assert stretches("smollm3", {"messages": [turn("system", system), QUESTION, GOOD]}) == ["Good<|im_end|>"]


def test_a_template_that_needs_tools_may_be_given():
    template = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + LOOP + PROMPT
    theirs = tokenizer_for(LOOP)
    expected = theirs.apply_chat_template([QUESTION, GOOD], tools=TOOLS, chat_template=template, return_dict=False)
    assert read([{**chat(GOOD), "tools": TOOLS}], theirs, template=template) == [(expected, "Good<|close|>")]
    with pytest.raises(DataError, match="refuses"):
        read([chat(GOOD)], theirs, template=template)
