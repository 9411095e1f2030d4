"""Run the real torchrun in a process from the fork server, and have it fork its ranks."""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def launched(arguments, folder):
    """Give the launcher's process. What it and its ranks print goes to `stdout` and `stderr` in the folder."""
    folder.mkdir(exist_ok=True)
    for name in ("stdout", "stderr"):
        (folder / name).touch()
    given = (list(map(str, arguments)), dict(os.environ), folder)
    launcher = multiprocessing.get_context("forkserver").Process(target=launch, args=given)
    launcher.start()
    try:
        yield launcher
    finally:
        launcher.terminate()
        launcher.join()


def launch(arguments, environment, folder):
    from torch.distributed.run import main

    os.environ.clear()
    os.environ.update(environment)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    multiprocessing.set_start_method(None, force=True)
    launcher = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.getppid() == launcher and start_afresh())
    main(["--run-path", "--start-method", "fork", *arguments])


def start_afresh():
    """A rank must share neither its random numbers nor torchrun's handlers with the others."""
    torch.seed()
    np.random.seed()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
