"""Spelled special tokens and heavy truncation are refused until a setting says what is meant."""

import json
from itertools import islice

import pytest
import tokenizers
from helpers import BERT, BOS, EOS, MASK, ROBERTA, SMOLLM2, dataset, digest, documents, make_shards, make_texts
from helpers import write_jsonl as write

from streampack import ConfigError, StateError

PLAIN = make_texts(30, longest=3)
MARKED = [f"<bos>{text}<mask>Yes.<eos>" for text in PLAIN]
TRUNCATE = {"kind": "best_fit", "overflow": "truncate"}


def rows(data):
    return [batch["input_ids"][~batch.padding_mask].tolist() for batch in data]


def kept(texts, **settings):
    shape = {"packing": "none", "batch_size": 1, "seq_len": 256, "shuffle": False}
    return rows(dataset(texts, special_tokens="keep", **{**shape, **settings}))


def chats(num_long):
    """Make 100 chats, each with 21 targets, or else with 100 of which 41 do not fit a row of 64."""
    return [{"prompt": f"{n:04}", "completion": "x" * (99 if n < num_long else 20)} for n in range(100)]


def test_text_that_mostly_spells_special_tokens_is_refused_on_every_rank(tmp_path):
    shards, messages = make_shards(tmp_path, MARKED + PLAIN[:9]), set()
    for rank in range(2):
        with pytest.raises(ConfigError, match=r"30 of 39 .*<mask>.*special_tokens") as caught:
            dataset(shards, rank=rank, world_size=2, seed=rank)
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert sorted(documents(shards, special_tokens="text")) == sorted(MARKED + PLAIN[:9])


def test_one_file_with_separators_is_refused_and_stray_mentions_stay_text():
    with pytest.raises(ConfigError, match="special_tokens"):
        dataset(["<eos>".join(PLAIN)])
    for texts in (PLAIN + MARKED[:9], MARKED[:1]):
        assert documents(texts) == texts


def test_each_source_of_a_mix_says_what_it_means(tmp_path):
    marked, other = write(tmp_path / "a.jsonl", MARKED), write(tmp_path / "b.jsonl", MARKED[::-1])
    mix = {"a": {"path": marked, "special_tokens": "keep"}, "b": {"path": other}}
    with pytest.raises(ConfigError, match="source 'b'"):
        dataset(mix, steps=20)
    found = rows(dataset(mix, steps=20, special_tokens="text", packing="none", batch_size=1, seq_len=256))
    assert {(MASK in row, ord("<") in row) for row in found} == {(True, False), (False, True)}


@pytest.mark.parametrize("name", [SMOLLM2, ROBERTA, BERT])
def test_kept_tokens_are_the_tokenizers_own_reading(name):
    own = tokenizers.Tokenizer.from_pretrained(name)
    names = [token.content for token in own.get_added_tokens_decoder().values() if token.special]
    texts = [f"A{one} b \u2003{two}\n{one}{two}c {one[:-1]} d" for one in names[:5] for two in names[-3:]]
    expected = [own.encode(text, add_special_tokens=False).ids for text in texts]
    assert kept(texts, tokenizer=name, bos=False, eos=False) == expected


@pytest.mark.parametrize("option", ["rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("scheme", ["first", "always"])
def test_kept_tokens_follow_the_text_around_them_as_the_tokenizer_does(option, scheme):
    vocabulary = {piece: token for token, piece in enumerate("?▁ab<>/s")}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    own.normalizer = tokenizers.normalizers.Lowercase()
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    own.add_special_tokens([tokenizers.AddedToken(name, **{option: True}) for name in ("</s>", "</s>>")])
    texts = ["a</s>b", "</s>a </s>  b", "a </s>> </s>"]
    assert kept(texts, tokenizer=own, eos=False) == [own.encode(text).ids for text in texts]


@pytest.mark.parametrize("settings", [{}, {"packing": "sentences"}, {"packing": "concat"}, {"objective": "classify"}])
@pytest.mark.parametrize("frame", ["{}", "<bos>{}", "{}<eos>", "<bos>{}<eos>"])
def test_a_spelled_bos_or_eos_is_not_doubled(settings, frame):
    found = kept([{"text": frame.format("A.<eos> B. C"), "label": 0}], **settings)
    assert found == [[BOS, *b"A.", EOS, *b" B. C", EOS]]


def test_fim_never_cuts_the_name_of_a_kept_token():
    found = kept(MARKED, objective={"kind": "causal", "fim": 1, "fim_tokens": [1, 2, 3]})
    assert [[row.count(token) for token in (BOS, MASK, EOS, 1)] for row in found] == [[1, 1, 1, 1]] * len(MARKED)


def test_chats_that_a_template_has_already_written_are_refused():
    records = [{"prompt": "<bos>Hi<eos>", "completion": text} for text in PLAIN]
    for settings, remedy in (({}, "transform"), ({"special_tokens": "keep"}, "Leave it out")):
        with pytest.raises(ConfigError, match=remedy):
            dataset(records, objective="chat", **settings)


def test_a_small_loss_to_truncation_is_logged_once_and_a_large_one_is_refused(caplog):
    list(dataset(chats(2), objective="chat", epochs=2))
    assert caplog.text.count(f"loses {2 * 41 / (2 * 100 + 98 * 21):.1%} of the targets") == 1
    with pytest.raises(ConfigError, match=rf"3 of 100 .* {3 * 41 / (3 * 100 + 97 * 21):.1%} .*overflow"):
        dataset(chats(3), objective="chat")
    caplog.clear()
    assert list(dataset(chats(50), objective="chat", packing=TRUNCATE)) and not caplog.text


def test_truncation_is_judged_at_the_lengths_at_which_a_source_is_used(tmp_path):
    mix = {
        "text": {"path": write(tmp_path / "a.jsonl", PLAIN)},
        "chats": {"path": write(tmp_path / "b.jsonl", chats(50)), "objective": "chat", "weight": 0},
    }
    joins = {"step": 2, "weights": {"chats": 1}, "seq_len": 128}
    assert list(dataset(mix, steps=6, phases=[joins]))
    with pytest.raises(ConfigError, match="'chats' are longer than seq_len=32"):
        dataset(mix, steps=6, phases=[joins, {"step": 4, "seq_len": 32}])


@pytest.mark.parametrize("place", ["stream", "source", "phase"])
def test_a_state_resumes_once_the_defaults_that_it_had_are_named(tmp_path, place):
    path = write(tmp_path / "a.jsonl", chats(2))

    def make(packing, **settings):
        settings["steps"] = 12
        if place == "source":
            return dataset({"a": {"path": path, "objective": "chat", "packing": packing}}, **settings)
        phases = [{"step": 2, "packing": packing}] if place == "phase" else []
        return dataset(path, objective="chat", packing=packing, phases=phases, **settings)

    first = make("best_fit" if place != "source" else None)
    batches = list(first)
    state = json.loads(json.dumps(first.state_dict(batches[4])))
    named = make(TRUNCATE, special_tokens="text")
    named.load_state_dict(state)
    assert digest(named) == digest(batches[5:])
    with pytest.raises(StateError):
        make({**TRUNCATE, "overflow": "drop"}).load_state_dict(state)


def test_a_state_of_split_text_does_not_resume_as_truncated():
    first = dataset(PLAIN, packing="best_fit")
    state = first.state_dict(next(islice(first, 1)))
    with pytest.raises(StateError, match="packing"):
        dataset(PLAIN, packing=TRUNCATE).load_state_dict(state)
