"""The manual says what the code does: its examples run, and its tables agree with the schema."""

import ast
import json
import re
import runpy
import shlex
import shutil
from importlib import import_module
from operator import attrgetter
from typing import get_args

import msgspec
import pytest
import torch
import yaml
from helpers import ROOT, cli, dataset, free_port, fresh_torchrun, picture, tiny_model, torchrun, write_jsonl

from streampack import PackedDataset
from streampack.config import Config, Phase, Reading, SourceConfig, make_config
from streampack.config.file import ConfigFile
from streampack.formats import BY_EXTENSION
from streampack.objectives import AnyObjective, Causal, Chat, Objective, Preference
from streampack.packing import AnyPacking
from streampack.schedule.state import State
from streampack.shards.manifest import Manifest, PartEntry, ShardEntry, TokenManifest

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
TUTORIALS = {page for page, path in PAGES.items() if path.parent.name == "tutorials"}  # each has a test of its own
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
# They share the demo's folder, and the trainers among them leave global state behind.
pytestmark = pytest.mark.xdist_group("docs")


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def section(page, heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text_of(page), re.MULTILINE | re.DOTALL)[1]


def tables(text, first_column):
    found = re.findall(rf"^\| {first_column} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for table in found for line in table.splitlines()]


def names(rows):
    return {name for row in rows for name in re.findall(r"`(.*?)`", row[0])}


def defaults(schema, inherited=None):
    def shown(field):
        if field.required:
            return "required"
        value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
        return f"`{json.dumps(getattr(value, 'kind', value))}`"

    others = inherited.__struct_fields__ if inherited else ()
    return {f"`{field.name}`": shown(field) for field in msgspec.structs.fields(schema) if field.name not in others}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A working directory as `make demo` leaves it."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "configs", folder / "configs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(ROOT / "tools/demo.py")["make_data"]()
        yield folder


def test_the_demo_prints_a_decoded_batch_and_a_speed(checkout, capsys):
    runpy.run_path(ROOT / "tools/demo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "'input_ids': (8, 2048)" in printed
    assert re.search(r"4,915,200 tokens at [\d,]+ tokens/s", printed)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_config_runs_to_its_end(checkout, config):
    data = PackedDataset.from_config(config)
    targets = [batch.num_targets for batch in data]
    assert len(targets) == len(data) and sum(targets) > len(data)
    assert any(config.name in text_of(page) for page in PAGES)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in TUTORIALS])
def test_python_examples_run(checkout, page):
    scope = {"__name__": "example"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"example {number} of {page}.md", "exec"), scope)


def commands_of(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("streampack ")]


def test_commands_run(checkout):
    commands = [command for page in PAGES if page != "pretraining" for command in commands_of(page)]
    assert {command[0] for command in commands} == set("shard tokenize index verify preview stats trace bench".split())
    for command in commands:
        assert cli(*command) == 0, command


def test_the_first_run_resumes_on_two_ranks(checkout):
    (script,) = blocks("first-run", "python")
    (checkout / "run.py").write_text(script)
    lines = [shlex.split(line) for block in blocks("first-run", "sh") for line in block.splitlines()]
    assert all(cli(*line[1:]) == 0 for line in lines if line[0] == "streampack")
    printed = "".join(fresh_torchrun(*line[2:]) for line in lines if line[0] == "torchrun")
    data = PackedDataset("data/first-run", tokenizer="bytes", seq_len=64, batch_size=4, steps=6)
    rows = [(batch.step, data.tokenizer.decode(row[:40].tolist())) for batch in data for row in batch["input_ids"]]
    assert sorted(printed.splitlines()) == sorted(f"step {step}: {text!r}" for step, text in rows)


def test_the_pretraining_recipe_streams_from_a_bucket(checkout, monkeypatch):
    """test_distributed.py launches the recipe's trainer on two nodes."""
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    port = free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(S3FileSystem, "cachable", False)  # a kept client would keep this endpoint
    (checkout / "pretrain.yaml").write_text(*blocks("pretraining", "yaml"))
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        S3FileSystem().mkdir("bucket")
        assert [cli(*command) for command in commands_of("pretraining")] == [0, 0]
        for split in ("train", "validation"):
            remote = PackedDataset.from_config("pretrain.yaml", tokenizer="bytes", split=split)
            local = PackedDataset.from_config("pretrain.yaml", tokenizer="bytes", split=split, source="data/demo")
            assert next(iter(remote))["input_ids"].equal(next(iter(local))["input_ids"])
        S3FileSystem().rm("bucket", recursive=True)  # all of moto's servers in a process share their buckets
    finally:
        server.stop()


def test_the_fine_tuning_recipe_saves_a_trained_model(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/chat.jsonl", [json.loads(*blocks("fine-tuning", "json"))] * 4)
    config = yaml.safe_load((ROOT / "configs/chat.yaml").read_text())
    (tmp_path / "configs").mkdir()
    small = {"seq_len": 64, "global_batch_size": 2, "holdout": 0.5}
    (tmp_path / "configs/chat.yaml").write_text(yaml.safe_dump(config | small))
    model = tiny_model("llama", vocab_size=49152)
    before = model.lm_head.weight.detach().clone()
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: model)
    exec(*blocks("fine-tuning", "python"), {})
    assert not transformers.LlamaForCausalLM.from_pretrained("checkpoints/chat/final").lm_head.weight.equal(before)


def test_the_long_context_recipe_lengthens_its_rows(checkout):
    scope = {}
    exec(blocks("long-context", "python")[0], scope)
    assert [batch["input_ids"].shape[1] for batch in scope["dataset"]] == [256] * 8 + [2048] * 4


def test_the_shares_of_the_long_context_recipe_add_up_to_the_whole_loss(checkout):
    (checkout / "long.py").write_text(blocks("long-context", "python")[1])
    printed = re.findall(r"step (\d): (.*)", torchrun(2, "long.py"))
    objective = {"kind": "causal", "shift": True}
    data = dataset("data/demo", seq_len=2048, batch_size=1, steps=2, row_order="balanced", objective=objective)
    torch.manual_seed(0)
    weight = torch.nn.Embedding(260, 16).weight.detach()
    for batch in data:
        row = weight[batch["inputs"][0]]
        hidden = (row @ row.T / 4 + batch.additive_mask(row.dtype)[0, 0]).softmax(1) @ row
        whole = torch.nn.functional.cross_entropy(hidden @ weight.T, batch["targets"][0]).item()
        assert sum(float(loss) for step, loss in printed if int(step) == batch.step) == pytest.approx(whole, rel=1e-4)


def test_the_examples_of_extending_are_short():
    assert [block.count("\n") < 40 for block in blocks("extending", "python")] == [True] * 3


@pytest.mark.parametrize("page", [page for page, path in PAGES.items() if path.parent.name != "internals"])
def test_private_words_stay_in_the_internals(page):
    assert re.findall(r"\b(?:hand|stripe|tick|slice|stage)s?\b", text_of(page), re.IGNORECASE) == []


def test_the_index_lists_every_page():
    assert set(re.findall(r"([\w-]+)\.md\)", text_of("index"))) == set(PAGES) - {"README", "index"}
    assert len(PAGES) == 1 + len(list((ROOT / "docs").rglob("*.md")))  # no two pages share a name


def test_the_functions_on_a_documents_way_exist():
    named = re.findall(r"\[`([\w.]+)`\]\(\.\./\.\./(streampack/[\w/]+)\.py\)", text_of("architecture"))
    assert len(named) > 10
    for name, module in named:
        attrgetter(name)(import_module(module.replace("/", ".")))


def test_yaml_examples_are_valid(checkout):
    examples = [block for page in PAGES for block in blocks(page, "yaml")]
    assert examples
    for example in examples:
        (checkout / "example.yaml").write_text(example)
        config = make_config(ConfigFile("example.yaml").settings({}))
        if "://" not in str(config.source):
            assert sum(1 for _ in PackedDataset.from_config("example.yaml"))


SCHEMAS = [
    (text_of("settings"), "setting", defaults(Config)),
    (section("settings", "Reading"), "setting", defaults(Reading)),
    (text_of("mixing"), "option", defaults(SourceConfig, Reading)),
    (text_of("phases"), "option", defaults(Phase)),
    (section("chats", "Options"), "option", defaults(Chat, Causal)),
    (section("objectives", "Options of every objective"), "option", defaults(Objective)),
    *(
        (
            section(page, f"`{mode.__struct_config__.tag}`"),
            "option",
            defaults(mode, Chat if mode is Preference else Objective),
        )
        for page, modes in [("packing", AnyPacking), ("objectives", AnyObjective)]
        for mode in set(get_args(modes)) - {Chat}
    ),
]


def test_every_setting_is_listed_with_its_default():
    for text, first_column, expected in SCHEMAS:
        assert {row[0]: row[1] for row in tables(text, first_column)} == expected


def test_counts_extensions_and_stored_fields_are_all_listed():
    assert names(tables(text_of("settings"), r"in `stats\(\)`")) == set(dataset(["a"]).stats())
    assert names(row[1:] for row in tables(text_of("inputs"), "format")) - {"save_to_disk"} == set(BY_EXTENSION)
    stored = {"field": Manifest, "field of an entry": ShardEntry, "field of `stream`": State}
    for first_column, schema in (stored | {"field for tokens": TokenManifest, "field of a part": PartEntry}).items():
        assert names(tables(text_of("formats"), first_column)) == set(schema.__struct_encode_fields__)


@pytest.mark.parametrize(("settings", "rows"), tables(text_of("packing"), "settings"))
def test_pictures_show_the_real_rows(settings, rows):
    assert picture(**yaml.safe_load(f"{{{settings.strip('`')}}}")) == re.findall(r"`(.*?)`", rows)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", text_of(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_pages_that_the_source_names_exist():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "streampack").rglob("*.py"))
    assert [page for page in re.findall(r"docs/[\w/-]+\.md", sources) if not (ROOT / page).exists()] == []


def test_imports_point_down_the_layout():
    layout = tables(text_of("architecture"), "module")
    levels = {name.rstrip("/"): level for level, row in enumerate(layout) for name in names([row])}
    for path in (ROOT / "streampack").rglob("*.py"):
        owner = path.relative_to(ROOT / "streampack").parts[0].removesuffix(".py")
        if owner.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, inner, *_ = f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".").split(".")
                    assert top != "torch" or levels[owner] < 3, path
                    assert top != "streampack" or levels[inner] >= levels[owner], (path, inner)
