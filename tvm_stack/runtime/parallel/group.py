"""The ranks' process groups, from `torch.distributed`. No other module on the run side imports torch."""

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tvm_stack.errors import DeviceError, GenerationError, first_line
from tvm_stack.runtime.parallel.board import Board
from tvm_stack.runtime.parallel.place import LOOPBACK, Place, own_address

_BEAT_SECONDS = 0.5
_SILENCE = timedelta(seconds=6)  # after which a rank counts as dead
_MEETING = timedelta(minutes=10)
_FOREVER = timedelta(days=3650)  # an idle rank waits for a step, and a slow one is no dead one
_GLANCE = timedelta(seconds=0.25)
_MESSAGE = 1024  # numbers that one broadcast carries; a longer message takes a second

_generations = itertools.count()  # under torchrun, all of a process's models use one store


class Group:
    """A thread keeps a heartbeat with the other ranks. Once one is lost, every method raises."""

    def __init__(self, place: Place, check: Callable[[], None]) -> None:
        """`check` raises if a rank is known to have ended before they all met."""
        self.place = place
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda _: None  # called once, on any thread
        self._check, self._closing, self._failing = check, threading.Event(), threading.Lock()
        self.board: Board | None = None  # which then carries the steps, in place of Gloo
        self._gpus: Any = None
        try:
            self._store = _store(place)
            self.exchange("here", b"")
            self._beats, self._steps = self._gloo("beats"), self._gloo("steps")
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"The ranks could not meet: {first_line(error)}.") from error
        self._check = self.raise_failure
        self._heart = threading.Thread(target=self._beat, name="tvmstack-heartbeat", daemon=True)
        self._heart.start()

    def exchange(self, topic: str, message: bytes) -> list[bytes]:
        """Every rank's message, for setting up."""
        keys = [f"{topic}/{rank}" for rank in range(self.place.size)]
        deadline = time.monotonic() + (_MEETING if topic == "here" else _FOREVER).total_seconds()
        self._store.set(keys[self.place.rank], message)
        while not self._store.check(keys):
            self._check()
            if time.monotonic() > deadline:
                absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not self._store.check([key]))
                raise DeviceError(f"These ranks did not start within {_MEETING}: {absent}.")
            time.sleep(0.02)
        return [self._store.get(key) for key in keys]

    def use_gpus(self, kind: str, index: int) -> bool:
        """Whether all-reduces will stay on the GPUs, by NCCL or RCCL. All ranks must call it."""
        built_for = {"cuda": torch.version.cuda, "rocm": torch.version.hip}.get(kind)
        able = bool(built_for) and dist.is_nccl_available() and index < torch.cuda.device_count()
        if not all(self.exchange("nccl", b"1" if able else b"")):
            return False
        if own_address(self.place) == LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # which would end the process
        with torch.cuda.device(index):
            self._gpus = dist.ProcessGroupNCCL(
                dist.PrefixStore("gpus", self._store), self.place.rank, self.place.size
            )
        return True

    def broadcast(self, numbers: NDArray[np.int32] | None) -> NDArray[np.int32]:
        """Rank 0 gives them, and all get them."""
        self.raise_failure()
        first = np.zeros(_MESSAGE, np.int32)
        if numbers is not None:
            first[0], first[1 : 1 + len(numbers)] = len(numbers), numbers[: _MESSAGE - 1]
        self._overwrite(first)
        if (count := int(first[0])) < _MESSAGE:
            return first[1 : 1 + count]
        whole = np.empty(count, np.int32) if numbers is None else numbers
        self._overwrite(whole)
        return whole

    def share(self, tensor: Any, stream: int) -> None:
        """Queues on a GPU's stream that its tensor is overwritten with rank 0's."""
        with _on_stream(tensor := torch.from_dlpack(tensor), stream):
            self._wait(self._gpus.broadcast(tensor, 0), on_gpu=True)

    def all_reduce(self, term: Any, out: Any, ordered: bool, stream: int = 0) -> None:
        """Sums f32 tensors, passed by DLPack. On a GPU it only queues that on the stream.

        A ring adds an element's terms in an order that depends on its place in the batch. With `ordered`
        the terms are gathered instead, in half as many hops, and added in the order of the ranks.
        """
        term, out = torch.from_dlpack(term), torch.from_dlpack(out)
        group, total = self._gpus if out.is_cuda else self._steps, _for_arithmetic(out)
        with _on_stream(out, stream):
            if ordered:
                terms = [torch.empty_like(term) for _ in range(self.place.size)]
                self._wait(group.allgather([terms], [term]), out.is_cuda)
                total[...] = _for_arithmetic(terms[0])
                for other in terms[1:]:
                    total += _for_arithmetic(other)
            else:
                total[...] = _for_arithmetic(term)
                self._wait(group.allreduce([out]), out.is_cuda)

    def fail(self, reason: str) -> None:
        """The others learn of it when the heartbeat stops."""
        if not self._failing.acquire(blocking=False):
            return
        self.failure = reason
        self._closing.set()
        _keep_forever((self._beats, self._steps))
        if self.board:
            self.board.abandon()
        if self._gpus:
            self._gpus.abort()
        self.on_failure(reason)

    def raise_failure(self) -> None:
        if self.failure:
            raise GenerationError(self.failure)

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._heart:
            self._heart.join()
        if self._gpus and not self.failure:
            self._gpus.shutdown()
        # This joins their threads, which abort the process if they free a tensor while Python exits.
        self._beats = self._steps = None

    def _overwrite(self, numbers: NDArray[np.int32]) -> None:
        """With rank 0's."""
        if not self.board:
            return self._wait(self._steps.broadcast(torch.from_numpy(numbers), 0))
        try:
            self.board.broadcast(numbers)
        except RuntimeError:
            self.raise_failure()
            raise

    def _gloo(self, name: str) -> Any:
        options, gloo = dist.ProcessGroupGloo._Options(), dist.ProcessGroupGloo
        options._timeout, options._threads = _MEETING, 1
        with ThreadPoolExecutor(1) as thread:
            options._devices = thread.submit(_devices, self.place).result()
        group = gloo(dist.PrefixStore(name, self._store), self.place.rank, self.place.size, options)
        group._set_default_timeout(_FOREVER)
        return group

    def _beat(self) -> None:
        """Ends with a last beat once all the ranks are closing, so that none takes that for a death."""
        while not self.failure:
            staying = torch.tensor([not self._closing.is_set()], dtype=torch.int32)
            work = self._beats.allreduce([staying])
            try:
                work.wait(_SILENCE)
            except RuntimeError:
                _keep_forever(work)
                self.fail(f"A rank has ended, or has been silent for {_SILENCE.seconds} s.")
            if not staying.item():
                return
            if self._closing.wait(_BEAT_SECONDS):
                time.sleep(0.01)

    def _wait(self, work: Any, on_gpu: bool = False) -> None:
        while not self.failure:
            try:
                work.wait() if on_gpu else work.wait(_GLANCE)
                return
            except RuntimeError:
                if on_gpu or (work.is_completed() and not _succeeded(work)):
                    self.fail("A rank has ended, or its connection has broken.")
        _keep_forever(work)
        self.raise_failure()


def _keep_forever(value: object) -> None:
    """Leaks an unfinished collective, which may end at any time, or its group, whose freeing waits for it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _succeeded(work: Any) -> bool:
    """A collective may have finished just after a wait gave up."""
    try:
        return bool(work.wait())
    except RuntimeError:
        return False


def _on_stream(tensor: torch.Tensor, stream: int) -> AbstractContextManager[Any]:
    """A collective starts after torch's current stream, and waiting for it holds up only that stream."""
    if not tensor.is_cuda:
        return nullcontext()
    cuda, device = torch.cuda, tensor.device
    return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))


def _for_arithmetic(tensor: torch.Tensor) -> Any:
    """Gives NumPy's view of a host tensor, since torch's threads would take the cores from TVM's."""
    return tensor if tensor.is_cuda else tensor.numpy()


def _devices(place: Place) -> list[Any]:
    """Each of Gloo's devices starts a thread, which takes this thread's scheduling policy.

    That thread spins while a socket's lock is held. If its waking preempted the holder, as it may under the
    usual policy, it would spin for a whole time slice, and an all-reduce would take four times as long.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    create = dist.ProcessGroupGloo.create_device
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [create(interface=each) for each in interfaces.split(",")]
    return [create(hostname=own_address(place))]


def _store(place: Place) -> Any:
    """A file needs no port. torch's TCP store listens on every interface."""
    if place.meeting:
        return dist.FileStore(place.meeting, -1)
    store, _, _ = next(dist.rendezvous("env://", timeout=_MEETING))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"tvmstack/{attempt}/{next(_generations)}", store)
