"""Runs functions on lavapipe, in a process of its own and under the validation layers."""

import atexit
import functools
import itertools
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import numpy as np

from tests.backends.vulkan import tools
from tests.quick_loads import skip_first_loads
from tvm_stack.formats import ArrayType
from tvm_stack.runtime import loader
from tvm_stack.runtime.vulkan import driver as vulkan

_tensors, _handles = {}, itertools.count()


@functools.cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="lavapipe-"))
    atexit.register(shutil.rmtree, folder)
    return folder


def environment(width=8, optimize=False):
    """Subgroups are as wide as Mesa's vectors. LLVM splits those that the processor lacks."""
    return tools.environment(optimize=optimize) | {"LP_NATIVE_VECTOR_WIDTH": str(32 * width)}


@functools.cache
def _worker(width, optimize):
    log = scratch() / f"stderr-{width}-{optimize}"
    log.write_text("")
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (log,))
    with mock.patch.dict(os.environ, environment(width, optimize)):
        pool.submit(int).result()
    return pool, log


def on_lavapipe(function, *arguments, width=8, optimize=False):
    """Calls a module-level function, and fails if the layers report anything."""
    pool, log = _worker(width, optimize)
    start = log.stat().st_size
    try:
        result = pool.submit(_call, function, arguments).result()
    except BrokenProcessPool:
        _worker.cache_clear()  # so that a crash fails only its own test
        raise
    finally:
        printed = log.read_bytes()[start:].decode(errors="replace")
        print(printed, end="")
    assert not tools.complaints(printed)
    return result


# The rest runs in that process.


def _start(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    loader.import_tvm()
    skip_first_loads()


def _call(function, arguments):
    try:
        result = function(*arguments)
    except Exception as error:  # TVM's errors cannot be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
    assert "libVkLayer_khronos_validation" in Path("/proc/self/maps").read_text()
    return result


class Resident(int):
    """Stands for a tensor that stays on the device between calls."""


@functools.cache
def _device(runtime):
    import tvm

    vulkan.load_runtime(runtime)
    return tvm.vulkan()


@functools.cache
def _module(library):
    import tvm

    return tvm.runtime.load_module(str(library))


def _upload(value, device):
    import tvm

    if isinstance(value, int):
        return _tensors[value] if isinstance(value, Resident) else value
    if isinstance(value, ArrayType):  # unwritten memory, as NaN or -1
        value = np.empty(value.shape, value.dtype)
        value.view(np.uint8).fill(255)
    return tvm.runtime.tensor(value, device)


def keep(runtime, rows):
    handle = Resident(next(_handles))
    _tensors[handle] = _upload(rows, _device(runtime))
    return handle


def keep_largest(runtime, width, dtype):
    """As many unwritten rows as a buffer may have, and their count."""
    import tvm

    count = vulkan.card(0).largest_buffer // (width * np.dtype(dtype).itemsize)
    handle = Resident(next(_handles))
    _tensors[handle] = tvm.runtime.empty((count, width), dtype, _device(runtime))
    return handle, count


def release(handle):
    del _tensors[handle]


def run_kernel(runtime, library, arguments):
    """The library's function `kernel`. Returns its last argument."""
    device = _device(runtime)
    tensors = [_upload(x, device) for x in arguments]
    _module(library)["kernel"](*tensors)
    return tensors[-1].numpy()


def run_function(runtime, library, name, inputs):
    """A Relax function."""
    from tvm.runtime.vm import VirtualMachine

    device = _device(runtime)
    vm = VirtualMachine(_module(library), device, memory_cfg="naive")
    return vm[name](*(_upload(x, device) for x in inputs)).numpy()
