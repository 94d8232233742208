"""Memory that the ranks of one machine share. `backends/cpu/all_reduce.ll` has its native code."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.parallel.place import Place

BIND, _MEET = "bind_all_reduce", "meet_ranks"
_SEMAPHORE_BYTES = 128  # which keeps each on cache lines of its own
_SLOT_BYTES = 2**17
_TRIES = 30_000  # before a waiting rank sleeps. They take about 0.1 ms, as does waking it.
_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


class _State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rank", "ranks", "slot_bytes", "meetings", "tries", "lost")),
        *((name, ctypes.c_void_p) for name in ("semaphores", "slots", "post", "try_wait", "wait")),
    )


class Board:
    """Its memory has no name, so it ends with the last rank, and only their user can reach it."""

    def __init__(self, place: Place, file: str, library: Any, crowded: bool) -> None:
        """`file` is from rank 0's `board_file`. Ranks that are `crowded` on too few cores never spin.

        No rank may use its board until all have theirs.
        """
        head = place.size * _SEMAPHORE_BYTES
        try:
            memory = np.memmap(file, np.uint8, "r+").view(np.ndarray)
        except OSError as error:
            raise DeviceError(
                f"The memory of rank 0 cannot be shared: {error}. Start the ranks of one machine as one user."
            ) from error
        self._own = ctypes.c_void_p(memory[place.rank * _SEMAPHORE_BYTES :].ctypes.data)
        self._slots = memory[head:].view(np.int32).reshape(2, -1)  # [set, numbers of all the ranks' slots]
        _libc.sem_init(self._own, 1, 0)
        calls = (_libc.sem_post, _libc.sem_trywait, _libc.sem_wait)
        self._state = _State(
            *(place.rank, place.size, _SLOT_BYTES, 0, 0 if crowded else _TRIES, 0),
            *(memory.ctypes.data, self._slots.ctypes.data),
            *(ctypes.cast(call, ctypes.c_void_p) for call in calls),
        )
        self._address = ctypes.c_void_p(ctypes.addressof(self._state))
        self._meet = library.get_function(_MEET, query_imports=True)
        # Takes (term, ..., out), and is of use only while this board lives.
        self.all_reduce = library.get_function(BIND, query_imports=True)(self._address)

    def broadcast(self, numbers: NDArray[np.int32]) -> None:
        """Overwrites them with rank 0's."""
        room = self._slots.shape[1]
        for start in range(0, len(numbers), room):
            piece = numbers[start : start + room]
            shared = self._slots[self._state.meetings % 2, : len(piece)]
            if self._state.rank == 0:
                shared[:] = piece
            self._meet(self._address)
            if self._state.rank:
                piece[:] = shared

    def abandon(self) -> None:
        """Any wait for the other ranks raises, now or later. Any thread may call this."""
        self._state.lost = 1
        _libc.sem_post(self._own)


@contextmanager
def board_file(ranks: int) -> Iterator[str]:
    """A path to new memory, by which this user's other processes can open it meanwhile."""
    # Some builds of Python lack os.memfd_create.
    if (descriptor := _libc.memfd_create(b"tvmstack-ranks", _CLOSE_ON_EXEC)) < 0:
        raise DeviceError(f"The ranks cannot get memory to share: {os.strerror(ctypes.get_errno())}.")
    with os.fdopen(descriptor, "r+b") as file:
        os.fchmod(descriptor, 0o600)
        file.truncate(ranks * (_SEMAPHORE_BYTES + 2 * _SLOT_BYTES))
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
