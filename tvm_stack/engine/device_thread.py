"""The one thread that calls a loaded model, from its start to the failing of what is left at its end."""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from tvm_stack.engine.turns import Turn
from tvm_stack.errors import GenerationError

_Message = TypeVar("_Message")


class DeviceThread(ABC, Generic[_Message]):
    """Runs steps while there is work, and sleeps otherwise. Any thread may call its public methods.

    A subclass has the batching policy, and starts `_thread` once it is ready.
    """

    def __init__(self) -> None:
        self.stopped: str | None = None  # why it can no longer answer
        self.turn = Turn()  # held whenever the thread is awake; loading replaces it if the device is shared
        # None only wakes the thread. Its `put` is safe in a finalizer.
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._posting = threading.Lock()  # keeps a message from arriving after the last look at the inbox
        # A daemon, or the interpreter would wait for it before running the exit hook that closes it.
        self._thread = threading.Thread(target=self._run, name="tvmstack-engine", daemon=True)

    def close(self) -> None:
        """Wait for the step in progress, and fail all other work."""
        self._stop("The model has been closed. Load it again to use it.")
        if not self._is_stepping() and not self.turn.blocks_on_caller:
            self._thread.join()

    def _is_stepping(self) -> bool:
        """Whether the calling thread runs steps, as that of a finalizer or a signal handler may."""
        return threading.current_thread() is self._thread

    @abstractmethod
    def _accept(self, message: _Message) -> None:
        """Take in a message from the inbox."""

    @abstractmethod
    def _work(self) -> None:
        """Run a step, or `_wait` if none is due. An error stops the thread."""

    @abstractmethod
    def _shut_down(self, reason: str, cause: BaseException | None) -> None:
        """Fail all that was accepted, and close the runner."""

    def _post(self, message: _Message) -> None:
        with self._posting:
            if self.stopped is not None:
                raise GenerationError(self.stopped)
            self._inbox.put(message)

    def _wait(self, seconds: float | None = None) -> None:
        """Sleep until one message has been accepted, the time is over, or the thread must stop."""
        message = None
        self.turn.leave()
        with suppress(Empty):
            message = self._inbox.get(timeout=seconds) if self.stopped is None else None
        self.turn.offer()
        if message is not None:
            self._accept(message)

    def _stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        self._inbox.put(None)

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):  # only what has come so far, so that a flood holds up no step
            if (message := self._inbox.get()) is not None:
                self._accept(message)

    def _run(self) -> None:
        cause = None
        try:
            while self.stopped is None:
                self.turn.offer()
                self._read_inbox()
                self._work()
        except BaseException as error:  # whatever it was, nobody may be left waiting
            cause = error
            self._stop(f"The engine has stopped after an error: {error!r}. Load the model again.")
        with self._posting:
            self._read_inbox()
        try:
            self._shut_down(str(self.stopped), cause)
        finally:
            self.turn.leave()


def failure(
    message: str, cause: BaseException | None, kind: type[GenerationError] = GenerationError
) -> GenerationError:
    """Each request needs an error of its own, as each is raised in its own thread."""
    error = kind(message)
    error.__cause__ = cause
    return error
