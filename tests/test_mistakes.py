"""A mistaken filter is refused at construction, and a rare value is not taken for one."""

import json

import pytest
from helpers import cli, dataset, write_jsonl

from streampack import ConfigError, DataError, PackedDataset, StateError
from streampack.corpus.filters import Patterns

LATE = 50_000


def folder(root, name, count=3, each=40):
    for part in range(count):
        records = ({"text": f"{name}/{part} {n}", "score": n % 5, "meta": {"lang": "en"}} for n in range(each))
        write_jsonl(root / f"{name}/{part}.jsonl", records)
    return root / name


@pytest.fixture
def mix(tmp_path):
    return {name: {"path": folder(tmp_path, name)} for name in ("web", "code")}


def later(source, **phase):
    return dataset(source, steps=2 * LATE, phases=[{"step": LATE, **phase}])


def files_in(data):
    return {"/".join(segment.file.split("/")[-2:])[:-6] for batch in data for segment in data.trace(batch)}


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({"where": "scroe > 3"}, "`scroe`.*'score'"),
        ({"where": "meta.lnag != de"}, r"`meta\.lnag`.*'meta\.lang'"),
        ({"where": "score > 4"}, "nothing to train on.*120 filtered"),
        ({"where": "score > 3 and score < 2"}, "nothing to train on"),
        ({"where": "meta > 3"}, "cannot tell whether meta > 3"),
        ({"where": {"wbe": "score > 3"}}, "'wbe', which is not one of the sources"),
        ({"exclude": "9.jsonl"}, "matches no file"),
        ({"exclude": "*.jsonl"}, "every file"),
    ],
)
def test_a_late_mistake_is_refused_at_construction(tmp_path, phase, message):
    with pytest.raises((ConfigError, DataError), match=message):
        later(folder(tmp_path, "web"), **phase)


def test_filters_are_judged_together_and_only_while_their_source_is_used(mix, tmp_path):
    write_jsonl(tmp_path / "web/rare.jsonl", [{"text": "rare", "score": 9}])
    phases = [{"step": 5, "where": {"web": "score == 9"}}, {"step": 9, "exclude": "rare.jsonl"}]
    with pytest.raises(DataError, match=r"'web'.*nothing to train on"):
        dataset(mix, steps=20, phases=phases)
    dataset(mix, steps=20, phases=[phases[0], {**phases[1], "weights": {"code": 1}}])
    with pytest.raises(DataError, match=r"'code'.*nothing to train on"):
        later({**mix, "code": {**mix["code"], "weight": 0, "transform": lambda _: None}}, weights={"code": 1})


def test_a_rare_value_is_found_or_given_the_benefit_of_the_doubt(tmp_path, monkeypatch, caplog):
    common = [{"text": "x" * 1000, "lang": "en"}] * 900
    path = write_jsonl(tmp_path / "a.jsonl", [*common, {"text": "y", "lang": "fi", "note": 1}])
    path = path.rename(tmp_path / "a.json")
    path.write_text(json.dumps([json.loads(line) for line in path.read_text().splitlines()]))  # one unit
    later(path, where="lang == fi and note == 1")
    assert "keeps none" not in caplog.text
    monkeypatch.setattr("streampack.lanes.kept._MOST_CHUNKS", 2)
    later(path, where="lang == fi")
    assert "keeps none" in caplog.text
    with pytest.raises(DataError, match="`lnag`"):
        later(path, where="lnag == fi")


def test_the_search_ends_at_the_first_document_that_is_kept(tmp_path):
    path, seen = folder(tmp_path, "web", count=30), set()
    settings = {"special_tokens": "text", "lanes": (1, 1), "steps": 9, "phases": [{"step": 5, "where": "score == 3"}]}
    dataset(path, transform=lambda record: seen.add(record["text"].split()[0]) or record, **settings)
    assert 1 <= len(seen - {"web/0"}) <= 3


def test_a_name_in_two_sources_needs_its_source(mix, tmp_path):
    with pytest.raises(ConfigError, match=r"different files in the sources \['code', 'web'\]"):
        later(mix, exclude="1.jsonl")
    with pytest.raises(ConfigError, match="no file of source 'web'"):
        later(mix, exclude={"web": "code/1.jsonl"})
    later({**mix, "code": mix["web"]}, exclude=str(tmp_path / "web/1.jsonl"))
    data = dataset(mix, steps=20, phases=[{"step": 0, "exclude": {"web": "1.jsonl", "code": ["[02].*"]}}])
    assert files_in(data) == {"web/0", "web/2", "code/1"}
    with pytest.raises(StateError, match="phases"):
        edited = [{"step": 0, "exclude": {"code": "1.jsonl", "web": ["[02].*"]}}]
        dataset(mix, steps=30, phases=edited).load_state_dict(data.state_dict())


def test_patterns_match_the_ends_of_paths():
    names = ["/d/a/1.gz", "/d/a/11.gz", "/d/b/[x].gz", "zip://b/1.gz::/d/z.zip", "s3://d/b/2.gz"]
    found = Patterns(["1.gz", "./a/1*", "[x].gz", "/d/a/?.gz", "s3://d/b/2.gz", "b/[!1].gz", "z"]).files(names)
    assert {pattern: sorted(map(names.index, files)) for pattern, files in found.items()} == {
        "1.gz": [0, 3],
        "./a/1*": [0, 1],
        "[x].gz": [2],
        "/d/a/?.gz": [0],
        "s3://d/b/2.gz": [4],
        "b/[!1].gz": [4],
    }


SHAPE = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 2, "threads": 0, "steps": 99}


def test_validation_leaves_out_the_files_that_training_excludes(mix, tmp_path):
    (tmp_path / "web/1.jsonl").write_text("damaged")
    mix["gone"] = {"path": folder(tmp_path, "gone"), "weight": 0}
    phases = [{"step": 7, "exclude": {"web": "1.jsonl"}}, {"step": 9, "exclude": ["code/0.jsonl", "gone/*"]}]
    config = {**SHAPE, "source": mix, "holdout": 0.5, "phases": phases}
    validation = PackedDataset.from_config(config, split="validation")
    assert files_in(validation) == {"web/0", "web/2", "code/1", "code/2"}
    apart = {name: files_in(own) for name, own in validation.by_source().items()}
    assert apart == {"web": {"web/0", "web/2"}, "code": {"code/1", "code/2"}}
    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))
    assert cli("stats", tmp_path / "run.yaml", "--set", "split=validation") == 0


def test_validation_keeps_a_file_that_only_shares_an_excluded_name(mix):
    own = {"validation": {"source": mix["code"]["path"]}}
    config = {**SHAPE, "source": mix["web"]["path"], "phases": [{"step": 0, "exclude": "1.jsonl"}], "splits": own}
    assert files_in(PackedDataset.from_config(config, split="validation")) == {"code/0", "code/1", "code/2"}


def test_a_name_that_no_source_of_a_mix_has_is_refused_with_the_way_to_keep_it(mix, tmp_path):
    with pytest.raises(ConfigError, match="matches no file"):
        later(mix, exclude="web/9.jsonl")
    first = dataset(
        {**mix, "old": {"path": folder(tmp_path, "old")}}, steps=9, phases=[{"step": 1, "exclude": "old/1*"}]
    )
    batches = list(first)
    with pytest.raises(ConfigError, match="mapping that names that source"):
        dataset(mix, steps=9, phases=[{"step": 1, "exclude": "old/1*"}])
    resumed = dataset(mix, steps=9, phases=[{"step": 1, "exclude": {"old": "old/1*"}}])
    resumed.load_state_dict(first.state_dict(batches[3]))
    assert [batch.step for batch in resumed] == [4, 5, 6, 7, 8]
