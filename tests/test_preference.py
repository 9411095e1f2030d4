"""Preference pairs, against transformers' `apply_chat_template`, and against each conversation run alone."""

import json
import pickle
from importlib.metadata import distribution

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import EOS, GPT2, SMOLLM2, check_promises, cli, dataset, make_shards, make_texts, tiny_model, write_jsonl
from torch.nn.attention.flex_attention import create_mask
from transformers import AutoTokenizer

from streampack import ConfigError, DataError

TEMPLATE = "{% for m in messages %}<bos>{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<bos>a:{% endif %}"
TEXTS = make_texts(90, longest=3)
PAIRS = [{"prompt": TEXTS[n], "chosen": TEXTS[n + 30], "rejected": TEXTS[n + 60], "margin": -n} for n in range(30)]
both_ways = pytest.mark.parametrize("share_prompt", [False, True])


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, HELLO, REPLY = said("system", "Be brief."), said("user", "Hello"), said("assistant", "Yes?")
ASK, GOOD, BAD = said("user", "Sky?"), said("assistant", "It is blue."), said("assistant", "It is 日本 green.")
PROMPT = [SYSTEM, HELLO, REPLY, ASK]


def objective(**options):
    return {"kind": "preference", "template": TEMPLATE, **options}


def pairs(source, options=None, **settings):
    return dataset(source, **{"objective": objective(**options or {}), "seq_len": 256, **settings})


def conversations(batches):
    """Give the ids and the labels of each pair's two conversations, as the attention mask has them."""
    found = []
    for batch in batches:
        places = torch.arange(batch["labels"].numel()).view_as(batch["labels"])
        seen = batch.additive_mask().flatten(0, 2) == 0
        for ends in zip(*(answers.amax(1).tolist() for answers in batch.by_pair(places)), strict=True):
            rows = [(end // places.shape[1], seen[end]) for end in ends]
            assert all(batch["position_ids"][row, own].tolist() == list(range(own.sum())) for row, own in rows)
            found.append([[batch[key][row, own].tolist() for key in ("input_ids", "labels")] for row, own in rows])
    return found


def answers(batches):
    def text(ids):
        return bytes(token for token in ids if 0 < token < 256).decode(errors="replace")

    each = (zip(*batch.by_pair(batch["input_ids"]), strict=True) for batch in batches)
    return [(text(chosen.tolist()), text(rejected.tolist())) for found in each for chosen, rejected in found]


def expected(tokenizer, prompt, answer, **options):
    """Give what transformers writes up to the answer's last stop token, with a loss after the generation prompt."""
    head = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **options)["input_ids"]
    ids = tokenizer.apply_chat_template([*prompt, answer], **options)["input_ids"][:-1]
    assert ids[: len(head)] == head and ids[-1] == tokenizer.eos_token_id
    return [ids, [-100] * len(head) + ids[len(head) :]]


@pytest.fixture(scope="module")
def smollm2():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@both_ways
def test_every_layout_gives_the_ids_and_the_loss_of_transformers(smollm2, share_prompt):
    def sharegpt(message):
        return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}

    def transcript(answer):
        return f"\n\nHuman: Hello\n\nAssistant: Yes?\n\nHuman: Sky?\n\nAssistant: {answer['content']}"

    texts = {"chosen": GOOD["content"], "rejected": BAD["content"]}
    wholes = {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]}
    system = {"system": SYSTEM["content"]}
    records = [
        {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": PROMPT, **texts},
        {"Prompt": PROMPT, "Chosen": GOOD, "Rejected": BAD},
        {"messages": PROMPT, **texts},
        wholes,
        {name: json.dumps(whole) for name, whole in wholes.items()},
        {"prompt": "Hello", **wholes},
        {"prompt": "Sky?", "messages": wholes["chosen"], **wholes},
        {"prompt": PROMPT, **wholes},
        {
            "conversations": list(map(sharegpt, PROMPT[1:])),
            "chosen": sharegpt(GOOD),
            "rejected": sharegpt(BAD),
            **system,
        },
        {"instruction": "Sky?", "input": "", "history": [["Hello", "Yes?"]], **texts, **system},
        {"chosen": transcript(GOOD), "rejected": transcript(BAD), **system},
    ]
    data = pairs(records, {"template": None, "share_prompt": share_prompt}, tokenizer=SMOLLM2)
    assert conversations(data) == [[expected(smollm2, PROMPT, answer) for answer in (GOOD, BAD)]] * len(records)


@both_ways
def test_tools_and_reasoning_are_written_as_transformers_does(smollm2, share_prompt):
    template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    call = said("assistant", "", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": {"a": 1}}}])
    thought = {**BAD, "reasoning_content": "I guess."}
    record = {"prompt": PROMPT, "chosen": [call], "rejected": [thought], "tools": json.dumps(tools)}
    data = pairs([record], {"template": template, "share_prompt": share_prompt}, tokenizer=SMOLLM2, seq_len=512)
    wanted = [expected(smollm2, PROMPT, answer, tools=tools, chat_template=template) for answer in (call, thought)]
    assert conversations(data) == [wanted]


def test_an_answer_of_several_messages_has_a_loss_on_all_that_the_assistant_says():
    result = said("tool", "42")
    record = {"prompt": [ASK], "chosen": [REPLY, result, GOOD], "rejected": [REPLY, result, BAD]}
    assert answers(pairs([record])) == [("Yes?" + GOOD["content"], "Yes?" + BAD["content"])]
    assert answers(pairs([record], {"train_on": "last"})) == [(GOOD["content"], BAD["content"])]


@both_ways
def test_texts_with_no_template_are_joined_and_end_with_eos(share_prompt):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    records = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " very green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is very green."},
    ]
    wholes = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in records[1].values()]
    wanted = [[ids, [-100] * 3 + ids[3:]] for ids in wholes]
    assert (
        conversations(pairs(records, {"template": False, "share_prompt": share_prompt}, tokenizer=GPT2)) == [wanted] * 2
    )


@pytest.mark.parametrize("options", [{}, {"share_prompt": True}, {"share_prompt": True, "flatten": True}], ids=str)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_batch_gives_the_logits_of_each_conversation_alone(options, attention):
    model = tiny_model("llama")
    model.set_attn_implementation(attention)
    batch = next(iter(pairs(PAIRS, options)))
    logits = model(**batch).logits
    found = batch.by_pair(logits.roll(1, 1))
    assert found[0].requires_grad and len(found[0]) == batch.num_pairs > 2
    for number, margin in enumerate(batch.pair_values["margin"].int().tolist()):
        for side, name in enumerate(("chosen", "rejected")):
            head, answer = [256, *f"u:{PAIRS[-margin]['prompt']}".encode(), EOS, 256, *b"a:"], PAIRS[-margin][name]
            alone = model(torch.tensor([[*head, *answer.encode()]])).logits[0, len(head) - 1 :]
            torch.testing.assert_close(found[side][number, : len(alone)], alone, atol=1e-4, rtol=1e-4)
            assert not found[side][number, len(alone) :].any()


def test_branches_describe_the_dense_mask_and_a_model_that_is_not_isolated_refuses_them():
    dense, lean = (next(iter(pairs(PAIRS, {"share_prompt": True, "dense_mask": mask}))) for mask in (True, False))
    segments = torch.bucketize(torch.arange(512), lean["cu_seq_lens_q"], right=True)
    allowed = (segments[:, None] == segments).tril()
    for start, shared_end, rejected in lean["branches"].tolist():
        assert start in lean["cu_seq_lens_q"]
        assert lean["input_ids"].view(-1)[[shared_end, rejected]].tolist() == [ord(":")] * 2
        allowed[rejected:, shared_end:rejected] = False
    assert allowed.equal(torch.block_diag(*dense["attention_mask"][:, 0] == 0))
    for kind in ("llama", "gpt2", "qwen3"):
        with pytest.raises(ConfigError, match=r"streampack\.isolate"):
            tiny_model(kind, num_key_value_heads=2)(**lean)


def test_the_block_mask_and_a_reach_follow_the_branches():
    long = {"prompt": "p" * 150, "chosen": "c" * 300, "rejected": "r" * 300}
    (batch,) = pairs([long], {"share_prompt": True}, seq_len=1024, batch_size=1)
    allowed, blocks = batch["attention_mask"] == 0, batch.block_mask()
    assert create_mask(blocks.mask_mod, 1, 1, 1024, 1024, "cpu").equal(allowed)
    tiles = allowed.view(8, 128, 8, 128).all(3).all(1)
    for query, (count, keys) in enumerate(
        zip(blocks.full_kv_num_blocks[0, 0], blocks.full_kv_indices[0, 0], strict=True)
    ):
        assert tiles[query, keys[:count]].all()
    positions = batch["position_ids"][0]
    assert (batch.additive_mask(reach=9) == 0).equal(allowed & (positions[:, None] - positions <= 9))


def test_a_dense_mask_is_refused_where_it_would_override_a_sliding_window(smollm2, tmp_path):
    smollm2.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"sliding_window": 128}')
    options = {"template": None, "share_prompt": True}
    with pytest.raises(ConfigError, match="sliding window of 128"):
        pairs(PAIRS, options, tokenizer=str(tmp_path))
    assert next(iter(pairs(PAIRS, {**options, "dense_mask": False}, tokenizer=str(tmp_path)))).num_pairs


@pytest.mark.parametrize("kind", ["shards", "parquet", "csv"])
def test_each_pair_comes_once_with_its_own_numbers_from_any_file(tmp_path, kind):
    records = [
        {"q": one["prompt"], "a": one["chosen"], "b": one["rejected"], "ref_chosen_logps": -n, "ref_rejected_logps": n}
        for n, one in enumerate(PAIRS)
    ]
    options = {"prompt_field": "q", "chosen_field": "a", "rejected_field": "b"}
    source = tmp_path / f"pairs.{kind}"
    if kind == "shards":
        records = [{**one, **own} for one, own in zip(PAIRS, records, strict=True)]
        source, options = make_shards(tmp_path, records), {}
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), source)
    else:
        source.write_text(
            "\n".join(",".join(map(str, row)) for row in [records[0], *map(dict.values, records)]), "utf-8"
        )
    batches = [pickle.loads(pickle.dumps(batch)).to("cpu").pin_memory() for batch in pairs(source, options)]
    numbers = [n for batch in batches for n in batch.pair_values["ref_rejected_logps"].int().tolist()]
    assert sorted(numbers) == list(range(30))
    assert answers(batches) == [(PAIRS[n]["chosen"], PAIRS[n]["rejected"]) for n in numbers]
    assert all(
        batch.pair_values["ref_chosen_logps"].equal(-batch.pair_values["ref_rejected_logps"]) for batch in batches
    )


def test_workers_give_the_same_pairs():
    def contents(batches):
        return [
            (answers([batch]), batch.pair_values["margin"].tolist(), batch["branches"].tolist()) for batch in batches
        ]

    options = {"share_prompt": True, "dense_mask": False}
    assert contents(pairs(PAIRS, options).loader(num_workers=1)) == contents(pairs(PAIRS, options))


@both_ways
def test_a_batch_may_have_no_pairs_and_a_pair_no_numbers(share_prompt):
    plain = {"prompt": "a", "chosen": "b", "rejected": "c"}
    records = [plain, {**plain, "margin": 2, "ref_chosen_logps": -1, "ref_rejected_logps": -2}]
    ranks = [{"rank": rank, "world_size": 2, "batch_size": 1} for rank in (0, 1)]
    batches = [batch for rank in ranks for batch in pairs(records, {"share_prompt": share_prompt}, **rank)]
    empty, full = sorted(batches, key=lambda batch: batch.num_pairs)
    assert [list(values.shape) for values in empty.by_pair(empty["labels"])] == [[0, 0]] * 2 and not empty.pair_values
    assert {name: sorted(values.tolist()) for name, values in full.pair_values.items()} == {"margin": [0, 2]}
    with pytest.raises(ValueError, match="shifted"):
        full.by_pair(full["labels"][:, 1:])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"chosen": [ASK, GOOD], "rejected": [HELLO, BAD]}, "share no prompt"),
        ({"chosen": [SYSTEM, ASK, GOOD], "rejected": [SYSTEM, HELLO, BAD]}, "share no prompt"),
        ({"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT[:-1], HELLO, BAD]}, "part at message 4"),
        ({"question": "Sky?", "chosen": [GOOD], "rejected": [BAD]}, "prompt_field"),
        ({"question": "Sky?", "chosen": "Blue", "rejected": "Green"}, "prompt_field"),
        ({"prompt": "Snow?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, "lacks the prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK]}, "no answer|share no prompt"),
        ({"prompt": "a", "chosen": "b"}, "rejected_field"),
        ({"prompt": "a", "chosen": 1, "rejected": 0}, "not a text or messages"),
        ({**PAIRS[0], "margin": "wide"}, "not a finite number"),
        ({**PAIRS[0], "ref_chosen_logps": -1}, "both or neither"),
        ({**PAIRS[0], "label": 0}, "which answer is the better"),
        ({**PAIRS[0], "images": ["a.png"]}, "image"),
    ],
)
def test_a_bad_record_is_named_or_skipped(record, cause):
    with pytest.raises(DataError, match=cause):
        list(pairs([*PAIRS[:3], record]))
    data = pairs([*PAIRS[:3], record], on_error="skip")
    assert len(answers(data)) == 3 and data.stats()["bad_records"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"packing": packing}, "keeps a pair whole") for packing in ("concat", "none")),
        ({"packing": {"kind": "best_fit", "overflow": "split"}}, "keeps a pair whole"),
        ({"objective": objective(isolate=False)}, "would see the chosen"),
        ({"objective": objective(shift=True)}, "unshifted"),
        ({"objective": objective(train_on="all")}, "only on answers"),
        ({"objective": objective(rejected_field="chosen")}, "both `chosen`"),
    ],
)
def test_a_setting_that_would_spoil_pairs_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        pairs(PAIRS, **settings)


@pytest.mark.parametrize("other", ["causal", {"kind": "chat", "template": TEMPLATE}])
def test_other_objectives_point_to_this_one(other):
    with pytest.raises(DataError, match='objective="preference"'):
        list(dataset(PAIRS, objective=other))


@both_ways
def test_a_pair_that_is_too_long_follows_overflow(share_prompt):
    records = [
        {"prompt": "p", "chosen": "c" * 99, "rejected": "rr"},
        {"prompt": "p", "chosen": "c" * 99, "rejected": "r" * 80},
        {"prompt": "p" * 70, "chosen": "c", "rejected": "r"},
        {"prompt": "p", "chosen": "c" * 99, "rejected": "r", "ref_chosen_logps": -1, "ref_rejected_logps": -1},
        {"prompt": "p", "chosen": "c", "rejected": "r"},
    ]

    def limited(overflow):
        packing = {"kind": "best_fit", "overflow": overflow}
        return pairs(records, {"share_prompt": share_prompt}, seq_len=64, packing=packing)

    room = 64 - (9 if share_prompt else 16)  # a prompt is 8 tokens
    data = limited("truncate")
    kept = [("c", "r"), ("c" * (room // 2), "r" * (room - room // 2)), ("c" * (room - 3), "rr")]
    assert sorted(answers(data)) == kept
    counts = [data.stats()[name] for name in ("documents", "truncated_documents", "dropped_documents")]
    assert counts == [3, 2, 2] and data.stats()["truncated_tokens"] == 103 + 181 - 2 * room
    data = limited("drop")
    assert answers(data) == [("c", "r")] and data.stats()["dropped_documents"] == 4
    with pytest.raises(DataError, match="a row has room for 64"):
        list(limited("error"))
    with pytest.raises(ConfigError, match="4 of 5 sampled pairs"):
        limited(None)


def test_a_mix_of_pairs_keeps_every_promise(tmp_path):
    options = {"share_prompt": True, "dense_mask": False}
    renamed = [{"q": one["prompt"], "chosen": one["chosen"], "rejected": one["rejected"]} for one in PAIRS]
    sources = {
        "a": {"path": write_jsonl(tmp_path / "a.jsonl", PAIRS)},
        "b": {"path": write_jsonl(tmp_path / "b.jsonl", renamed), "objective": objective(prompt_field="q")},
    }
    settings = {"seq_len": 256, "steps": 4, "row_order": "balanced"}
    assert {row.source for row in check_promises(sources, objective=objective(**options), **settings)} == {"a", "b"}
    with pytest.raises(ConfigError, match="in a stream of `preference`"):
        dataset(sources, objective="causal", **settings)


def test_a_finite_pass_over_pairs_keeps_every_promise():
    assert check_promises(PAIRS, objective=objective(), seq_len=256, global_batch_size=4)


def test_a_phase_keeps_each_pair_whole_and_with_its_numbers():
    batches = list(pairs(PAIRS, {"share_prompt": True}, batch_size=1, phases=[{"step": 2, "seq_len": 320}], steps=6))
    numbers = [-margin for batch in batches for margin in batch.pair_values["margin"].int().tolist()]
    assert answers(batches) == [(PAIRS[n]["chosen"], PAIRS[n]["rejected"]) for n in numbers]
    assert batches[-1]["labels"].shape == (1, 320) and len(set(numbers[:20])) == 20


def test_preview_and_stats_show_pairs(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Sky?", "chosen": "Blue", "rejected": "No"}] * 3)
    config = tmp_path / "pairs.yaml"
    settings = {"source": str(source), "tokenizer": "bytes", "seq_len": 64, "batch_size": 1}
    config.write_text(json.dumps({**settings, "objective": objective(share_prompt=True)}))
    assert cli("preview", config) == 0
    assert "⟨<bos>u:Sky?<eos><bos>a:⟩⊕Blue<eos>⟨:⟩⊖No<eos>┃" in capsys.readouterr().out
    assert cli("stats", config, "--json") == 0
    (figures,) = json.loads(capsys.readouterr().out)["sources"].values()
    assert [figures[name] for name in ("pairs", "chosen_tokens", "rejected_tokens")] == [3, 15, 9]
