"""The kit's schedule of tasks and its verdict, with a stand-in for the work."""

import os
import time

import pytest

from benchmarks.gpu_kit import report
from benchmarks.gpu_kit.outcomes import Result, Skipped
from benchmarks.gpu_kit.tasks import Runner, Stage, Task
from tvm_stack.measure.worker import doing


class Work:
    def do(self, what):
        if what == "crash":
            os.kill(os.getpid(), 11)
        if what == "hang":
            time.sleep(600)
        while what == "endless":
            doing(what)
            time.sleep(0.01)
        if what == "skip":
            raise Skipped("It does not apply.")
        return {"worker": os.getpid()}


def run(*stages, seconds=120, patience=60):
    runner = Runner(time.monotonic() + seconds, patience, [], lambda: None)
    lists = [[Task(name, "check", "do", (name,)) for name in names] for names in stages]
    runner.run([Stage(f"{__name__}:Work", (), tasks.copy, 1) for tasks in lists])
    return runner.results


def test_a_crash_or_a_hang_costs_only_its_own_task():
    results = run(["a", "skip", "b", "crash", "hang", "c"], patience=2)
    statuses = ["passed", "skipped", "passed", "crashed", "hung", "passed"]
    assert [result.status for result in results.values()] == statuses
    first, second, last = (results[name].figures["worker"] for name in "abc")
    assert first == second != last


def test_an_endless_task_gives_way_to_the_next_stage_and_is_not_blamed():
    start = time.monotonic()
    assert run(["endless", "a"], ["b"], seconds=4).keys() == {"b"}
    assert time.monotonic() - start < 6


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ([], "incomplete"),
        ([("check", "skipped")], "incomplete"),
        ([("check", "passed"), ("check", "unfinished")], "incomplete"),
        ([("check", "passed"), ("check", "killed")], "incomplete"),
        ([("check", "passed"), ("timing", "unfinished"), ("aside", "wrong")], "passed"),
        ([("check", "unfinished"), ("timing", "hung")], "failed"),
    ],
)
def test_the_verdict(results, verdict):
    card = Result("card", "check", "passed")
    assert report.verdict([card, *(Result("task", *each) for each in results)]) == verdict
