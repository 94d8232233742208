"""The kit's schedule of tasks and its verdict, with a stand-in for the work."""

import os
import time

import pytest

from benchmarks.gpu_kit import report
from benchmarks.gpu_kit.outcomes import Result, Skipped
from benchmarks.gpu_kit.tasks import Runner, Stage, Task
from tvm_stack.measure.worker import doing


class Work:
    def plain(self):
        return {"worker": os.getpid()}

    def crash(self):
        os.kill(os.getpid(), 11)

    def hang(self):
        time.sleep(600)

    def skip(self):
        raise Skipped("It does not apply.")

    def wait_for(self, path):
        while not path.exists():
            doing("waiting")
            time.sleep(0.01)

    def touch(self, path):
        path.touch()


def run(*stages):
    """Each stage is a weight and its tasks."""
    runner = Runner(time.monotonic() + 120, 60, [], lambda: None)
    runner.run([Stage(f"{__name__}:Work", (), tasks.copy, weight) for weight, tasks in stages])
    return runner.results


def test_a_crash_or_a_hang_costs_only_its_own_task():
    methods = {"a": "plain", "skip": "skip", "b": "plain", "crash": "crash", "c": "plain"}
    tasks = [Task(name, "check", method) for name, method in methods.items()]
    results = run((1, [*tasks, Task("hang", "check", "hang", patience=0.01), Task("d", "check", "plain")]))
    statuses = ["passed", "skipped", "passed", "crashed", "passed", "hung", "passed"]
    assert [result.status for result in results.values()] == statuses
    workers = [results[name].figures["worker"] for name in "abcd"]
    assert workers[0] == workers[1] and len(set(workers)) == 3


def test_a_busy_task_gives_way_to_the_next_stage_and_gets_the_time_that_is_left(tmp_path):
    first, second = (
        [Task(method, "check", method, (tmp_path / "file",))] for method in ("wait_for", "touch")
    )
    results = run((1, first), (49, second))
    assert [(name, x.status) for name, x in results.items()] == [("touch", "passed"), ("wait_for", "passed")]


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
