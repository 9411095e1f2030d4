"""`streampack trace` tells where each segment of a step came from."""

import json
from argparse import Namespace
from dataclasses import asdict

from streampack.cli.settings import read_settings, stream_at_step
from streampack.cli.terminal import printable
from streampack.inspection.trace import trace

_SHOWN_CHARACTERS = 200


def run(arguments: Namespace) -> None:
    segments = trace(stream_at_step(arguments, read_settings(arguments)))
    if arguments.json:
        print(json.dumps([asdict(segment) for segment in segments], indent=2))
        return
    for segment in segments:
        text = " ".join(segment.text.split())
        if len(text) > _SHOWN_CHARACTERS:
            text = text[:_SHOWN_CHARACTERS] + "…"
        columns = f"slot {segment.slot} [{segment.start}:{segment.stop}]"
        origin = f"{segment.source}  {segment.file}, {segment.record}"
        print(printable(f"{columns}  {origin}, tokens {segment.token_start}:{segment.token_stop}\n    {text}"))
