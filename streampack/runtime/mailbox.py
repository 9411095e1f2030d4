"""A dataset reaches its copies in DataLoader workers through shared memory, since they see nothing else change."""

import msgspec
import numpy as np
import torch

from streampack.errors import StateError
from streampack.runtime.shared_memory import lack_of_shared_memory, try_to_share
from streampack.schedule.state import State

_NUMBER, _SIZE, _WORKERS_RAN, _OWN_CODE, _NUM_READERS, _FIRST_END = range(6)
_MOST_READERS = 1024
_HEADER_BYTES = 8 * (_FIRST_END + _MOST_READERS)
_CURSOR_BYTES = 128
_SPARE_BYTES = 1 << 20  # for a state that has more lanes than the dataset began with


class Mailbox:
    """A mailbox holds the state at which the next iteration starts, and knows if one has run from there to the end."""

    def __init__(self, num_lanes: int) -> None:
        num_bytes = _SPARE_BYTES + _CURSOR_BYTES * num_lanes
        self.__setstate__(torch.zeros(_HEADER_BYTES + num_bytes, dtype=torch.uint8))

    def __getstate__(self) -> torch.Tensor | np.ndarray:
        # To send a tensor, torch would move it to shared memory, for which there was no room.
        return self._memory if self._is_shared else self._memory.numpy()

    def __setstate__(self, memory: torch.Tensor | np.ndarray) -> None:
        self._memory = torch.as_tensor(memory)
        self._is_shared = isinstance(memory, torch.Tensor) and try_to_share(memory)
        self._header = memoryview(self._memory.numpy()[:_HEADER_BYTES]).cast("Q")

    def require_shared(self) -> None:
        if not self._is_shared:
            raise lack_of_shared_memory()

    @property
    def number(self) -> int:
        """This many states have been posted."""
        return self._header[_NUMBER]

    @property
    def have_workers_run(self) -> bool:
        return bool(self._header[_WORKERS_RAN])

    @have_workers_run.setter
    def have_workers_run(self, value: bool) -> None:
        self._header[_WORKERS_RAN] = value

    @property
    def own_code_results(self) -> int:
        """This is a fingerprint of what the user's own code gave when the parent last tried it."""
        return self._header[_OWN_CODE]

    @own_code_results.setter
    def own_code_results(self, value: int) -> None:
        self._header[_OWN_CODE] = value

    @property
    def has_ended(self) -> bool:
        """This is true once all the readers of one iteration have run from the posted state to the end."""
        iterations = set(self._header[_FIRST_END : _FIRST_END + self._header[_NUM_READERS]])
        return len(iterations) == 1 and 0 not in iterations

    def note_end(self, reader: int = 0, num_readers: int = 1, iteration: int = 0) -> None:
        """Note that one reader has reached the end. One that ends early must not turn back those yet to start."""
        if not self.has_ended:
            self._header[_NUM_READERS] = num_readers
            self._header[_FIRST_END + reader] = iteration + 1

    def post(self, state: State) -> None:
        data = np.frombuffer(msgspec.msgpack.encode(state), np.uint8)
        if _HEADER_BYTES + len(data) > len(self._memory):
            raise StateError("the state has far more lanes than this dataset; set the state's `global_batch_size`")
        self._memory.numpy()[_HEADER_BYTES : _HEADER_BYTES + len(data)] = data
        self._header[_SIZE] = len(data)
        self._header[_WORKERS_RAN] = False
        self._memory.numpy()[_NUM_READERS * self._header.itemsize : _HEADER_BYTES] = 0
        self._header[_NUMBER] += 1

    def read(self) -> State:
        data = self._memory.numpy()[_HEADER_BYTES : _HEADER_BYTES + self._header[_SIZE]]
        return msgspec.msgpack.decode(data.tobytes(), type=State)
