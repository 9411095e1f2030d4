"""How many cores this process may use."""

import os

import psutil

_MOST_THREADS = 4


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def default_threads() -> int:
    """This rank's share of the node's cores, up to as many as the GIL leaves work for."""
    return max(1, min(_MOST_THREADS, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
