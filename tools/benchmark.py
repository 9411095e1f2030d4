#!/usr/bin/env python3
"""Time streampack beside its bare tokenizer engine, on a corpus of your own. Linux only: it pins cores.

tools/benchmark.py corpus.jsonl.zst                      # the main job, with each stage's share
tools/benchmark.py corpus.jsonl.zst --peer 'COMMAND'     # and a peer whose last word is its M tokens/s
tools/benchmark.py corpus.jsonl.zst other.jsonl --groups formats packings
"""

import argparse
import gzip
import io
import json
import os
import shlex
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median

import chat_data
import numpy as np
import zstandard
from measure import read_texts

from streampack.cli.bench import stage_shares
from streampack.tokenize import load_tokenizer

TOOLS = Path(__file__).resolve().parent
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
MAIN = {"tokenizer": GPT2, "seq_len": 2048, "batch_size": 8}
FAMILIES = [GPT2, "FacebookAI/roberta-base", "answerdotai/ModernBERT-base", BERT, "HuggingFaceTB/SmolLM2-135M-Instruct"]
FAMILIES += ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"]
CORES = sorted(os.sched_getaffinity(0))


def output_of(command, cores=1):
    done = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, CORES[:cores])
    )
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return done.stdout


def measure(name, cores=1, **settings):
    command = [sys.executable, TOOLS / "measure.py", name, json.dumps(settings, default=str)]
    return json.loads(output_of(command, cores).splitlines()[-1])


def streampack(*arguments, cores=1):
    began = time.perf_counter()
    output = output_of([sys.executable, "-m", "streampack", *map(str, arguments)], cores)
    return output, time.perf_counter() - began


def rate(found):
    return found["tokens"] / found["seconds"] / 1e6


class Benchmark:
    def __init__(self, arguments, folder):
        self.arguments, self.folder, self.corpus = arguments, Path(folder), arguments.corpora[0]
        self.sharded, self.engine = cache(self._sharded), cache(self._engine)
        self.shards = self.sharded(self.corpus)

    def _sharded(self, corpus):
        output = Path(tempfile.mkdtemp(dir=self.folder))
        streampack("shard", corpus, "--output", output, cores=len(CORES))
        return output

    def _engine(self, source, tokenizer):
        return measure("engine", source=source, tokenizer=tokenizer)

    def derived(self, name, texts):
        if not (path := self.folder / f"{name}.jsonl").exists():
            path.write_text(
                "".join(json.dumps({"text": t.decode(errors="ignore")}, ensure_ascii=False) + "\n" for t in texts)
            )
        return path

    def short(self):
        texts = read_texts(self.corpus)
        return self.sharded(self.derived("short", (t[at : at + 200] for t in texts for at in range(0, len(t), 200))))

    def cell(self, label, source=None, shards=None, cores=1, passes=1, **changes):
        """About one pass over `source`, whose texts are those of `shards`, in turns with the bare engine."""
        settings, shards = {**MAIN, **changes}, shards or source or self.shards
        bare = self.engine(shards, settings["tokenizer"])
        steps = bare["tokens"] // (settings["seq_len"] * settings.get("global_batch_size", settings["batch_size"]))
        if "packing" in changes or changes.get("objective") in ("chat", "classify"):
            flags = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
            steps = json.loads(streampack("stats", source or shards, "--json", "--exact", *flags)[0])["planned_steps"]
            steps = steps * 97 // 100  # else the first lane to end packs a whole slice of the next pass
        settings["steps"] = max(1, steps * passes)
        rounds = [
            (measure("stream", cores, source=source or shards, **settings), self._engine(shards, settings["tokenizer"]))
            for _ in range(self.arguments.repeats)
        ]
        found = sorted((ours for ours, _ in rounds), key=rate)[len(rounds) // 2]
        share = median(rate(ours) / rate(engine) for ours, engine in rounds)
        details = f"{found['first']:6.2f} s first {found['memory']:6.0f} MB" if "first" in found else ""
        print(f"  {label:36} {rate(found):6.2f} M tokens/s {share:5.0%} of the engine {details}", flush=True)

    def main(self):
        """Ours, the engine and the peers take turns, so that the machine's drift falls on all alike."""
        for tokenizer in self.arguments.tokenizers:
            print(f"  {tokenizer}")
            self._main(tokenizer)

    def _main(self, tokenizer):
        job = {**MAIN, "source": self.shards, "tokenizer": tokenizer}
        job["steps"] = self.engine(self.shards, tokenizer)["tokens"] // (2048 * 8)
        runs = {
            "streampack": lambda: rate(measure("stream", **job)),
            "streampack on two cores": lambda: rate(measure("stream", 2, **job)),
            "bare engine": lambda: rate(measure("engine", **job)),
        }
        self.in_turns(runs, "" if tokenizer == GPT2 else tokenizer)
        alone = measure("stream", threads=0, **job)
        print("  share of time:", stage_shares(alone, alone["seconds"]))

    def ids(self):
        """Token files that hold the corpus five times over: with Megatron's index, and flat."""
        encoded = load_tokenizer(GPT2).encode(read_texts(self.corpus))
        ids = np.tile(np.insert(encoded.ids, encoded.offsets[1:], 50256).astype(np.uint16), 5)
        ids.tofile(flat := self.folder / "flat.bin")
        ids.tofile(indexed := self.folder / "indexed.bin")
        lengths = np.tile(encoded.lengths + 1, 5)
        head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1)
        columns = (lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1))
        indexed.with_suffix(".idx").write_bytes(b"".join([head, *columns]))
        job = {**MAIN, "source": indexed, "steps": len(ids) // (2048 * 8)}
        joined = {**job, "objective": {"kind": "causal", "isolate": False}}
        self.in_turns(
            {
                "streampack": lambda: rate(measure("stream", **joined)),
                "streampack, flat": lambda: rate(measure("stream", **{**joined, "source": flat, "dtype": "uint16"})),
                "streampack, isolating": lambda: rate(measure("stream", **job)),
            }
        )

    def tokenize(self):
        """Time the job alone, and the whole command. The corpus must be a file that `cat` can repeat."""
        larger = self.folder / f"ten times {Path(self.corpus).name}"
        larger.write_bytes(Path(self.corpus).read_bytes() * 10)

        def command(source):
            with tempfile.TemporaryDirectory() as output:
                summary, seconds = streampack("tokenize", source, "--tokenizer", GPT2, "-o", output, "--json")
            return json.loads(summary)["tokens"] / seconds / 1e6

        self.in_turns(
            {
                "streampack": lambda: rate(measure("tokenize", source=self.corpus, tokenizer=GPT2)),
                "the command": lambda: command(self.corpus),
                "the command, ten times the text": lambda: command(larger),
            }
        )
        peaks = [measure("tokenize", source=source, tokenizer=GPT2)["memory"] for source in (self.corpus, larger)]
        print("  peak memory: {:.0f} MB, and {:.0f} MB on ten times the text".format(*peaks))

    def options(self):
        job = {**MAIN, "source": self.shards, "steps": self.engine(self.shards, GPT2)["tokens"] // (2048 * 8)}
        changes = {
            "streampack": {},
            "balanced": {"row_order": "balanced"},
            "shuffled": {"row_order": "shuffled"},
            "flatten": {"objective": {"kind": "causal", "flatten": True}},
            "max_repeats": {"objective": {"kind": "causal", "max_repeats": 32}},
            "special_tokens": {"special_tokens": "keep"},
        }
        self.in_turns({name: lambda own=own: rate(measure("stream", **job, **own)) for name, own in changes.items()})

    def in_turns(self, runs, tokenizer=""):
        for peer in self.arguments.peer:
            command = shlex.split(peer.replace("{tokenizer}", tokenizer and shlex.quote(tokenizer)))
            runs[peer] = lambda command=command: float(output_of(command).split()[-1])
        rounds = [{name: run() for name, run in runs.items()} for _ in range(self.arguments.repeats)]
        for name in runs:
            rates, ratios = [r[name] for r in rounds], [r["streampack"] / r[name] for r in rounds]
            best = max(r["streampack"] for r in rounds) / max(rates)
            lead = f"{best:.2f}x by best rounds, {median(ratios):.2f}x by the median ratio"
            print(f"  {median(rates):6.2f} M tokens/s (best {max(rates):.2f}), streampack at {lead}: {name}")

    def corpora(self):
        texts = read_texts(self.corpus)
        books = self.derived("books", (b"\n\n".join(texts[at : at + 50]) for at in range(0, len(texts), 50)))
        for label, shards in [("200-byte documents", self.short()), ("books", self.sharded(books))]:
            self.cell(label, shards)
        for corpus in self.arguments.corpora:
            self.cell(Path(corpus).name, self.sharded(corpus))

    def formats(self):
        import pyarrow as pa
        import pyarrow.csv
        import pyarrow.feather
        import pyarrow.parquet

        texts = read_texts(self.corpus)
        table = pa.table({"text": [text.decode() for text in texts]})
        lines = self.derived("all", texts).read_bytes()

        def write_tar(path):
            with tarfile.open(path, "w") as archive:
                for number, text in enumerate(texts):
                    member = tarfile.TarInfo(f"{number}.txt")
                    member.size = len(text)
                    archive.addfile(member, io.BytesIO(text))

        record = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
        writers = {
            "jsonl": lambda path: path.write_bytes(lines),
            "jsonl.zst": lambda path: path.write_bytes(zstandard.compress(lines)),
            "jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines, 6)),
            "json": lambda path: path.write_text(json.dumps(table.to_pylist())),
            "parquet": lambda path: pa.parquet.write_table(table, path, row_group_size=256, compression="zstd"),
            "arrow": lambda path: pa.feather.write_feather(table, path, "uncompressed", chunksize=256),
            "csv": lambda path: pa.csv.write_csv(table, path),
            "tar": write_tar,
            "tar.gz": lambda path: path.write_bytes(gzip.compress(path.with_suffix("").read_bytes(), 6)),
            "wet": lambda path: path.write_bytes(b"".join(record % (len(text), text) for text in texts)),
            "txt": lambda path: path.write_bytes(b"\n\n".join(text.replace(b"\n\n", b"\n") for text in texts)),
        }
        self.cell("shards")
        for extension, write in writers.items():
            write(path := self.folder / f"corpus.{extension}")
            self.cell(extension, path, self.shards, document="paragraph")

    def packings(self):
        packings = ["concat", "best_fit", "greedy", "sentences", {"kind": "window", "stride": 1024}, "none"]
        for label, shards in [("", self.shards), (", 200-byte", self.short())]:
            for packing in packings:
                shape = {"seq_len": 512, "batch_size": 32} if packing == "none" else {}
                self.cell(
                    f"{packing if isinstance(packing, str) else packing['kind']}{label}",
                    shards,
                    packing=packing,
                    **shape,
                )
            self.cell(f"causal, BERT{label}", shards, tokenizer=BERT)
            for unit in ("token", "word", "span"):
                self.cell(
                    f"mlm by {unit}, BERT{label}", shards, tokenizer=BERT, objective={"kind": "mlm", "unit": unit}
                )

    def objectives(self):
        pieces = [text.decode(errors="ignore") for text in read_texts(self.short())]
        records = {
            "classify": ({"text": text, "label": 1} for text in pieces),
            "chat": (
                {"prompt": pieces[at], "completion": "".join(pieces[at + 1 : at + 8])}
                for at in range(0, len(pieces), 8)
            ),
        }
        for objective, tokenizer, shape in [("classify", BERT, (128, 64)), ("chat", FAMILIES[4], (2048, 8))]:
            (path := self.folder / f"{objective}.jsonl").write_text(
                "".join(json.dumps(r) + "\n" for r in records[objective])
            )
            settings = {"tokenizer": tokenizer, "objective": objective, "seq_len": shape[0], "batch_size": shape[1]}
            self.cell(objective, self.sharded(path), self.short(), **settings)
        self.cell("causal, shifted", objective={"kind": "causal", "shift": True})
        print("  mlm against transformers' collator:", measure("collator", source=self.shards, tokenizer=BERT))

    def chats(self):
        """Each file of `--chats` with each tokenizer, beside the engine on the texts of its messages."""
        words = b" ".join(read_texts(self.corpus)).decode()
        for given in map(Path, self.arguments.chats):
            for kind, records in chat_data.kinds(given, words).items():
                path = self.folder / f"{given.stem}, {kind}.jsonl"
                path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
                texts = self.derived(f"{path.stem} as text", map(chat_data.text_of, records))
                for tokenizer in self.arguments.tokenizers:
                    self.cell(
                        f"{Path(tokenizer).name[:18]}: {kind}", path, texts, tokenizer=tokenizer, objective="chat"
                    )

    def tokenizers(self):
        """Run it again with tokenizers 1.x first on PYTHONPATH for that version."""
        for name in FAMILIES:
            self.cell(f"{name.partition('/')[2][:12]}: {self.engine(self.shards, name)['engine'][:22]}", tokenizer=name)
            print(f"  {'  tokenizers alone':36} {rate(measure('reference', source=self.shards, tokenizer=name)):6.2f}")

    def shapes(self):
        for seq_len, batch_size, size in [(128, 8, 8), (128, 64, 512), (2048, 8, 512), (16384, 8, 8), (131072, 1, 8)]:
            self.cell(
                f"{batch_size} x {seq_len}, global {size}",
                seq_len=seq_len,
                batch_size=batch_size,
                global_batch_size=size,
            )

    def paths(self):
        for cores, path in [(1, "iter"), (2, "iter"), (2, "loader 2"), (2, "DataLoader 2")]:
            for passes in (1, 10):
                self.cell(f"{path}, {cores} cores, {passes} passes", cores=cores, path=path, passes=passes)
        for path in ("Pack", "Trainer", "Lightning"):
            self.cell(path, path=path, batch_size=8 if path == "Pack" else 64)
        print("  a Python-bound loop:", measure("python_bound", 2, source=self.shards, steps=10**6, **MAIN))

    def mixes(self):
        """The sources are copies, so the engine's cache is as warm as in a second pass. Compare like with like."""
        mix = {f"copy {number}": {"path": str(self.shards)} for number in range(20)}
        self.cell("one source, 10 passes", passes=10)
        self.cell("20 sources, 10 passes", mix, self.shards, passes=10)
        for world_size in (8, 1):
            self.cell(
                f"20 sources, global 512, 1 of {world_size}",
                mix,
                self.shards,
                passes=10,
                global_batch_size=512,
                rank=0,
                world_size=world_size,
            )

    def remote(self):
        script = f"from servers import *; s = FaultServer({str(self.folder)!r}, delay=0.05)"
        script += "; print(s.url, flush=True); s.serve_forever()"
        raw = shutil.copy(self.corpus, self.folder)
        with subprocess.Popen(
            [sys.executable, "-c", script], cwd=TOOLS.parent / "tests", stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().strip()
                for name in (self.shards.name, Path(raw).name):
                    self.cell(
                        f"HTTP + 50 ms, {'shards' if name == self.shards.name else name}", f"{url}/{name}", self.shards
                    )
            finally:
                server.kill()

    def commands(self):
        megabytes = sum(map(len, read_texts(self.corpus))) / 1e6
        for cores in (1, len(CORES)):
            seconds = streampack("shard", self.corpus, "-o", tempfile.mkdtemp(dir=self.folder), cores=cores)[1]
            print(f"  shard on {cores} cores: {seconds:.2f} s, {megabytes / seconds:.0f} MB/s")
        print("  webdataset's ShardWriter:", measure("shard_writer", source=self.shards))
        lines = self.derived("all", read_texts(self.corpus)).read_bytes()
        for copies in (1, 10, 100):
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                Path(folder, "large.jsonl.zst").write_bytes(zstandard.compress(lines) * copies)
                for cores in (1, len(CORES))[: 2 if copies == 10 else 1]:
                    found = measure("sharder", cores, source=f"{folder}/large.jsonl.zst", output=f"{folder}/{cores}")
                    print(f"  shard {copies} copies in one file on {cores} cores:", found)
        stream = [self.shards, "--tokenizer", GPT2, "--steps", 1000]
        for command in (
            ["--help"],
            ["verify", self.shards],
            ["preview", *stream],
            ["stats", *stream],
            ["stats", *stream, "--exact"],
            ["trace", *stream, "--step", 500],
            ["bench", *stream],
        ):
            seconds = streampack(*command, cores=len(CORES))[1]
            print(f"  {command[0]}{' --exact' * ('--exact' in command)}: {seconds:.2f} s")

    def waste(self):
        for corpus in self.arguments.corpora:
            print(f"  {Path(corpus).name}:", measure("waste", source=self.sharded(corpus), tokenizer=GPT2))

    def resume(self):
        print("  by step:", measure("resume", source=self.shards, **MAIN))
        print("  planning 1 of 512 ranks on 2.5 TB:", measure("planning"))

    def soak(self):
        print(" ", measure("soak", 2, source=self.shards, num_tokens=5 * 10**9, **MAIN))


GROUPS = "main ids tokenize options corpora formats packings objectives chats tokenizers shapes paths mixes".split()
GROUPS += "remote commands waste resume soak".split()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", help="the first serves all groups, and the others `corpora` and `waste`")
    parser.add_argument("--groups", nargs="+", choices=[*GROUPS, "all"], default=["main"])
    parser.add_argument("--tokenizers", nargs="+", default=[GPT2], help="for `main` and `chats`")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="COMMAND", help="in it, {tokenizer} is any but GPT-2's"
    )
    parser.add_argument("--chats", nargs="+", default=[], help="JSON files of conversations, for `chats`")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = (
            scratch,
            os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        )
        benchmark = Benchmark(arguments, scratch)
        for group in GROUPS if "all" in arguments.groups else arguments.groups:
            print(group, flush=True)
            getattr(benchmark, group)()
