"""When the engine's events reach the event loop, on a loop whose clock the test moves."""

import pytest

from tvm_stack.engine.request import Delta
from tvm_stack.errors import GenerationError
from tvm_stack.server.generation.relay import Relay


class Loop:
    def __init__(self):
        self.now, self.calls, self.wakings = 0.0, [], 0

    def time(self):
        return self.now / 1000

    def call_soon_threadsafe(self, *call):
        self.call_later(0, *call)

    def call_later(self, seconds, *call):
        self.calls.append((self.now + 1000 * seconds, call))
        return call

    def run_until(self, end):
        while self.calls and (first := min(self.calls, key=lambda each: each[0]))[0] <= end:
            self.calls.remove(first)
            self.now, (function, *arguments) = first
            self.wakings += 1
            function(*arguments)
        self.now = end


def relayed(gathers, step, last):
    """The ms for which each of 100 events waited, and how often the loop woke."""
    relay, loop, arrivals = Relay(gathers), Loop(), []
    events = [*(Delta("a", count, None) for count in range(1, 100)), last]
    for index, event in enumerate(events):
        loop.run_until(index * step)
        relay.post(loop, lambda event: arrivals.append((event, loop.now)), event)
    loop.run_until(10**6)
    assert [event for event, _ in arrivals] == events and not loop.calls
    return [time - index * step for index, (_, time) in enumerate(arrivals)], loop.wakings


@pytest.mark.parametrize("last", [Delta("", 100, object()), GenerationError("no"), Delta("new", 1, None)])
def test_quick_tokens_go_together_but_no_beginning_or_end_waits(last):
    waits, wakings = relayed(True, 3, last)
    assert waits[0] == waits[-1] == 0 and max(waits) <= 25 and wakings < 20


def test_tokens_before_a_pause_are_not_held_back():
    assert max(relayed(True, 3, Delta("a", 100, None))[0]) <= 25


@pytest.mark.parametrize(("gathers", "step"), [(True, 20), (False, 3)])
def test_slow_tokens_and_those_of_a_gpu_never_wait(gathers, step):
    assert relayed(gathers, step, Delta("a", 100, None)) == ([0] * 100, 100)
