"""preview, stats, trace and bench."""

import gzip
import json
import re
from html.parser import HTMLParser

import pytest
import tokenizers
from helpers import GPT2, cli, dataset, make_shards, plain, write_jsonl

from streampack import ConfigError, PackedDataset, StateError
from streampack.inspection import survey
from streampack.lanes import count

HOSTILE = "<script>alert(1)</script> \x1b]0;title\x07 \x9b2J \u202e {{ 7*7 }}"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert cli(*arguments) == status
        captured = capsys.readouterr()
        return (
            json.loads(captured.out)
            if "--json" in arguments and not status
            else captured.err
            if status
            else captured.out
        )

    return run


@pytest.fixture
def config(tmp_path):
    def write(**settings):
        (tmp_path / "config.yaml").write_text(
            json.dumps({"tokenizer": "bytes", "seq_len": 64, "batch_size": 2, **settings}, default=str)
        )
        return tmp_path / "config.yaml"

    return write


@pytest.mark.parametrize("command", ["shard", "verify", "preview", "stats", "trace", "bench"])
def test_help_has_examples_and_errors_take_one_line(run, capsys, command, tmp_path):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    assert f"examples:\n  streampack {command}" in capsys.readouterr().out
    flags = {"shard": ["-o", tmp_path], "trace": ["--step", 0]}.get(command, [])
    assert re.fullmatch(r"streampack: error: .*/no/such\\x1b.*\n", run(command, "/no/such\x1b", *flags, status=1))


def test_preview(run, tmp_path, monkeypatch):
    flags = [
        write_jsonl(tmp_path / "a.jsonl", ["ab", "cd"]),
        "--seq-len",
        10,
        "--batch-size",
        1,
        "--set",
        "shuffle=false",
    ]
    assert run("preview", *flags).endswith("slot 0, default\n⟨<bos>⟩ab<eos>┃⟨<bos>⟩cd<eos>┃ 2 x padding\n")
    masking = json.dumps({"kind": "mlm", "probability": 1, "mask_share": 1, "random_share": 0})
    assert "<bos>┃⟦<mask><mask>⟧<eos>┃⟦<mask><mask>⟧<eos>" in run("preview", *flags, "--objective", masking)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[2m<bos>\x1b[0m" in run("preview", *flags)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_markup_and_escapes_stay_text(run, config, tmp_path):
    path = config(source={HOSTILE: {"path": make_shards(tmp_path, [{"id": HOSTILE, "text": HOSTILE}])}}, seq_len=99)
    for output in (run("preview", path), run("trace", path, "--step", 0), run("stats", path)):
        assert "<script>" in output and not set(output) & set("\x1b\x07\x9b\u202e")
    for command in ("preview", "stats"):
        run(command, path, "--html", tmp_path / "page.html")
        page = Page(tmp_path / "page.html")
        assert "<script>alert(1)</script>" in page.text and "{{ 7*7 }}" in page.text and "script" not in page.tags
    assert "svg" in page.tags


@pytest.mark.parametrize("packing", ["concat", "best_fit", "sentences"])
def test_exact_stats_are_those_of_the_real_pass_and_fill_the_cache(
    run, config, shards, texts, monkeypatch, tmp_path, packing
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(count, "MOST_UNCOUNTED_BYTES", 10)
    path = config(source=shards, packing=packing, seq_len=200, global_batch_size=32, lanes=[4, 1])
    with pytest.raises(ConfigError, match="streampack stats --exact"):
        PackedDataset.from_config(path)
    assert "slot 0" in run("preview", path)
    figures = run("stats", path, "--exact", "--world-size", 16, "--workers", 2 if packing == "concat" else 1, "--json")
    data, source = PackedDataset.from_config(path), figures["sources"]["default"]
    batches = list(data)
    stats = data.stats()
    assert (figures["documents"], figures["tokens"]) == (len(texts), len("".join(texts).encode()))
    assert figures["planned_steps"] == source["steps_an_epoch"] == batches[-1].step + 1
    assert source["fill"] == pytest.approx(stats["tokens"] / stats["rows"] / 200, abs=0.01)
    assert sum(source["documents_by_length"].values()) == len(texts)
    assert source["documents_by_length"]["64-127"] == sum(64 <= len(text.encode()) < 128 for text in texts)
    assert source["times_each_lane_is_run"] == 4
    traced = (
        [segment.record for batch in batches[::1] for segment in data.trace(batch)] if packing != "best_fit" else []
    )
    cut = len({record for record in traced if traced.count(record) > 1}) if traced else stats["split_documents"]
    assert source["cut_documents"] == pytest.approx(
        cut, abs=6 if packing == "concat" else 0
    )  # some cuts part only BOS or EOS


@pytest.mark.parametrize("kind", ["shards", "gzip"])
def test_a_sample_estimates_the_whole(run, large_shards, large_texts, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(survey, "CAREFUL_BYTES", 4 << 20)
    if kind == "gzip":
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((large_shards.parent / "raw.jsonl").read_bytes(), 1))
    figures = run("stats", large_shards if kind == "shards" else tmp_path, "--json")
    assert figures["counted"] == "a sample"
    assert figures["documents"] == pytest.approx(len(large_texts), rel=0.08)
    assert figures["tokens"] == pytest.approx(len("".join(large_texts).encode()), rel=0.04)


def test_stats_plan_each_sources_epochs(run, config, shards, tmp_path):
    small = write_jsonl(tmp_path / "a.jsonl", ["x" * 62] * 10)
    path = config(
        source={"web": {"path": shards, "weight": 3}, "small": {"path": small}},
        steps=100,
        phases=[{"step": 50, "weights": {"small": 1}}],
    )
    assert run("stats", path, "--json")["sources"]["small"]["planned_epochs"] == (50 * 2 * 0.25 + 50 * 2) / 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": "best_fit"},
        {"packing": "sentences"},
        {"packing": {"kind": "window", "stride": 9}},
        {"objective": {"kind": "causal", "shift": True}},
    ],
    ids=str,
)
def test_traced_spans_read_back_from_the_files_equal_the_batch(run, config, shards, texts, tmp_path, options):
    raw, reference = (write_jsonl(tmp_path / "a.jsonl", texts[::-1]), tokenizers.Tokenizer.from_pretrained(GPT2))
    path = config(
        source={"raw": {"path": raw}, "shards": {"path": shards}},
        tokenizer=GPT2,
        seq_len=40,
        global_batch_size=8,
        steps=90,
        **options,
    )
    data = PackedDataset.from_config(path, rank=1, world_size=2)
    batches = list(data)
    everyone = PackedDataset.from_config(path, batch_size=8)
    rows = everyone.at(77)[0].original_ids
    segments = run("trace", path, "--step", 77, "--json")
    for segment in segments:
        if segment["source"] == "raw":
            text = json.loads(raw.read_text().splitlines()[int(segment["record"].removeprefix("line ")) - 1])["text"]
        else:
            text = texts[int(re.fullmatch(r"sample \S+ \(id (\d+)\)", segment["record"])[1])]
        assert segment["file"].startswith(str(raw if segment["source"] == "raw" else shards))
        ids, span = (
            reference.encode(text).ids[segment["token_start"] : segment["token_stop"]],
            slice(segment["start"], segment["stop"]),
        )
        assert rows[segment["slot"], span].tolist() == ids and segment["text"] == reference.decode(ids)
        rows[segment["slot"], span] = 50256
    assert (rows == 50256).all()
    assert [vars(segment) for segment in data.trace(batches[2 * 77 + 1])] == [s for s in segments if s["slot"] >= 6]

    everyone.seek(70)
    (tmp_path / "state.json").write_text(json.dumps(everyone.state_dict()))
    assert run("trace", path, "--step", 77, "--state", tmp_path / "state.json", "--json") == segments


def test_random_access_to_a_counted_pass(shards):
    data = dataset(shards, global_batch_size=4)
    batches, state = [plain(batch) for batch in data], data.state_dict()
    for step in (len(batches) // 2 - 1, 0, 99):
        assert [plain(batch) for batch in data.at(step)] == batches[2 * step : 2 * step + 2]
    assert data.state_dict() == state
    with pytest.raises(StateError, match="past the last"):
        data.at(len(batches) // 2)


def test_bench_names_the_slowest_stage(run, shards):
    figures = run("bench", shards.parent / "raw.jsonl", "--seconds", 0.1, "--json")
    shares = figures["share_of_time"]
    assert list(shares) == ["read", "tokenize", "pack", "batch"] and all(0 < share < 1 for share in shares.values())
    assert shares[figures["slowest_stage"]] == max(shares.values())
    assert figures["tokens_per_second"] > 0 and figures["advice"]
