"""Starting the replicas and the router, keeping them going, and stopping them."""

import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

from tvm_stack.errors import TvmStackError
from tvm_stack.fleet.child import say
from tvm_stack.fleet.replica import Replica
from tvm_stack.fleet.router import Router
from tvm_stack.server.listen import bind
from tvm_stack.server.settings import ServerSettings

_TICK = 0.05  # seconds
_AUDIT_EVERY = 1.0
_ROUTER_START = 60.0
_LAST_WORDS = 3.0  # for the errors that end answers to reach their clients
_HOPELESS = 5  # failed starts in a row, of every replica


@dataclass(frozen=True)
class Launch:
    label: str
    arguments: Sequence[str]  # of `tvmstack serve`, but for its address
    environment: Mapping[str, str]


class Supervisor:
    def __init__(self, replicas: Sequence[Replica], router: Router, drain_timeout: float) -> None:
        self.replicas = replicas
        self._router = router
        self._drain_timeout = drain_timeout
        self._deadline: float | None = None
        self._listed = {replica.url for replica in replicas}  # as the router should have them
        self._audit_at = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the open requests at once."""
        self._deadline = time.monotonic() + (self._drain_timeout if self._deadline is None else 0)

    def run(self) -> None:
        """Until a drain has ended."""
        while self._deadline is None:
            if not self._router.child.alive and self._deadline is None:
                raise TvmStackError(f"The router has stopped. {self._router.child.ending()}")
            for replica in self.replicas:
                replica.tend()
            if all(replica.failed_starts >= _HOPELESS for replica in self.replicas):
                raise TvmStackError("No replica can be started again; their errors are above.")
            self._update_router()
            time.sleep(_TICK)
        self._drain()

    def _update_router(self) -> None:
        """The last replicas stay on its list while they are down: with none, it would call itself healthy."""
        wanted = {replica.url for replica in self.replicas if replica.ready} or self._listed
        if wanted == self._listed and time.monotonic() < self._audit_at:
            return
        if (found := self._router.replicas()) is None:
            return
        if found - {replica.url for replica in self.replicas}:
            say("Warning: a client has added a worker to the router. It is being removed.")
        for replica in self.replicas:
            if replica.ready and replica.url not in found:
                self._router.add(replica.url)
        for url in found - wanted:
            self._router.remove(url)
        self._listed, self._audit_at = wanted, time.monotonic() + _AUDIT_EVERY

    def _drain(self) -> None:
        """The router goes first, so that whatever it has accepted still finds a replica."""
        router, replicas = self._router.child, [replica.child for replica in self.replicas]
        router.process.terminate()
        while router.alive and time.monotonic() < (self._deadline or 0):
            time.sleep(_TICK)
        for child in replicas:  # two kinds of signal, as two of a kind may arrive as one
            child.process.send_signal(signal.SIGTERM)
            child.process.send_signal(signal.SIGINT)
        end = time.monotonic() + _LAST_WORDS
        while any(child.alive for child in (router, *replicas)) and time.monotonic() < end:
            time.sleep(_TICK)


@contextmanager
def started(
    launches: Sequence[Launch], public: socket.socket, settings: ServerSettings
) -> Iterator[Supervisor]:
    """Gives a fleet that answers, and leaves no process behind."""
    with ExitStack() as stack:
        replicas: list[Replica] = []
        for launch in launches:
            place = stack.enter_context(bind("127.0.0.1", 0))
            replicas.append(Replica(launch.label, place, launch.arguments, launch.environment))
            stack.callback(lambda replica: replica.child.kill(), replicas[-1])
        while not all(replica.ready for replica in replicas):
            time.sleep(_TICK)
            for replica in replicas:
                if not replica.child.alive:
                    raise TvmStackError(f"{replica.label} cannot start. {replica.child.ending()}")
                replica.look()

        urls, metrics = [replica.url for replica in replicas], stack.enter_context(bind("127.0.0.1", 0))
        router = Router(public, metrics, urls, settings)
        stack.callback(router.child.kill)
        # This also has it learn the key now. Asked while no replica answers, it would refuse that for good.
        end = time.monotonic() + _ROUTER_START
        while router.replicas() != set(urls):
            if not router.child.alive:
                raise TvmStackError(f"The router cannot start. {router.child.ending()}")
            if time.monotonic() > end:
                raise TvmStackError(f"The router did not answer within {_ROUTER_START:g} seconds.")
            time.sleep(_TICK)
        say("The router's metrics are on {}:{}.".format(*metrics.getsockname()))
        yield Supervisor(replicas, router, settings.drain_timeout)
