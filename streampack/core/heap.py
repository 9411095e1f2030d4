"""Lanes fill tens of megabytes, and touching those 4 KB at a time costs five times what it does in huge pages."""

import numpy as np

_LARGE_BYTES = 30 << 20  # just under the most that glibc serves from a heap
_HALF_HEAP_BYTES = 28 << 20


def prefer_huge_pages() -> None:
    """For this thread's heap, on Linux. No memory is touched or kept.

    NumPy asks for huge pages under each large array, which outlasts the array. Once glibc has freed one
    large block, it serves smaller ones from the heap, where later allocations inherit the request.
    """
    np.empty(_LARGE_BYTES, np.uint8)
    halves = [np.empty(_HALF_HEAP_BYTES, np.uint8) for _ in range(2)]
    halves.clear()
