import json
from argparse import Namespace
from dataclasses import asdict

from streampack.cli.settings import read_settings, schedule_at_step
from streampack.cli.terminal import printable
from streampack.inspection.trace import trace

_SHOWN_CHARACTERS = 200


def run(arguments: Namespace) -> None:
    segments = trace(schedule_at_step(arguments, read_settings(arguments)))
    if arguments.json:
        print(json.dumps([asdict(segment) for segment in segments], indent=2))
        return
    for s in segments:
        place = f"{s.source}  {s.file}, {s.record}, tokens {s.token_start}:{s.token_stop}"
        text = " ".join(s.text.split())
        text = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
        print(printable(f"slot {s.slot} [{s.start}:{s.stop}]  {place}\n    {text}"))
