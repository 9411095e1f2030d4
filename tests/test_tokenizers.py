"""Loading tokenizers, and framing documents. This file also runs under tokenizers 1.x."""

import logging
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import BERT, GPT2, MODERNBERT, ROBERTA, SMOLLM2, T5, Integers, dataset, python
from huggingface_hub import hf_hub_download
from vocabularies import byte_level_model, training_text

from streampack import ConfigError, DataError
from streampack.tokenize import load_tokenizer
from streampack.tokenize.engines import bpe, rules, unigram
from streampack.tokenize.engines.base import BYTE_OF_CHARACTER, IS_TOKENIZERS_1, Reference


def first_row(texts, **settings):
    batch = next(iter(dataset(texts, shuffle=False, batch_size=1, **settings)))
    return batch["input_ids"][~batch.padding_mask].tolist()


@pytest.mark.parametrize(
    ("name", "bos", "eos", "pad"),
    [
        (GPT2, [], 50256, 50256),
        (ROBERTA, [0], 2, 1),
        (BERT, [101], 102, 0),
        (MODERNBERT, [50281], 50282, 50283),
        (SMOLLM2, [], 2, 2),
        ("FacebookAI/xlm-roberta-base", [0], 2, 1),
        ("google-t5/t5-small", [], 1, 0),
    ],
)
def test_one_bos_and_one_eos_a_document(name, bos, eos, pad):
    texts = ["a </s> <s> <|endoftext|> b", "[CLS] [SEP] <|im_end|> <pad>"]
    data = dataset(texts, tokenizer=name, shuffle=False, batch_size=1)
    (batch,) = data
    first, second = (ids.tolist() for ids in data.tokenizer.encode([text.encode() for text in texts]).split())
    real = batch["input_ids"][~batch.padding_mask].tolist()
    assert real == [*bos, *first, eos, *bos, *second, eos]
    assert real.count(eos) == 2
    assert set(batch["input_ids"][batch.padding_mask].tolist()) == {pad}
    assert batch["labels"].flatten().tolist().count(eos) == 2  # also where PAD is EOS


def test_every_way_to_give_a_tokenizer_is_the_same_tokenizer():
    path = Path(hf_hub_download(ROBERTA, "tokenizer.json"))
    given = [ROBERTA, path, str(path.parent), tokenizers.Tokenizer.from_file(str(path))]
    if not IS_TOKENIZERS_1:  # transformers cannot be imported beside it
        from transformers import AutoTokenizer

        given.append(AutoTokenizer.from_pretrained(ROBERTA))
    assert {tuple(first_row(["Hello world"], tokenizer=source)) for source in given} == {(0, 31414, 232, 2)}
    assert len({load_tokenizer(source).digest for source in given}) == 1


@pytest.mark.skipif(IS_TOKENIZERS_1, reason="1.x takes its settings at each call")
def test_the_users_tokenizer_is_left_as_it_was():
    theirs = tokenizers.Tokenizer.from_pretrained(GPT2)
    theirs.enable_truncation(2)
    before = theirs.to_str()
    assert len(first_row(["one two three four"], tokenizer=theirs)) == 5
    assert theirs.to_str() == before
    assert not theirs.encode_special_tokens


def word_tokenizer(vocabulary):
    import json

    model = {"type": "WordLevel", "vocab": {"<oov>": 0, **vocabulary}, "unk_token": "<oov>"}
    spec = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": []}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def test_without_an_eos_the_error_names_the_setting():
    words = word_tokenizer({"a": 1, "end": 2, "large": 70_000})
    with pytest.raises(ConfigError, match="`eos`"):
        dataset(["a"], tokenizer=words)
    assert first_row(["a large"], tokenizer=words, eos="end") == [1, 70_000, 2]
    assert first_row(["a large"], tokenizer=words, eos=False) == [1, 70_000]
    with pytest.raises(ConfigError, match="eos='nope'"):
        dataset(["a"], tokenizer=words, eos="nope")


@pytest.mark.parametrize("source", ["./no/such/folder", 5])
def test_what_is_no_tokenizer_is_refused(source):
    with pytest.raises(ConfigError, match="tokenizer"):
        dataset(["a"], tokenizer=source)


def test_without_a_fast_engine_the_ids_are_the_same_and_the_log_says_how_to_get_one(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "streampack")
    fast = first_row(["Hello world"], tokenizer=BERT)
    assert "tokenizing with nanotoken" in caplog.text
    monkeypatch.setitem(sys.modules, "nanotoken", None)
    assert first_row(["Hello world"], tokenizer=BERT) == fast == [101, 7592, 2088, 102]
    assert "`wordpiece` extra" in caplog.text


def test_an_engine_that_fails_the_probe_is_not_used(monkeypatch):
    encode = bpe.Gigatoken.encode
    monkeypatch.setattr(bpe.Gigatoken, "encode", lambda self, texts, joined: encode(self, texts, joined.lower()))
    assert load_tokenizer(GPT2).engine.startswith("tokenizers")


def test_the_engines_cache_is_bounded():
    script = f"""
import numpy as np, psutil
from streampack.tokenize import load_tokenizer
tokenizer, random = load_tokenizer({GPT2!r}), np.random.default_rng(0)
before, most = psutil.Process().memory_info().rss, 0
for _ in range(70):  # left alone, the cache passes 500 MB
    words = random.integers(97, 123, 1 << 20, dtype=np.uint8)
    words[::8] = 32
    tokenizer.encode([words.tobytes()])
    most = max(most, psutil.Process().memory_info().rss - before)
print(most >> 20)
"""
    assert int(python("-c", script)) < 250


def test_the_trainers_own_memory_rebuilds_no_engine(monkeypatch):
    tokenizer, held = load_tokenizer(GPT2), []
    monkeypatch.setattr(tokenizer.accelerator, "new_engine", lambda: pytest.fail("the engine was rebuilt"))
    for _ in range(3):
        assert len(tokenizer.encode([b"a few plain words " * 300_000]).ids) > 1_000_000
        held.append(b"\1" * (150 << 20))


@pytest.mark.skipif(IS_TOKENIZERS_1, reason="it needs no word cache")
def test_the_word_cache_is_bounded_and_right_after_forgetting(monkeypatch):
    monkeypatch.setattr(unigram, "_CACHE_BYTES", 50_000)
    tokenizer, reference = load_tokenizer(T5), tokenizers.Tokenizer.from_pretrained(T5)
    for start in range(0, 3000, 100):
        text = " and ".join(map(str, range(start, start + 100)))
        assert tokenizer.encode([text.encode()]).ids.tolist() == reference.encode(text, add_special_tokens=False).ids
        instance = tokenizer.accelerator._idle.get()
        tokenizer.accelerator._idle.put(instance)
        assert 100 < len(instance.engine._known) < 600


def test_invalid_utf8_never_reaches_an_engine():
    with pytest.raises(DataError, match="index 1"):
        dataset([b"fine", b"caf\xe9"], tokenizer=GPT2)


def test_tiktoken():
    tiktoken = pytest.importorskip("tiktoken")
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"he": 256, b"hel": 257}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 300}
    )
    text = "hello <|endoftext|>"
    assert first_row([text], tokenizer=encoding) == [*encoding.encode(text, disallowed_special=()), 300]


def test_the_protocol_for_other_tokenizers():
    assert first_row(["ab"], tokenizer=Integers(), bos=True) == [1, 107, 108, 2]

    class Framing(Integers):
        def encode(self, text):
            return np.array([*super().encode(text), 2])

    with pytest.raises(DataError, match="special token"):
        dataset(["ab"], tokenizer=Framing())


@pytest.mark.parametrize("pattern", rules.TIKTOKEN_RULES)
def test_tiktoken_gets_the_fast_engine(pattern):
    tiktoken = pytest.importorskip("tiktoken")
    vocabulary = byte_level_model()["vocab"]
    ranks = {piece.translate(BYTE_OF_CHARACTER).encode("latin-1"): rank for piece, rank in vocabulary.items()}
    encoding = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<eos>": len(ranks)})
    ours = pickle.loads(pickle.dumps(load_tokenizer(encoding)))
    texts = [training_text(), "<eos> \x1e\x00\x1f \n\n ", *(f"a{chr(n)}'s {chr(n)}1\n" for n in range(0x3000))]
    assert "gigatoken" in ours.engine
    found = ours.encode([text.encode() for text in texts]).split()
    assert [ids.tolist() for ids in found] == [encoding.encode_ordinary(text) for text in texts]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_gives_that_librarys_ids(kind, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with open(path := tmp_path / "tokenizer.model", "wb") as file:
        options = {"model_type": kind, "vocab_size": 320, "byte_fallback": True, "hard_vocab_limit": False}
        lines = iter(training_text().splitlines())
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, minloglevel=2, **options)
    processor, text = sentencepiece.SentencePieceProcessor(str(path)), "the  river </s> 中🙂\n"
    expected = [*processor.encode(text), processor.eos_id()]
    assert first_row([text], tokenizer=path) == first_row([text], tokenizer=processor) == expected
    framing = sentencepiece.SentencePieceProcessor(str(path), add_bos=True, add_eos=True, enable_sampling=True)
    assert first_row([text], tokenizer=framing) == [processor.bos_id(), *expected]
    path.write_bytes(b"IQ== 0\nIg== 1\n")
    with pytest.raises(ConfigError, match="not a SentencePiece model"):
        load_tokenizer(path)


def test_a_disputed_character_costs_only_its_neighbourhood(monkeypatch):
    given, encode = [], Reference.encode
    monkeypatch.setattr(Reference, "encode", lambda self, texts: given.extend(texts) or encode(self, texts))
    for half in ("some words, " * 50_000, "中文。" * 50_000):
        load_tokenizer(GPT2).encode([f"{half}\u088f{half}".encode()])
    assert len(given) == 2
    assert max(map(len, given)) < 4000


def test_a_thread_does_not_wait_for_its_own_engine(monkeypatch):
    tokenizer, may_load = load_tokenizer(BERT), threading.Event()
    new_engine = tokenizer.accelerator.new_engine
    monkeypatch.setattr(tokenizer.accelerator, "new_engine", lambda: may_load.wait(60) and new_engine())
    tokenizer.prepare_for(2)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(tokenizer.ids, ["Hello world"] * 50, timeout=30))
    may_load.set()
    assert found == [[7592, 2088]] * 50


def test_threads_share_one_load_of_gigatoken(texts, monkeypatch):
    monkeypatch.setattr(bpe, "usable_cores", lambda: 2)
    tokenizer = load_tokenizer(GPT2)
    some = [text.encode() for text in ["", *texts[:40], "long " * 900, "joint \x1e\x00\x1f", ""]]
    expected = [ids.tolist() for ids in tokenizer.encode(some).split()]
    monkeypatch.setattr(tokenizer.accelerator, "new_engine", None)
    monkeypatch.setattr(bpe, "_MOST_INLINE_BYTES", 1000)
    tokenizer.prepare_for(3)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(tokenizer.encode, [some] * 30, timeout=30):
            assert [ids.tolist() for ids in found.split()] == expected


def test_a_process_that_is_forked_while_threads_tokenize_can_tokenize():
    script = f"""
import os, signal, threading
from streampack.tokenize import load_tokenizer
tokenizer, texts, done = load_tokenizer({GPT2!r}), [b"Hello world " * 100_000] * 3, threading.Event()
tokenizer.prepare_for(3)
def work():
    while not done.is_set():
        tokenizer.encode(texts)
threads = [threading.Thread(target=work) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(4):
    tokenizer.encode(texts)
    if not os.fork():
        signal.alarm(60)
        os._exit(len(tokenizer.encode(texts).ids) != 600_003)
    print(os.wait()[1])
done.set()
"""
    assert python("-c", script).split() == ["0"] * 4
