"""Make a stream from a command's flags and its YAML config or source."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from streampack.cli.arguments import given_settings
from streampack.config import Config, make_config
from streampack.config.file import ConfigFile
from streampack.core import cores
from streampack.corpus.overlap import split_settings
from streampack.delivery.seek import sought
from streampack.errors import StateError
from streampack.schedule import state
from streampack.schedule.resume import resumed
from streampack.schedule.setup import Setup
from streampack.schedule.stream import Stream

ENDLESS = 2**62  # steps
_FOR_A_SOURCE = {"tokenizer": "bytes", "seq_len": 2048, "batch_size": 8}


def read_settings(arguments: Namespace) -> dict[str, Any]:
    flags = {**given_settings(arguments, Config.__struct_fields__), **dict(arguments.set)}
    if arguments.config.lower().endswith((".yaml", ".yml")):
        return split_settings(ConfigFile(arguments.config), flags)
    return {"source": arguments.config, **_FOR_A_SOURCE, **flags}


def whole_setup(settings: dict[str, Any], from_state: bool = False) -> tuple[Setup, int]:
    """Set up one process to stand in for all ranks, and return the setup with the number of those ranks."""
    config = make_config(settings)
    world_size = config.world_size or 1
    if not from_state:
        config.global_batch_size = config.global_batch_size or config.batch_size * world_size
    return Setup(config, 0, 1, cores.default_threads()), world_size


def stream_at_step(arguments: Namespace, settings: dict[str, Any]) -> Stream:
    saved = None
    if arguments.state:
        try:
            saved = json.loads(Path(arguments.state).expanduser().read_bytes())
        except ValueError as error:
            raise StateError(f"{arguments.state} is not a state saved as JSON: {error}") from None
        saved = state.decode(saved.get("data", saved) if isinstance(saved, dict) else saved)
        saved = saved.at_start_of_step()
    setup, _ = whole_setup(settings, saved is not None)
    stream = Stream(setup, resumed(setup, saved) if saved else setup.beginning())
    return stream if arguments.step is None else sought(stream, stream.start, arguments.step)
