"""Real torchrun processes, on gloo over loopback."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import (
    ROOT,
    Integers,
    counting_documents,
    dataset,
    fresh_torchrun,
    global_rows,
    one_node,
    python,
    tiny_model,
    tokens_of,
    torchrun,
    write_id_files,
)
from launching import launched


def reports(lines):
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_kill_one_of_four_ranks_on_two_nodes_and_resume_on_two(shards, tmp_path):
    config = tmp_path / "run.yaml"
    settings = {
        "tokenizer": "bytes",
        "seq_len": 48,
        "batch_size": 1,
        "global_batch_size": 8,
        "steps": 30,
        "holdout": 0.01,
    }
    config.write_text(json.dumps({"source": str(shards), **settings}))
    train = [ROOT / "tools/train.py", config, "--every", 5, "--checkpoint"]
    unbroken = reports(fresh_torchrun(1, *train, tmp_path / "unbroken").splitlines())

    launch = [*one_node(2), "--nnodes", 2, "--node-rank"]
    first, second = (launched([*launch, node, *train, tmp_path / "run"], tmp_path / str(node)) for node in range(2))
    with first as leader, second as other, open(tmp_path / "0/stdout") as printed:
        deadline, text = time.monotonic() + 240, ""
        while (text := text + printed.read()).count("\n") < 7:
            assert leader.is_alive() and time.monotonic() < deadline
            time.sleep(0.005)
        psutil.Process(other.pid).children()[-1].kill()
        for node in (leader, other):
            node.join(120)
            assert node.exitcode not in (None, 0)
    before = [json.loads(line) for line in text.splitlines()[:7]]
    after = reports(torchrun(2, *train, tmp_path / "run").splitlines())

    assert after[0]["step"] in (5, 10) and after[-1]["step"] == 29
    for report in before + after:
        expected = unbroken[report["step"]]
        assert report["rows"] == expected["rows"]
        assert report == pytest.approx(expected, rel=1e-4)
    assert unbroken[-1]["validation_loss"] < unbroken[4]["validation_loss"]


UNEVEN_PASS = """
import json, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from itertools import islice
sys.path.insert(0, {tests!r})
from helpers import Integers, dataset, rows_of
from streampack.integrations.checkpoint import Checkpointable

dist.init_process_group("gloo")
folder, num_steps, replicas = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
# With replicas, neighbouring ranks stand for one tensor-parallel model.
groups = [dist.new_group(list(range(first, dist.get_world_size(), replicas))) for first in range(replicas)]
data = dataset(
    folder + "/ids", tokenizer=Integers(), seq_len=16, batch_size=2, global_batch_size=12, lanes=(3, 2),
    process_group=groups[dist.get_rank() % replicas],
)
if num_steps < 0:
    dcp.load({{"data": Checkpointable(data)}}, checkpoint_id=folder + "/checkpoint")
rows = []
for batch in islice(data, num_steps if num_steps > 0 else None):
    dist.all_reduce(torch.ones(1))
    rows += rows_of(batch)
if num_steps > 0:
    dcp.save({{"data": Checkpointable(data)}}, checkpoint_id=folder + "/checkpoint")
json.dump(rows, open(f"{{folder}}/{{num_steps}}-{{dist.get_rank()}}.json", "w"))
dist.barrier()
dist.destroy_process_group()
"""


def test_an_uneven_pass_ends_together_through_a_distributed_checkpoint(tmp_path):
    lengths = [3 + number * number % 97 for number in range(40)] + [700]
    source = write_id_files(tmp_path / "ids", counting_documents(lengths), 7)
    script = tmp_path / "run.py"
    script.write_text(UNEVEN_PASS.format(tests=str(ROOT / "tests")))
    torchrun(3, script, tmp_path, 8, 1)
    torchrun(4, script, tmp_path, -1, 2)

    def read(name):
        return [tuple(row) for row in json.loads((tmp_path / f"{name}.json").read_text())]

    assert read("-1-0") == read("-1-1") and read("-1-2") == read("-1-3")
    found = sorted(
        (row for name in ("8-0", "8-1", "8-2", "-1-0", "-1-2") for row in read(name)), key=lambda row: row[0]
    )
    assert found == global_rows([dataset(source, tokenizer=Integers(), seq_len=16, batch_size=12, lanes=(3, 2))])
    assert tokens_of(found) == list(range(10, 10 + sum(lengths)))


def test_sharded_and_tensor_parallel_models_and_a_sigterm_on_one_rank(shards, tmp_path):
    config = tmp_path / "run.yaml"
    settings = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 1, "global_batch_size": 4, "steps": 5}
    config.write_text(json.dumps({"source": str(shards), **settings}))
    tiny_model("llama").save_pretrained(tmp_path / "model")
    torchrun(2, ROOT / "tests/parallel.py", config, tmp_path)
    rows = [row for batch in dataset(shards, **settings) for row in batch["input_ids"].tolist()]
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        own = [row for slot, row in enumerate(rows) if slot % 4 // 2 == rank]
        assert report["stopped at"] == ["checkpoint-2"]
        assert report["sigterm"] == report["Trainer, FSDP2"] == report["Lightning, FSDP2"] == own
        assert report["Trainer, tensor parallel"] == report["Lightning, tensor parallel"] == rows


MADE_TOO_SOON = """
import pytest, sys, torch.distributed as dist
from torch.utils.data import DataLoader
from streampack import ConfigError, PackedDataset

shape = {"tokenizer": "bytes", "seq_len": 8, "batch_size": 1}
inferred, given = (PackedDataset("synthetic://?documents=9", **shape, **more) for more in ({}, {"world_size": 1}))
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=int(sys.argv[2]), world_size=2)
plain = [DataLoader(inferred, None, num_workers=1, multiprocessing_context=how) for how in ("fork", "spawn")]
for batches in (inferred, inferred.loader(), inferred.loader(1), *plain):
    with pytest.raises(ConfigError, match="after `init_process_group`"):
        next(iter(batches))
next(iter(given))
dist.barrier()
dist.destroy_process_group()
"""


def test_a_position_that_torch_distributed_contradicts_stops_the_run(tmp_path):
    def start(rank):
        return python("-c", MADE_TOO_SOON, tmp_path / "store", rank, env=os.environ | {"SLURM_PROCID": str(rank)})

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == ["", ""]
