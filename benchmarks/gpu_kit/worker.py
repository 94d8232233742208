"""The process that uses the GPU, for the tasks of one stage."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from benchmarks.gpu_kit.card import CardTasks
from benchmarks.gpu_kit.conformance import run_tests
from benchmarks.gpu_kit.gpu import TooLarge, this_gpu
from benchmarks.gpu_kit.kernel_timing import KernelTasks
from benchmarks.gpu_kit.model_timing import ModelTasks
from benchmarks.gpu_kit.supervisor import READY, Result, take_stdout
from tvm_stack.errors import TvmStackError

Measure = Callable[[str], dict[str, Any]]
KINDS: dict[str, Callable[[], Measure]] = {"card": CardTasks, "kernels": KernelTasks, "model": ModelTasks}


def main() -> None:
    kind, tasks, send_line = sys.argv[2], msgspec.json.decode(sys.stdin.read()), take_stdout()

    def send(result: Result) -> None:
        send_line(msgspec.json.encode(result))

    if kind == "conformance":
        this_gpu()
        run_tests(tasks, lambda: send_line(READY), send)
    else:
        measure = KINDS[kind]()
        send_line(READY)
        for task in tasks:
            send(result := _attempt(measure, task))
            if result.status == "failed":  # after a fault, a driver refuses all further work of the process
                break
    os._exit(0)  # freeing each tensor would take time, or abort after a fault


def _attempt(measure: Measure, task: str) -> Result:
    started = time.monotonic()
    try:
        figures = measure(task)
    except TooLarge as error:
        return Result(task, "skipped", detail=str(error))
    except TvmStackError as error:
        return Result(task, "failed", detail=str(error))
    except Exception as error:
        return Result(task, "failed", detail=f"{error}\n{traceback.format_exc()}"[:4000])
    return Result(task, "passed", round(time.monotonic() - started, 2), figures=figures)
