"""Find out how many cores this process may use."""

import os

_MOST_THREADS = 4


def usable_cores() -> int:
    """Count the cores that this process's affinity and its container's quota allow."""
    from joblib import cpu_count

    return int(cpu_count())


def default_threads() -> int:
    """Choose a thread for each of this rank's cores, up to as many as the GIL leaves work for."""
    return max(1, min(_MOST_THREADS, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
