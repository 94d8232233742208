import os
import sys
import time
from pathlib import Path

import pytest
from benchmarks.gpu_kit.supervisor import Supervisor

WORKER = """
import json, os, sys, time
from benchmarks.gpu_kit.supervisor import READY, take_stdout
send = take_stdout()
send(READY)
for task in json.load(sys.stdin):
    print("working on", task, flush=True)
    if task == "crash":
        os.kill(os.getpid(), 11)
    if task == "hang":
        time.sleep(600)
    send(json.dumps({"name": task, "status": "passed", "figures": {"worker": os.getpid()}}).encode())
    if task == "leave":
        break
"""


def run(folder, tasks, worker=WORKER, patience=60, seconds=120):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    supervisor = Supervisor([sys.executable, "-c", worker], environment, folder, patience)
    return {result.name: result for result in supervisor.run(tasks, time.monotonic() + seconds)}


def test_a_crash_or_a_hang_costs_only_its_own_task(tmp_path):
    results = run(tmp_path, ["a", "crash", "b", "hang", "c", "leave", "d"], patience=3)
    statuses = ["passed", "crashed", "passed", "hung", "passed", "passed", "passed"]
    assert [result.status for result in results.values()] == statuses
    assert "status -11" in results["crash"].detail and "working on crash" in results["crash"].detail
    workers = [results[task].figures["worker"] for task in ("a", "b", "c", "leave", "d")]
    assert workers[2] == workers[3] and len(set(workers)) == 4
    with pytest.raises(ProcessLookupError):  # the one that hung
        os.kill(workers[1], 0)


def test_a_worker_that_cannot_start_fails_all_its_tasks(tmp_path):
    results = run(tmp_path, ["a", "b"], "import absent_module")
    assert [result.status for result in results.values()] == ["crashed"] * 2
    assert "absent_module" in results["b"].detail


def test_the_deadline_blames_no_task(tmp_path):
    assert run(tmp_path, ["hang", "a"], seconds=0.5) == {}
