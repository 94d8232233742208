"""Runs a test's body in a process that has played devices, and fails it if validation says anything."""

import ast
import atexit
import ctypes
import functools
import importlib
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

from tests.backends.vulkan import shim, tools

_ROOT = Path(__file__).parents[3]
_END = "end of the body:"
_devices = []


@functools.cache
def runtime():
    from tvm_stack.backends.vulkan.module import runtime_library

    with mock.patch.dict(os.environ, tools.build_variables()):
        return runtime_library()


class Child:
    def __init__(self, environment):
        command = [sys.executable, "-m", "tests.backends.vulkan.child", runtime()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(command, cwd=_ROOT, env=environment, text=True, **pipes)

    def call(self, function, *arguments):
        """A module-level function, with literal arguments. Returns what was printed."""
        module = ".".join(Path(function.__code__.co_filename).relative_to(_ROOT).with_suffix("").parts)
        print(repr((module, function.__name__, arguments)), file=self._process.stdin, flush=True)
        printed = ""
        for line in self._process.stdout:
            printed += line
            if line.startswith(_END):
                break
        assert printed.endswith(f"{_END} passed\n"), printed
        assert not tools.complaints(printed), printed
        return printed

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """It must end cleanly, whatever its devices are doing."""
        try:
            printed, _ = self._process.communicate(timeout=120)
        finally:
            self._process.kill()
        assert (self._process.returncode, printed) == (0, "")


@functools.cache
def _shared():
    child = Child(shim.environment(*_devices))
    atexit.register(child.__exit__)
    return child


def on_devices(*devices):
    """The test gets the indices of devices of its own, in a process that such tests share."""

    def decorate(body):
        indices = range(len(_devices), len(_devices) + len(devices))
        _devices.extend(devices)

        def test():
            _shared().call(body, *indices)

        test.body = body
        return test

    return decorate


def _serve():
    from tvm_stack.runtime import loader
    from tvm_stack.runtime.vulkan import driver as vulkan

    loader.import_tvm()
    vulkan.load_runtime(Path(sys.argv[1]))
    for line in sys.stdin:
        module, name, arguments = ast.literal_eval(line)
        try:
            function = getattr(importlib.import_module(module), name)
            getattr(function, "body", function)(*arguments)
            outcome = "passed"
        except BaseException:  # pytest's failures are no Exceptions
            traceback.print_exc()
            outcome = "failed"
        ctypes.CDLL(None).fflush(None)
        print(f"\n{_END} {outcome}", flush=True)


if __name__ == "__main__":
    _serve()
