"""The slots of recurrent state: which sequence holds each, and which are snapshots of a known prefix."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_stack.engine.scheduling.pages import PageAllocator, PrefixChain
from tvm_stack.ops import NO_SLOT
from tvm_stack.runtime.batch import Batch, PageGroup


@dataclass
class Trail:
    """One sequence's slots."""

    own: int  # each step overwrites this one, and it is never shared
    # Slots by the count of tokens whose state they hold, or will hold after the step that is planned.
    states: dict[int, int] = field(default_factory=dict)
    # For a step behind unjudged guesses: where it starts if all are wrong, those guesses, and their slots.
    # Until they are judged, that step's own states are counted as if all were wrong.
    unjudged: tuple[int, list[int], list[int]] | None = None


class Slots(PageAllocator):
    """A recurrence cannot be undone, so a state that may be wanted again is written to a slot of its own.

    That serves each guessed token, and each snapshot. A snapshot is taken at the end of a page, and is cached
    under that page's key. A step copies nothing: a sequence reads one slot, and writes others.
    """

    def __init__(self, group: PageGroup, page_size: int) -> None:
        super().__init__(group.pages, group.cache_pages)
        self._size = page_size
        self._spare: dict[bytes, None] = {}  # the keys of snapshots that may be of no use, oldest first

    @property
    def most_idle(self) -> int:
        """Each running sequence leaves snapshots behind, which must not crowd out all the older ones."""
        return super().most_idle + self.used

    def publish(self, page: int, key: bytes, spare: bool = False) -> None:
        """A `spare` snapshot is evicted before all others, until it has been used."""
        if spare and not self.has(key):
            self._spare[key] = None
        super().publish(page, key)

    def share(self, key: bytes) -> int:
        self._spare.pop(key, None)
        return super().share(key)

    def forget(self, key: bytes) -> None:
        self._spare.pop(key, None)
        super().forget(key)

    def clear_cache(self) -> None:
        self._spare.clear()
        super().clear_cache()

    def _spare_victim(self) -> int | None:
        return next((self._cache[key] for key in self._spare if self._cache[key] in self._idle), None)

    def _victim(self) -> int:
        return super()._victim() if (slot := self._spare_victim()) is None else slot

    def start(self, chain: PrefixChain | None = None, pages: int = 0) -> Trail | None:
        """Starts a sequence, after the snapshot of so many pages if any. None if no slot is free."""
        states = {pages * self._size: self.share(chain.key(pages - 1))} if chain and pages else {}
        if not self.available:
            self.release(list(states.values()))
            return None
        return Trail(self.allocate(1)[0], states)

    def keep(self, trail: Trail, lengths: Iterable[int], spare: bool = False) -> int:
        """Takes slots for the states after these lengths while there are any, and gives their count.

        With `spare`, it evicts only spare snapshots.
        """
        count = 0
        for length in lengths:
            if not self.available or (spare and not self._has_empty and self._spare_victim() is None):
                break
            (trail.states[length],) = self.allocate(1)
            count += 1
        return count

    def keep_guesses(self, trail: Trail, lengths: range) -> int:
        """A snapshot saves far more than a guess does, so they evict none once half the slots are in use."""
        count = self.keep(trail, lengths[: max(self.num_pages // 2 - self.used, 0)])
        return count + self.keep(trail, lengths[count:], spare=True)

    def plan(self, trail: Trail, start: int, sure: int, end: int) -> tuple[int, list[int]]:
        """Gives a run's source, and each token's slot. Tokens from `sure` on are guesses that have slots."""
        states, slots = trail.states, list[int]()
        states.setdefault(sure, trail.own)
        for length in sorted(length for length in states if start < length <= end):
            slots += [states[length]] * (length - start - len(slots))
        return states[start] if start else NO_SLOT, slots

    def set_aside(self, trail: Trail, start: int, guesses: Sequence[int]) -> None:
        """Before a run is planned behind an unread step. The device chooses its source among those slots."""
        if later := sorted(length for length in trail.states if length > start):
            trail.unjudged = start, list(guesses), [trail.states.pop(length) for length in later]

    def judge(self, trail: Trail, tokens: Sequence[int]) -> None:
        """Takes back the states of the guesses that came true, and moves those of the next step past them."""
        if trail.unjudged:
            (start, guesses, slots), trail.unjudged = trail.unjudged, None
            right = sum(itertools.takewhile(bool, map(operator.eq, guesses, tokens[start:])))
            trail.states = {end + right * (end > start): slot for end, slot in trail.states.items()}
            trail.states.update(enumerate(slots[:right], start + 1))
            self.release(slots[right:])

    def settle(self, trail: Trail, computed: int, guesses: int = 0) -> None:
        """After a step, holds only the states that the sequence may go on from."""
        for length in [length for length in trail.states if not computed <= length <= computed + guesses]:
            if (slot := trail.states.pop(length)) != trail.own:
                self.release([slot])

    def finish(self, trail: Trail) -> None:
        self.settle(trail, -1)
        self.release([trail.own])


def with_slots(batch: Batch, runs: Sequence[tuple[int, list[int]]]) -> Batch:
    """Adds what `Slots.plan` gave for each of its sequences."""
    sources, slots = [source for source, _ in runs], [slot for _, own in runs for slot in own]
    return replace(batch, sources=np.array(sources, np.int32), slots=np.array(slots, np.int32))
