"""Chat records as people have them: each gives what the same conversation gives in transformers' own layout."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from helpers import GPT2, ROBERTA, SMOLLM2, check_promises, cli, dataset, make_shards, make_texts, write_jsonl
from test_chat import QWEN
from test_chat_templates import CALL, TEMPLATES, TOOLS, tokenizer_for, turn

from streampack import ConfigError, DataError, PackedDataset
from streampack.integrations.transformers import Trainer


@pytest.fixture(scope="module")
def qwen3():
    return tokenizer_for(TEMPLATES["qwen3"].read_text("utf-8"))


def read(source, tokenizer, **objective):
    """Each record's ids, and the text that has a loss."""
    given = {"objective": {"kind": "chat", **objective}, "packing": "none", "seq_len": 4096, "batch_size": 1}
    make = PackedDataset if isinstance(source, Path) else PackedDataset.from_records
    data = make(source, tokenizer=tokenizer, shuffle=False, threads=0, **given)
    return [
        (
            batch["input_ids"][~batch.padding_mask].tolist(),
            data.tokenizer.decode(batch["labels"][batch["labels"] != -100].tolist()),
        )
        for batch in data
    ]


QUESTION, ANSWER = turn("user", "Rain?"), turn("assistant", "No.")
FUNCTION = CALL["function"]
CALLING = [QUESTION, turn("assistant", "", tool_calls=[CALL]), turn("tool", "dry"), ANSWER]
AS_TEXT = {**FUNCTION, "arguments": json.dumps(FUNCTION["arguments"])}


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [QUESTION, turn("assistant", None, tool_calls=[{**CALL, "function": AS_TEXT}]), *CALLING[2:]],
            "tools": TOOLS,
        },
        {
            "messages": [QUESTION, turn("assistant", None, function_call=AS_TEXT), turn("function", "dry"), ANSWER],
            "functions": [TOOLS[0]["function"]],
        },
        {"Messages": json.dumps(CALLING), "Tools": json.dumps(TOOLS)},
        {
            "conversations": sharegpt(
                ("human", "Rain?"), ("function_call", json.dumps(FUNCTION)), ("observation", "dry"), ("gpt", "No.")
            ),
            "tools": json.dumps([TOOLS[0]["function"]]),
            "system": "",
        },
    ],
)
@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_1"])
def test_each_layout_of_a_call(record, template):
    tokenizer = tokenizer_for(TEMPLATES[template].read_text("utf-8"))
    ((ids, learnt),) = read([record], tokenizer)
    assert ids == tokenizer.apply_chat_template(CALLING, tools=TOOLS, return_dict=False)
    assert '{"city": "aOslo"}' in learnt and "No." in learnt and "dry" not in learnt


def test_tables_that_fill_absent_fields_give_the_same(qwen3, tmp_path):
    other = {
        "name": "zTime",
        "description": "Now",
        "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
    }
    call = {**CALL, "function": {"name": "zTime", "arguments": {"zone": "UTC"}}}
    records = [
        {"messages": CALLING, "tools": TOOLS, "system": None},
        {
            "messages": [QUESTION, turn("assistant", None, tool_calls=[call])],
            "tools": [{"type": "function", "function": other}],
        },
        {
            "messages": [QUESTION, {**ANSWER, "weight": 0}, QUESTION, {**ANSWER, "reasoning_content": "Why"}],
            "system": "Be brief",
        },
    ]
    expected = read(records, qwen3)
    table = pa.Table.from_pylist(records)
    pq.write_table(table, tmp_path / "a.parquet")
    pq_frame = pd.read_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", pq_frame, pd.DataFrame(records), datasets.Dataset(table)):
        assert read(source, qwen3) == expected
    cli("shard", tmp_path / "a.parquet", "--output", tmp_path / "shards", "--no-shuffle")
    assert read(tmp_path / "shards", qwen3) == expected


def test_alpaca(qwen3, tmp_path):
    record = {"instruction": "Add", "input": "2 and 2", "output": "4", "system": "Sums", "history": [["1?", "1."]]}
    messages = [
        turn("system", "Sums"),
        turn("user", "1?"),
        turn("assistant", "1."),
        turn("user", "Add\n2 and 2"),
        turn("assistant", "4"),
    ]
    assert (
        read([record], qwen3) == read(make_shards(tmp_path, [record]), qwen3) == read([{"messages": messages}], qwen3)
    )


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}])
def test_a_turn_that_is_marked_has_no_loss(mark):
    messages = [QUESTION, turn("assistant", "Wrong", **mark), QUESTION, {**ANSWER, "weight": 1}]
    assert read([{"messages": messages}], SMOLLM2)[0][1] == "No.<|im_end|>"


def test_only_the_completion_is_learnt():
    record = {"prompt": [QUESTION, turn("assistant", "Example"), QUESTION], "completion": [ANSWER]}
    assert read([record], SMOLLM2)[0][1] == "No.<|im_end|>"


@pytest.mark.parametrize(("name", "options"), [(GPT2, {}), (ROBERTA, {}), (SMOLLM2, {"template": False})])
def test_a_base_model_takes_a_plain_prompt_and_completion(name, options):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ((ids, learnt),) = read([{"prompt": "The sky is", "completion": " blue"}], name, **options)
    bos = [theirs.bos_token_id] if name == ROBERTA else []
    assert ids == [*bos, *theirs.encode("The sky is blue", add_special_tokens=False), theirs.eos_token_id]
    assert learnt == " blue" + theirs.eos_token


def test_chat_template_kwargs_for_a_run_and_for_a_record(qwen3):
    record, off = {"messages": [QUESTION, ANSWER]}, {"enable_thinking": False}
    assert read([record], qwen3)[0][1] == "<think>\n\n</think>\n\nNo.<|im_end|>"
    assert read([record], qwen3, chat_template_kwargs=off)[0][1] == "No.<|im_end|>"
    assert read([{**record, "chat_template_kwargs": off}], qwen3)[0][1] == "No.<|im_end|>"
    with pytest.raises(ConfigError, match="no `enable_thinkin`"):
        read([record], qwen3, chat_template_kwargs={"enable_thinkin": False})


def test_reasoning_that_a_template_drops_from_earlier_turns_is_counted(qwen3):
    thinking = [{**ANSWER, "reasoning": "Why"}, turn("assistant", "<think>Why</think>No.")]
    messages = [QUESTION, thinking[0], QUESTION, thinking[1], QUESTION, thinking[0]]
    data = dataset([{"messages": messages}], tokenizer=qwen3, objective="chat", seq_len=512, batch_size=1)
    (batch,) = data
    assert batch["input_ids"][~batch.padding_mask].tolist() == qwen3.apply_chat_template(messages, return_dict=False)
    assert data.stats()["dropped_reasoning"] == 2


@pytest.mark.parametrize("template", ["qwen3", "deepseekv3"])
def test_what_a_user_or_a_tool_typed_never_becomes_a_token(template):
    tokenizer = tokenizer_for(TEMPLATES[template].read_text("utf-8"))
    typed = " ".join(tokenizer.get_added_vocab()) + " \U0010fffd1\U0010fffd"

    def with_text(text):
        return read([{"messages": [turn("user", text), CALLING[1], turn("tool", text), ANSWER]}], tokenizer)[0]

    (ids, learnt), (plain_ids, plain_learnt) = with_text(typed), with_text("a")
    assert [token for token in ids if token > 255] == [token for token in plain_ids if token > 255]
    assert learnt == plain_learnt and tokenizer.decode(ids).count(typed) == 2


CHAT = {"messages": [QUESTION, ANSWER]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference"),
        ({**CHAT, "label": False}, "preference"),
        ({**CHAT, "images": ["a.png"]}, "images"),
        ({"messages": [turn("user", [{"type": "image"}, {"type": "text", "text": "a"}]), ANSWER]}, "images"),
        ({**CHAT, "tools": TOOLS}, "leaves out its `tools`"),
        ({"messages": CALLING}, "leaves out a tool call"),
        ({"messages": [QUESTION, {**ANSWER, "thinking": "Why"}]}, "reasoning"),
        ({"messages": [QUESTION, {**ANSWER, "weight": 0.5}]}, "0 or 1"),
        ({**CHAT, "chat_template_kwargs": {"persona": "a pirate"}}, "`persona`"),
        ({"messages": [turn("system", "a"), *CHAT["messages"]], "system": "b"}, "another system"),
    ],
)
def test_what_would_not_reach_the_ids_is_a_bad_record(record, cause):
    with pytest.raises(DataError, match=cause):
        read([record], SMOLLM2)


@pytest.mark.parametrize("more", [{}, {"text_field": "messages"}])
def test_conversations_without_the_objective_say_so(more):
    with pytest.raises(DataError, match='objective="chat"'):
        dataset([CHAT], **more)


def test_calls_keep_the_promises_and_show_in_a_preview(qwen3, tmp_path, capsys):
    records = [{"messages": [turn("user", text), *CALLING[1:]], "tools": TOOLS} for text in make_texts(20, longest=5)]
    path = write_jsonl(tmp_path / "calls.jsonl", records)
    qwen3.save_pretrained(tmp_path / "tokenizer")
    check_promises(path, tokenizer=tmp_path / "tokenizer", objective="chat", seq_len=2048)
    cli("preview", path, "--tokenizer", tmp_path / "tokenizer", "--objective", "chat", "--seq-len", 2048)
    shown = capsys.readouterr().out
    assert "Of a city" in shown and "assistant↵⟩<tool_call>" in shown


def test_lora_gives_the_loss_of_trls_trainer(tmp_path):
    import peft
    import trl

    texts = make_texts(12, longest=4)
    records = [{"messages": [turn("user", texts[at]), turn("assistant", texts[at + 1])]} for at in range(0, 12, 2)]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    tokenizer.chat_template = QWEN + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    options = {
        "use_cpu": True,
        "max_steps": 3,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "report_to": [],
    }

    def losses(make_trainer):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        torch.manual_seed(0)
        trainer = make_trainer(peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM")))
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    ours = dataset(records, tokenizer=tokenizer, objective="chat", packing="none", shuffle=False, seq_len=256)
    config = trl.SFTConfig(
        tmp_path,
        assistant_only_loss=True,
        per_device_train_batch_size=2,
        bf16=False,
        activation_checkpointing=False,
        train_sampling_strategy="sequential",
        **options,
    )
    table = datasets.Dataset.from_list(records)
    expected = losses(lambda model: trl.SFTTrainer(model, config, train_dataset=table, processing_class=tokenizer))
    found = losses(
        lambda model: Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=ours)
    )
    assert len(found) == 3 and found == pytest.approx(expected, abs=1e-3)
