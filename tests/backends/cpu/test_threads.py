"""The thread pool in a CPU library."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import tirx

from tests.kernels.harness import VARIANTS, backend
from tvm_stack.compiler.functions import compile_functions
from tvm_stack.kernels.builder import Builder
from tvm_stack.runtime import threads
from tvm_stack.runtime.code import load_file
from tvm_stack.runtime.threads import start_workers


def counting():
    b = Builder()
    n = b.dim("n")
    counts = b.param("counts", (n,), "int32")
    for task in b.parallel(n):
        counts[task] = counts[task] + 1
    return b.finish()


def meeting():
    """Each task sleeps, and notes its thread. The one named `bad` fails."""
    b = Builder()
    n, bad = b.dim("n"), b.scalar("bad")
    seen = b.param("seen", (n,), "int64")
    for task in b.parallel(n):
        b.call(tirx.call_extern("int32", "usleep", tirx.const(2000, "int32")))
        seen[task] = tirx.call_extern("int64", "pthread_self")
        b.emit(tirx.AssertStmt(task != bad, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm("a bad task")]))
    return b.finish()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("threads") / "loops.so"
    compile_functions(backend(VARIANTS[0]), {"count": counting(), "meet": meeting()}, path)
    return load_file(str(path))


def on_threads(count, work):
    with ThreadPoolExecutor(1, initializer=start_workers, initargs=(count,)) as thread:
        return thread.submit(work).result()


def count_once(library, sizes=(0, 1, 2, 5, 31, 33, 513, 100_003)):
    for size in sizes:
        counts = tvm.runtime.tensor(np.zeros(size, np.int32))
        for _ in range(200):
            library["count"](counts)
        np.testing.assert_array_equal(counts.numpy(), 200)


def threads_seen(library, bad=-1):
    seen = tvm.runtime.tensor(np.zeros(24, np.int64))
    library["meet"](bad, seen)
    return set(seen.numpy())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_task_runs_once(library, count):
    on_threads(count, lambda: count_once(library))


def test_a_call_tells_how_many_tasks_it_offered(library):
    offered = [threads.tasks_offered(partial(count_once, library, sizes)) for sizes in ([9, 70, 3], [5], [])]
    assert offered == [70, 5, None]


def test_callers_side_by_side_keep_their_own_tasks(library):
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda count: on_threads(count, lambda: count_once(library)), (2, 3, 4)))


def test_a_loop_does_not_wait_for_workers_that_never_run(library, monkeypatch):
    def work():
        monkeypatch.setattr(threads.threading.Thread, "start", lambda _: None)
        start_workers(4)
        count_once(library)
        assert threads_seen(library) == {threading.get_ident()}

    on_threads(1, work)


def test_sleeping_workers_wake_and_end_with_their_caller(library):
    before = set(threading.enumerate())

    def work():
        time.sleep(0.02)
        workers = {each.ident for each in set(threading.enumerate()) - before}
        assert len(workers) == 3
        eventually(lambda: threads_seen(library) == workers)

    on_threads(3, work)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_an_error_on_any_thread_reaches_the_caller(library):
    def work():
        for bad in (0, 8, 16, 23):
            with pytest.raises(ValueError, match="a bad task"):
                threads_seen(library, bad)
        count_once(library, [33])

    on_threads(3, work)
