"""Where a request's recurrent state is cached, so that a later one can go on from there.

A state is too large to keep for each page, so these places are chosen:

- near the end of the prompt, for another choice, or for a next turn whose template rewrites the answer;
- the last whole page of the answer, for a next turn that repeats it;
- where the prompt leaves an earlier text, since a third is likely to leave it there too;
- in slots that are spare, where a shared system prompt may end.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.slots import Slots
from tvm_stack.runtime.batch import PageGroup

_REWRITTEN = 8  # tokens at a prompt's end that a template may write otherwise in the next turn
_LADDER = (4, 8, 12, *(16 << power for power in range(12)))  # pages


@dataclass
class _Places:
    """One request's snapshots, each as a count of pages."""

    firm: set[int]
    spare: set[int]
    published: int  # none up to here is still to be cached
    answer: int = 0  # the answer's latest, which the next one replaces


class Snapshots:
    """Gives the running requests their slots."""

    def __init__(self, group: PageGroup, page_size: int) -> None:
        self.slots, self._size = Slots(group, page_size), page_size
        self._places: dict[Request, _Places] = {}
        self._coming: set[bytes] = set()  # the keys of the snapshots that the step being planned writes

    def next_step(self, running: list[Request]) -> None:
        """Sequences run side by side, so a snapshot is shared only from the step after its own."""
        self._coming.clear()
        for request in running:
            self._settle(request)

    def start(self, request: Request, cached_pages: Callable[[int], int], most: int) -> int | None:
        """Gives it slots, and the count of pages that it can skip. None if it must wait for the next step.

        `cached_pages` gives the longest prefix, up to so many pages, that attention has cached.
        """
        chain, size = request.chain, self._size
        assert chain
        count, known = 0, cached_pages(most)
        for pages in range(known, 0, -1):
            key = chain.key(pages - 1)
            if (key in self._coming or self.slots.has(key)) and cached_pages(pages) == pages:
                if key in self._coming:
                    return None
                count = pages
                break
        if (trail := self.slots.start(chain, count)) is None:
            return None
        last = (len(request.prompt) - _REWRITTEN) // size
        firm = {last, known} if known < last else {last}
        spare = {pages for pages in (*_LADDER, request.first_turn() // size) if known < pages < last}
        request.trail, self._places[request] = trail, _Places(firm, spare, count)
        return count

    def take(self, request: Request, start: int, end: int) -> None:
        """Asks for the snapshots that are due as it computes from position `start` to `end`."""
        places, size, chain = self._places[request], self._size, request.chain
        assert request.trail and chain
        self.slots.set_aside(request.trail, start, request.guesses)
        if request.guesses:  # its token ends a page only if so many of them are right
            if start // size < (end + len(request.guesses)) // size:
                self.slots.keep(request.trail, [end])
            return
        due = range(start // size + 1, min(end, chain.regime) // size + 1)
        # Of a long answer that is computed again, only the end is of use.
        answer = max(len(request.tokens) // size, (len(request.prompt) - 1) // size + 1)
        for spare in (False, True):
            for pages in due:
                wanted = pages in places.spare if spare else pages in places.firm or pages >= answer
                known = pages * size <= chain.end
                if not wanted or (known and self.slots.has(chain.key(pages - 1))):
                    continue
                if self.slots.keep(request.trail, [pages * size], spare) and known:
                    self._coming.add(chain.key(pages - 1))

    def finish(self, request: Request) -> None:
        if request.trail:
            self._settle(request)
            self.slots.finish(request.trail)
            del self._places[request]
            request.trail = None

    def _settle(self, request: Request) -> None:
        trail, chain, places, size = request.trail, request.chain, self._places[request], self._size
        assert trail and chain
        self.slots.judge(trail, request.tokens)
        end = min(request.computed, chain.end)
        for length, slot in sorted(trail.states.items()):
            pages = length // size
            if length % size or length > end or slot == trail.own or pages <= places.published:
                continue
            self.slots.publish(slot, chain.key(pages - 1), spare=pages in places.spare)
            places.published = pages
            if length >= len(request.prompt):
                if places.answer:
                    self.slots.forget(chain.key(places.answer - 1))
                places.answer = pages
        self.slots.settle(trail, request.computed, len(request.guesses))
