"""How many cores this process may use."""

import os

_MOST_THREADS = 4


def usable_cores() -> int:
    """Within its affinity, and within its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def default_threads() -> int:
    """This rank's share of the node's cores, up to as many as the GIL leaves work for."""
    return max(1, min(_MOST_THREADS, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
