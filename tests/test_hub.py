"""Data and tokenizers from a stand-in for the Hub, on loopback."""

import json

import pytest
import transformers
from helpers import dataset, documents, global_rows, write_jsonl
from huggingface_hub import constants
from servers import FaultServer, HubHandler, ModelHandler

from streampack import ConfigError

OLD, NEW = "a" * 40, "b" * 40
SPECIALS = ["<s>", "</s>", "<|endoftext|>", "<|end|>", "<pad>"]


def test_the_hub_is_read_at_one_commit(tmp_path):
    old, new = "a" * 40, "b" * 40
    write_jsonl(tmp_path / old / "a.jsonl", ["old"])
    write_jsonl(tmp_path / new / "a.jsonl", ["new"])
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.revisions = HubHandler, {"main": old, "v1": old}
        options = {"storage_options": {"endpoint": server.url, "token": False}}
        data = dataset("hf://datasets/org/data/*.jsonl", steps=2, **options)
        expected, server.revisions["main"] = global_rows([data]), new
        assert global_rows([data]) == expected
        assert documents("hf://datasets/org/data@v1/a.jsonl", **options) == ["old"]
        assert documents("hf://datasets/org/data", **options) == ["new"]


def test_a_run_that_meets_the_request_limit_waits_and_goes_on(tmp_path):
    write_jsonl(tmp_path / OLD / "a.jsonl", ["old"])
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.revisions = HubHandler, {"main": OLD}
        options = {"storage_options": {"endpoint": server.url, "token": False}, "retry_seconds": 0.5}
        data = dataset("hf://datasets/org/data/a.jsonl", steps=2, **options)
        server.faults, server.rate = ["rate limit"], 1
        server.requests.clear()
        assert len(list(data)) == 2
    (first, _), (second, _) = server.requests
    assert second - first >= 1


def test_a_renewal_that_is_announced_counts_less_towards_the_deadline(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    with FaultServer(tmp_path, ["rate limit"], rate=1) as server:
        assert documents(f"{server.url}/a.jsonl", retry_seconds=0.5) == ["a"]


def write_tokenizer(folder, **side_files):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocab = {name: number for number, name in enumerate([*SPECIALS, "a"])}
    added = [{"id": vocab[name], "content": name, "special": True, **flags} for name in SPECIALS]
    absent = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    spec = {"version": "1.0", **absent, "added_tokens": added, "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    folder.mkdir(exist_ok=True)
    for name, content in {"tokenizer": spec, **side_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_tokenizer(tmp_path / OLD, tokenizer_config={"eos_token": "<|endoftext|>"})
    write_tokenizer(tmp_path / NEW, tokenizer_config={"eos_token": "<|end|>"})
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.revisions, server.failing = ModelHandler, {"main": NEW, "v1": OLD}, {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # its own retries
        yield server


def eos_of(tokenizer, **settings):
    return SPECIALS[global_rows([dataset(["a"], tokenizer=tokenizer, **settings)])[0][2][-1]]


def test_a_tokenizer_is_read_at_one_commit_and_can_be_pinned(hub):
    assert eos_of("org/model") == "<|end|>"
    assert {revision for revision, name in hub.requests if name != "tokenizer.json"} == {NEW}
    assert eos_of("org/model@v1") == eos_of(f"org/model@{OLD}") == "<|endoftext|>"
    hub.requests.clear()
    assert eos_of(f"org/model@{NEW}") == "<|end|>" and not hub.requests


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_failure_is_retried_and_never_read_as_a_missing_file(hub, name, status):
    hub.failing[name] = [status] * 10_000
    with pytest.raises(ConfigError, match=f"{name}.*gave up.*HTTP {status}"):
        eos_of("org/model", retry_seconds=0.3)
    hub.failing[name] = [status] * 12
    assert eos_of("org/model") == "<|end|>" and not hub.failing[name]


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {"bos_token": None, "eos_token": "<|end|>", "pad_token": None},
            "config": {"bos_token_id": 2},
        },
        {"tokenizer_config": {"bos_token": None, "eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True}},
        {
            "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None},
            "special_tokens_map": {"eos_token": {"content": "<|end|>"}, "bos_token": None},
        },
        {
            "tokenizer_config": {"bos_token": None, "eos_token": "</s>", "pad_token": None, "added_tokens_decoder": {}},
            "special_tokens_map": {"eos_token": "<|end|>", "bos_token": "<s>"},
        },
    ],
)
def test_special_tokens_are_those_that_transformers_reads(tmp_path, files):
    folder = write_tokenizer(tmp_path / "tokenizer", **files)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for given in (folder, theirs):
        data = dataset(["a"], tokenizer=given)
        for role in ("bos", "eos", "pad"):
            assert data.tokenizer.roles.get(role) == getattr(theirs, f"{role}_token_id")
        assert global_rows([data])[0][2] == [*theirs("a")["input_ids"], theirs.eos_token_id]
