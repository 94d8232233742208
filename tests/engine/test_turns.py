"""Models' threads on one device, by a clock that only their steps move."""

import threading
from types import SimpleNamespace

import pytest

from tests.engine.fakes import PATIENCE, wait_until
from tests.server import tensor_fakes
from tvm_stack.engine import turns
from tvm_stack.engine.device_thread import DeviceThread
from tvm_stack.engine.tensor import loop


class Stepper(DeviceThread):
    """A message is a number of steps to run."""

    def __init__(self, world, seconds):
        super().__init__()
        self.turn, self.world, self.seconds, self.left = turns.SharedTurn(world.device), world, seconds, 0
        self._thread.start()

    def _accept(self, steps):
        self.left += steps

    def _work(self):
        if not self.left:
            self._wait()
            return
        assert self.world.device.holder is self.turn and self.world.open.wait(PATIENCE)
        self.world.now += self.seconds
        self.world.steps.append(self)
        self.world.after_step()
        self.left -= 1

    def _shut_down(self, reason, cause):
        pass


@pytest.fixture
def world(monkeypatch):
    entered = []
    world = SimpleNamespace(
        now=0.0, steps=[], open=threading.Event(), after_step=lambda: None, entered=entered
    )
    world.device = turns.SharedDevice(lambda: entered.append(threading.current_thread()))
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: world.now))
    return world


def start(world, *jobs):
    """All have asked for the device before the first step ends."""
    world.open.clear()
    for model, steps in jobs:
        model._post(steps)
    wait_until(lambda: world.device.holder and len(world.device.waiting) == len(jobs) - 1)
    world.open.set()


def test_busy_models_get_equal_time_whatever_they_had_before(world):
    quick, middling, slow = models = [Stepper(world, seconds) for seconds in (0.001, 0.01, 0.1)]
    world.open.set()
    quick._post(5000)
    wait_until(lambda: len(world.steps) == 5000 and not world.device.holder)
    world.steps.clear()
    start(world, (quick, 2000), (middling, 200), (slow, 20))
    wait_until(lambda: len(world.steps) == 2220)
    used = dict.fromkeys(models, 0.0)
    for model in world.steps:
        used[model] += model.seconds
        assert max(used.values()) - min(used.values()) < slow.seconds + 0.03
    assert len(world.entered) == len(set(world.entered)) == 3 and quick.turn.is_contested
    for model in models:
        model.close()


def test_a_model_that_fails_or_is_closed_by_another_leaves_the_device(world):
    failing, closed, last = (Stepper(world, 0.1) for _ in range(3))

    def after_step():
        if world.steps[-1] is failing:
            closed.close()  # as a finalizer may, on this thread
            raise RuntimeError("lost")

    world.after_step = after_step
    start(world, (failing, 1), (closed, 10**6), (last, 5))
    wait_until(lambda: world.steps.count(last) == 5 and not closed._thread.is_alive())
    assert "lost" in failing.stopped and last.stopped is None
    last.close()


def test_a_tensor_step_pauses_only_if_it_is_long_or_another_model_is_about(world, monkeypatch):
    monkeypatch.setattr(
        loop, "time", SimpleNamespace(perf_counter=lambda: world.now, monotonic=lambda: world.now)
    )

    def lookup(x, ids):
        world.now += 0.1 * len(x)
        return tensor_fakes.lookup(x, ids)

    def pauses(rows):
        model.run(tensor_fakes.sample(0, rows))
        return step.pauses[-1] is not None

    model, step = tensor_fakes.make_model(function=lookup)
    with model:
        assert not pauses(8)
        model._engine.turn, other = turns.SharedTurn(world.device), Stepper(world, 0.01)
        wait_until(lambda: other.turn._left >= 0)
        world.now += 10
        assert [pauses(rows) for rows in (1, 8, 1)] == [False, True, False]
        world.open.set()
        other._post(1)
        wait_until(lambda: world.steps and not world.device.holder)
        assert pauses(1)
        other.close()
