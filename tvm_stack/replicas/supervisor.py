"""Starting the replicas and the router, keeping them going, and stopping them."""

import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

from tvm_stack.errors import TvmStackError
from tvm_stack.replicas.replica import Replica
from tvm_stack.replicas.router import start_router
from tvm_stack.replicas.service import Service, ask
from tvm_stack.server.access_log import AccessLog
from tvm_stack.server.listen import bind

_TICK = 0.05  # seconds
_ROUTER_START = 60.0
_LAST_WORDS = 3.0  # for the ends of answers to reach their clients
_HOPELESS = 5  # failed starts in a row, of every replica


@dataclass(frozen=True)
class Launch:
    label: str
    arguments: Sequence[str]  # those of `tvmstack serve`, without its address
    environment: Mapping[str, str]


class Supervisor:
    def __init__(self, replicas: Sequence[Replica], router: Service, drain_timeout: float) -> None:
        self.replicas = replicas
        self._router = router
        self._drain_timeout = drain_timeout
        self._deadline: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the open requests at once."""
        self._deadline = time.monotonic() + (self._drain_timeout if self._deadline is None else 0)

    def run(self) -> None:
        """Runs until a drain has ended."""
        while self._deadline is None:
            if not self._router.alive and self._deadline is None:
                raise TvmStackError(f"The router has stopped. {self._router.last_words()}")
            for replica in self.replicas:
                replica.tend()
            if all(replica.failed_starts >= _HOPELESS for replica in self.replicas):
                raise TvmStackError("No replica can be started again; their errors are above.")
            time.sleep(_TICK)
        self._drain()

    def _drain(self) -> None:
        """The router's own end tells little, as a client's idle connection can keep it running."""
        replicas = [replica.child for replica in self.replicas]
        self._router.send_signal(signal.SIGUSR1)  # it closes the port, and passes on open answers
        for child in replicas:
            child.terminate()
        while any(child.alive for child in replicas) and time.monotonic() < (self._deadline or 0):
            time.sleep(_TICK)
        for child in replicas:  # another kind of signal, as two of a kind may arrive as one
            child.send_signal(signal.SIGINT)
        end = time.monotonic() + _LAST_WORDS
        while any(child.alive for child in (self._router, *replicas)) and time.monotonic() < end:
            time.sleep(_TICK)


@contextmanager
def started(
    launches: Sequence[Launch], public: socket.socket, drain_timeout: float, log: AccessLog | None
) -> Iterator[Supervisor]:
    """Gives a fleet that answers, and leaves no process behind."""
    with ExitStack() as stack:
        replicas: list[Replica] = []
        for launch in launches:
            place = stack.enter_context(bind("127.0.0.1", 0))
            replicas.append(Replica(launch.label, place, launch.arguments, launch.environment))
            stack.callback(lambda replica: replica.child.end(), replicas[-1])
        while not all(replica.ready for replica in replicas):
            time.sleep(_TICK)
            for replica in replicas:
                if not replica.child.alive:
                    raise TvmStackError(f"{replica.label} cannot start. {replica.child.last_words()}")
                replica.look()

        address = public.getsockname()[:2]
        router = start_router(public, [replica.address for replica in replicas], log)
        stack.callback(router.end)
        end = time.monotonic() + _ROUTER_START
        while ask(address, "/health", None)[0] != 200:
            if not router.alive:
                raise TvmStackError(
                    f"The router cannot start. {router.last_words()} It needs HAProxy 2.4 or later."
                )
            if time.monotonic() > end:
                raise TvmStackError(f"The router did not answer within {_ROUTER_START:g} seconds.")
            time.sleep(_TICK)
        yield Supervisor(replicas, router, drain_timeout)
