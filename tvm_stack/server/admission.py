"""The bounds on how much a server holds: sequences, requests and bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Scope

from tvm_stack.server.responses import StatusError

HELD_BYTES = 64 * 2**20  # the limit for all open requests: bodies, tokens and unread answers
FREE_BYTES = 2**13  # a request this small is never refused for memory; the count of connections bounds those
MEMORY_KEY = "tvmstack.memory"


class Admission:
    """Counts places, from before a request is parsed until the server is done with it.

    A request for more than a 64th of the places must leave an eighth of them free, unless it is alone. A few
    large requests therefore cannot keep the small ones out.

    Only the event loop takes places, so nothing comes between a check and the taking of a place.
    """

    def __init__(self, capacity: int, unit: str, always: int = 0) -> None:
        """A request may `always` take so many places, even past the capacity."""
        self.capacity = capacity
        self.taken = 0
        self._unit = unit
        self._always = always

    def check(self, places: int = 1, held: int = 0) -> None:
        """Refuse a request that would take so many places in all, of which it has `held`."""
        others = self.taken - held
        large = places > max(self.capacity // 64, 1)
        limit = self.capacity - self.capacity // 8 if large and others > self._always else self.capacity
        if places > max(held, self._always) and others + places > limit:
            raise StatusError(
                429,
                f"The server is busy: it holds {self.taken} {self._unit} of at most {self.capacity}, "
                f"and this request needs {places - held} more. Try again shortly.",
                code="queue_full",
            )

    @contextmanager
    def enter(self, places: int = 1) -> Iterator["Ticket"]:
        """Take places. Whatever the ticket still holds at the end comes back."""
        ticket = Ticket(self)
        ticket.resize(places)
        try:
            yield ticket
        finally:
            ticket.resize(0)


class Ticket:
    """One request's places."""

    def __init__(self, admission: Admission) -> None:
        self.places = 0
        self.admission = admission

    def resize(self, places: int) -> None:
        self.admission.check(places, self.places)
        self.count(places)

    def count(self, places: int) -> None:
        """Record what the request holds already, and so cannot be refused."""
        self.admission.taken += places - self.places
        self.places = places


def memory_of(scope: Scope) -> Ticket:
    """The bytes that a request holds. `Middleware` keeps this ticket until the whole answer is read."""
    ticket: Ticket = scope[MEMORY_KEY]
    return ticket
