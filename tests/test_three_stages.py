"""A small copy of configs/three_stages.yaml under torchrun: killed, damaged, and resumed on another world size."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import torch.distributed as dist
import yaml

import streampack.dataset
from streampack import PackedDataset
from streampack.inspection.trace import trace


def test_the_run_survives_and_repeats_nothing(tmp_path):
    import pytest
    from helpers import ROOT, make_shards, make_texts, torchrun, write_jsonl

    config = yaml.safe_load((ROOT / "configs/three_stages.yaml").read_text())
    texts = make_texts(3000, longest=6)
    (tmp_path / "web").mkdir()
    web = make_shards(tmp_path / "web", texts, "--shard-size", "4KB")
    paths = {
        "web": web,
        "code": write_jsonl(tmp_path / "code.jsonl", texts),
        "chats": write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Say", "completion": text} for text in texts[:900]]),
    }
    for name, path in paths.items():
        config["source"][name]["path"] = str(path)
    config.update(seq_len=128, steps=18, holdout=0)
    config["phases"][0].update(step=8, ramp_steps=2)
    config["phases"][1].update(step=14, seq_len=256)
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    with pytest.raises(AssertionError):
        torchrun(2, __file__, path, 5)

    before = segments_in(tmp_path)
    damaged = Path(next(segment["file"] for segment in before if segment["source"] == "web"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    config["phases"].append({"step": 6, "exclude": [damaged.name]})
    path.write_text(json.dumps(config))
    torchrun(1, __file__, path, 99)

    segments = segments_in(tmp_path)
    assert {segment["step"] for segment in segments} == set(range(18))
    assert not any(segment["file"] == str(damaged) for segment in segments if segment["step"] > 5)
    # A lane this short starts its next epoch once it has passed over a buffer.
    first_epoch = [segment for segment in segments if segment["token_start"] == 0 and segment["epoch"] == 0]
    seen = Counter((segment["file"], segment["record"]) for segment in first_epoch)
    assert max(seen.values()) == 1 and {segment["source"] for segment in first_epoch} == set(paths)
    stats = json.loads((tmp_path / "stats.json").read_text())
    code = [segment for segment in first_epoch if segment["source"] == "code"]
    assert code and stats["sources"]["code"]["passed_over_documents"] == 0
    assert 0 < stats["sources"]["web"]["passed_over_documents"] < stats["sources"]["web"]["passed_over_tokens"]


def segments_in(folder):
    return [json.loads(line) for path in folder.glob("trace-*") for line in path.read_text().splitlines()]


def trace_each_step_once():
    """Each batch's trace would read its whole step again, sixteen times over."""
    by_step = {}

    def own_segments(stream, slots):
        if (step := stream.start.step) not in by_step:
            by_step[step] = trace(stream)
        return [segment for segment in by_step[step] if segment.slot in slots]

    streampack.dataset.trace = own_segments


def main(config, last_step):
    dist.init_process_group("gloo")
    trace_each_step_once()
    folder, data = config.parent, PackedDataset.from_config(config)
    if (saved := folder / "state.json").exists():
        data.load_state_dict(json.loads(saved.read_text()))
    with open(folder / f"trace-{dist.get_world_size()}-{dist.get_rank()}", "w", buffering=1) as file:
        for number, batch in enumerate(data):
            for segment in data.trace(batch):
                print(json.dumps(vars(segment)), file=file)
            if batch.step == last_step and (number + 1) % data.batches_per_step == 0:
                state = data.gather_state_dict()
                if dist.get_rank() == 0:
                    saved.write_text(json.dumps(state))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    (folder / "stats.json").write_text(json.dumps(data.stats()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
