"""Single measurements for benchmark.py. Each runs in a fresh process, so that no cache is warm."""

import gc
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil

from streampack.config import Reading
from streampack.core.records import as_utf8
from streampack.corpus import Documents, Units, find_inputs
from streampack.storage import Reader
from streampack.tokenize import load_tokenizer
from streampack.tokenize.engines.base import join


def start_clock():
    """Importing torch leaves a full collection due, which is no loader's work. The peers' clock starts so too."""
    gc.collect()
    return time.perf_counter()


def read_texts(corpus):
    reading = Reading()
    with Reader() as reader:
        units = Units(find_inputs(corpus, reading)[0], (0, 1), True, reader)
        documents = Documents(units, reading, ("text",), True, lambda record, name: as_utf8(record[name], name))
        return [text for unit in range(len(units)) for kept in documents.open(unit, reader) for text in kept.documents]


def engine(source, tokenizer, **_):
    """The engine alone, on texts that are in memory, 2 MB a call."""
    texts, loaded = read_texts(source), load_tokenizer(tokenizer)
    bare = loaded.accelerator and loaded.accelerator.new_engine()
    size, tokens, began = max(1, len(texts) * 2**21 // sum(map(len, texts))), 0, start_clock()
    for first in range(0, len(texts), size):
        some = texts[first : first + size]
        found = bare.encode(some, join(some))[0] if bare else loaded.encode(some)
        tokens += int(found.offsets[-1])
    return {"tokens": tokens, "seconds": time.perf_counter() - began, "engine": loaded.engine}


def reference(source, tokenizer, **_):
    """The installed `tokenizers` alone, on the first tenth of the texts."""
    texts, loaded = read_texts(source), load_tokenizer(tokenizer)._encoder.reference
    texts, began = texts[: len(texts) // 10], time.perf_counter()
    tokens = sum(len(loaded.encode(texts[first : first + 64]).ids) for first in range(0, len(texts), 64))
    return {"tokens": tokens, "seconds": time.perf_counter() - began}


def peak_mb():
    """Not getrusage's, which a process inherits from its parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def stream(source, path="iter", **settings):
    """From iter() to the last batch."""
    import torch

    before = peak_mb()
    from streampack import PackedDataset

    dataset = PackedDataset(source, **settings)
    if path in ("Trainer", "Lightning"):
        return trainer_path(dataset, path)
    kind, _, workers = path.partition(" ")
    batches = dataset.loader(int(workers or 0))
    if kind == "DataLoader":
        batches = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=int(workers))
    if kind == "Pack":
        from streampack.integrations.webdataset import Pack

        stage = Pack(**{name: settings[name] for name in ("tokenizer", "seq_len", "batch_size")})
        batches = stage([text.decode() for text in read_texts(source)])
    first, count, began = None, 0, start_clock()
    for _ in batches:
        first, count = first or time.perf_counter() - began, count + 1
    seconds, stats = time.perf_counter() - began, dataset.stats()
    tokens = stats["tokens"] or count * settings["batch_size"] * settings["seq_len"]
    return {**stats, "tokens": tokens, "seconds": seconds, "first": first, "memory": peak_mb() - before}


def trainer_path(dataset, path):
    """With a model of one weight, so that only the trainer and the loader take time."""
    import lightning
    import torch
    import transformers

    from streampack.integrations.lightning import DataModule
    from streampack.integrations.transformers import Trainer

    class Nothing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, **batch):
            return {"loss": self.weight * 1}

        def training_step(self, batch):
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    if path == "Trainer":
        options = {"use_cpu": True, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
        run = Trainer(
            Nothing(), transformers.TrainingArguments(tempfile.gettempdir(), **options), train_dataset=dataset
        ).train
    else:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)

        def run():
            trainer.fit(Nothing(), datamodule=DataModule({"train": dataset}.get))

    began = start_clock()
    run()
    return {"tokens": dataset.stats()["tokens"], "seconds": time.perf_counter() - began}


def python_bound(source, **settings):
    """How much a loop of pure Python that takes 1M tokens/s is slowed."""
    from streampack import PackedDataset

    batches = iter(PackedDataset(source, **settings))
    held, began = list(islice(batches, 60)), time.perf_counter()
    sum(number for number in range(10**7))
    work = int(settings["batch_size"] * settings["seq_len"] * 10 / (time.perf_counter() - began))

    def stretch(stint):
        """Wall time over the CPU time of the loop's own work, which cancels the machine's drift."""
        working, began = 0.0, time.perf_counter()
        for _ in stint:
            working -= time.thread_time()
            sum(number for number in range(work))
            working += time.thread_time()
        return (time.perf_counter() - began) / working

    return {"slowdown": round(stretch(islice(batches, 900)) / stretch(held * 5) - 1, 4)}


def soak(source, num_tokens, **settings):
    """An endless run in which a hundredth of the words have never been seen."""
    import numpy as np

    from streampack import PackedDataset

    random = np.random.default_rng(0)

    def with_new_words(record):
        letters = random.integers(97, 123, (len(record["text"]) // 600 + 1, 9), dtype=np.uint8)
        letters[:, 0] = ord(" ")
        return {"text": record["text"] + letters.tobytes().decode()}

    dataset = PackedDataset(source, transform=with_new_words, num_tokens=num_tokens, **settings)
    process = psutil.Process()
    samples = []
    began = time.perf_counter()
    for batch in dataset:
        if batch.step % 200 == 199:
            samples.append((process.memory_info().rss >> 20, process.num_threads(), process.num_fds()))
    fifths = [part.max(axis=0).tolist() for part in np.array_split(samples, 5)]
    return {"most [MB, threads, files] in each fifth": fifths, "seconds": round(time.perf_counter() - began)}


def collator(source, tokenizer, **_):
    """Masking 32 x 512 batches whose rows are at hand."""
    import numpy as np
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    from streampack import PackedDataset
    from streampack.batch import delivery_of
    from streampack.runtime.batches import delivered_batches

    dataset = PackedDataset(source, tokenizer=tokenizer, objective="mlm", seq_len=512, batch_size=32, steps=100)
    batches = list(dataset)
    deliveries = list({id(delivery_of(batch)): delivery_of(batch) for batch in batches}.values())
    theirs = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(tokenizer))
    rows, seconds = [list(batch.original_ids) for batch in batches], []
    for work in (
        lambda: [sum(1 for _ in delivered_batches(d)) for d in deliveries],
        lambda: [len(theirs(own)) for own in rows],
    ):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return {
        "ms a batch": np.round(np.array(seconds) * 10, 3).tolist(),
        "times as fast": round(seconds[1] / seconds[0], 1),
    }


def shard_writer(source, **_):
    """webdataset's ShardWriter on .tar.gz, from texts that are already in memory."""
    import webdataset

    texts = read_texts(source)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with webdataset.ShardWriter(f"{folder}/%06d.tar.gz", verbose=0) as writer:
            for number, text in enumerate(texts):
                writer.write({"__key__": str(number), "txt": text})
        return {"MB/s": round(sum(map(len, texts)) / (time.perf_counter() - began) / 1e6, 1)}


def tokenize(source, tokenizer, **_):
    """The job of `streampack tokenize`. As for any loader, the clock starts once the tokenizer is loaded."""
    from streampack.sharder import token_job

    global LOADED
    LOADED = load_tokenizer(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        began = start_clock()
        manifest, _ = token_job.tokenize([source], folder, Reading(), token_job.Options(f"{__name__}:LOADED"))
        seconds = time.perf_counter() - began
    return {"tokens": sum(part.num_tokens for part in manifest.parts), "seconds": seconds, "memory": peak_mb()}


def sharder(source, output):
    """The memory is that of the one process that reads, and with one core also writes."""
    from streampack.core.cores import usable_cores
    from streampack.sharder.job import Options, shard

    began = time.perf_counter()
    manifest, _ = shard([source], output, Reading(), Options(workers=usable_cores()))
    rate = sum(entry.text_bytes for entry in manifest.shards) / (time.perf_counter() - began)
    return {"MB/s": round(rate / 1e6), "peak MB": round(peak_mb())}


def waste(source, tokenizer):
    """Padding in one pass, less the last step's empty rows; and what eight ranks read, over what one does."""
    from streampack import PackedDataset

    def filled(**settings):
        batches = PackedDataset(source, tokenizer=tokenizer, **settings)
        masks = [mask[~mask[:, 0]] for mask in (batch.padding_mask for batch in batches)]
        return round(1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks), 4)

    def bytes_read(**settings):
        dataset = PackedDataset(source, tokenizer=tokenizer, seq_len=2048, steps=1000, **settings)
        return sum(1 for _ in dataset) and dataset.stats()["bytes_read"]

    found = {f"best_fit {size}": filled(packing="best_fit", seq_len=size, batch_size=8) for size in (2048, 8192)}
    found["sorted 32 x 512"] = filled(packing={"kind": "none", "sort_by_length": True}, seq_len=512, batch_size=32)
    together = sum(bytes_read(batch_size=1, rank=rank, world_size=8) for rank in range(8))
    return {"fill": found, "8 ranks' bytes": round(together / bytes_read(batch_size=8), 2)}


def resume(source, **settings):
    """The cost of taking a state, and of resuming early and late."""
    from streampack import PackedDataset

    found = {}
    for step in (10, 100_000):
        dataset, resumed = (PackedDataset(source, **{**settings, "steps": step + 1}) for _ in range(2))
        dataset.seek(step - 1)
        next(iter(dataset))
        began = time.perf_counter()
        state = [dataset.state_dict() for _ in range(100)][-1]
        taking, began = (time.perf_counter() - began) * 10, time.perf_counter()
        resumed.load_state_dict(state)
        next(iter(resumed))
        figures = (taking, len(json.dumps(state)), time.perf_counter() - began, resumed.stats()["bytes_read"] / 1e6)
        found[step] = dict(
            zip(("state ms", "state bytes", "first batch s", "MB read"), (round(f, 2) for f in figures), strict=True)
        )
    return found


def planning(**_):
    """A made-up manifest of 10^7 blocks, up to one rank's first read."""
    from streampack import PackedDataset, StorageError

    entry = {
        "num_bytes": 10**8,
        "num_blocks": 1000,
        "num_documents": 50_000,
        "text_bytes": 1000 << 18,
        "table_crc32": 0,
    }
    entries = [{"name": f"shard-{n:06d}.tar.zst", "sha256": f"{n:064d}", **entry} for n in range(10_000)]
    with tempfile.TemporaryDirectory() as folder:
        manifest = {"format": "streampack", "version": 1, "text_field": "text", "shards": entries}
        Path(folder, "manifest.json").write_text(json.dumps(manifest))
        before, began = peak_mb(), time.perf_counter()
        shape = {"seq_len": 2048, "batch_size": 8, "global_batch_size": 4096, "rank": 511, "world_size": 512}
        try:
            next(iter(PackedDataset(folder, tokenizer="bytes", steps=10**6, **shape)))
        except StorageError:
            return {"seconds": round(time.perf_counter() - began, 2), "MB": round(peak_mb() - before)}
    raise AssertionError("the shards do not exist, so their first read must fail")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
