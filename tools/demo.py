#!/usr/bin/env python3
"""Shard Python's own help pages into data/, stream them, and show a batch. configs/ reads the same data."""

import json
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

from streampack import ConfigError, PackedDataset
from streampack.cli import main as command

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "gpt2.yaml"


def make_data() -> None:
    pages = [
        {"id": f"{topic}-{number}", "text": text}
        for topic, page in sorted(topics.items())
        for number, text in enumerate(page.split("\n\n\n"))
        if text.strip()
    ]
    samples = {
        "pages": pages,
        "code": [{"text": path.read_text("utf-8")} for path in sorted(Path(json.__file__).parent.glob("*.py"))],
        "chat": [
            {
                "messages": [
                    {"role": "user", "content": f"Explain {page['id']}."},
                    {"role": "assistant", "content": page["text"]},
                ]
            }
            for page in pages
        ],
        "preferences": [
            {"prompt": f"Explain {page['id']}.", "chosen": page["text"][:400], "rejected": other["text"][:400]}
            for page, other in zip(pages, reversed(pages), strict=True)
        ],
        "pairs": [{"title": page["id"], "body": page["text"], "label": int(">>>" in page["text"])} for page in pages],
    }
    Path("data").mkdir(exist_ok=True)
    for name, records in samples.items():
        Path(f"data/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    if command(["shard", "data/pages.jsonl", "--output", "data/demo", "--workers", "1"]):
        raise SystemExit(1)


def main() -> None:
    make_data()
    try:
        dataset = PackedDataset.from_config(CONFIG)
    except ConfigError as error:
        print(f"\n{error}\nUsing the built-in byte tokenizer instead.")
        dataset = PackedDataset.from_config(CONFIG, tokenizer="bytes")

    batch = next(iter(dataset))
    print("\nThe first batch:", {key: tuple(value.shape) for key, value in batch.items() if hasattr(value, "shape")})
    for row in batch["input_ids"]:
        print(" ", textwrap.shorten(dataset.tokenizer.decode(row.tolist()), 100))

    began = time.perf_counter()
    num_tokens = sum(batch["input_ids"].numel() for batch in dataset)
    rate = num_tokens / (time.perf_counter() - began)
    print(f"\n{num_tokens:,} tokens at {rate:,.0f} tokens/s, with {dataset.tokenizer.engine} on a sample that repeats")


if __name__ == "__main__":
    main()
