"""What runs inside the emulator's process."""

import ctypes
import functools
import itertools
import os

import numpy as np

from tools.emulator.inherited import CudaTranslator
from tools.emulator.toolchain import CUDART, DRIVER, build_kernels
from tvm_stack.runtime import loader
from tvm_stack.runtime.cuda import driver as cuda

_state = {}
_handles = itertools.count()
_tensors = {}


def install(folder):
    """Once loaded, the stand-ins answer to their sonames, ahead of any real driver."""

    def translate(image, text, capacity):
        return reply(text, capacity, build_kernels, fatbin_at(image), folder)

    driver, cudart = ctypes.CDLL(folder / DRIVER), ctypes.CDLL(folder / CUDART)
    _state.update(kind="cuda", driver=driver, copy=cudart.cudaMemcpyAsync)
    _state["translator"] = CudaTranslator(translate)
    _state["driver"].emulator_set_translator(_state["translator"])
    loader.import_tvm()
    cuda.load_runtime()


def fatbin_at(image):
    """Its header takes 16 bytes, and gives the size of the rest."""
    return ctypes.string_at(image, 16 + ctypes.c_uint64.from_address(image + 8).value)


def reply(text, capacity, function, *arguments):
    """To a stand-in: leaves the function's result in `text` and returns 0, or leaves its error."""
    try:
        status, answer = 0, function(*arguments)
    except Exception as error:  # it cannot pass through C
        status, answer = 1, error
    answer = str(answer).encode()[: capacity - 1] + b"\0"
    ctypes.memmove(text, answer, len(answer))
    return status


def kind():
    return _state["kind"]


def gpu():
    import tvm

    return tvm.device(kind())


def call(limits, chip, variables, function, arguments):
    os.environ.update(variables)  # for the processes that the function starts
    recover()
    _state["limits"] = limits
    _state["driver"].emulator_set_chip(chip.encode())
    _set_order(backwards=False)
    try:
        return function(*arguments)
    except Exception as error:  # TVM's errors cannot be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def recover():
    """Ends a kernel's fault, which is otherwise for good. Each `emulate` starts with this."""
    _state["driver"].emulator_recover()


def _set_order(backwards):
    _state["driver"].emulator_configure(*_state["limits"], backwards)


def mark_written(tensor):
    """Until the host next waits, a dependent launch must take it for the work of the kernel before it."""
    _state["driver"].emulator_mark_changed(ctypes.c_uint64(tensor.data_ptr()))


class Resident(int):
    """Stands for a tensor that stays on the device between calls."""


def keep(rows, first_row):
    """A tensor that ends with these rows. Those before them are unwritten, and take no memory."""
    import tvm

    tensor = tvm.runtime.empty((first_row + len(rows), *rows.shape[1:]), rows.dtype.name, gpu())
    numbers = tensor.data_ptr() + first_row * rows[0].nbytes, rows.ctypes.data, rows.nbytes, 1, 0
    assert _state["copy"](*map(ctypes.c_uint64, numbers)) == 0
    handle = Resident(next(_handles))
    _tensors[handle] = tensor
    return handle


def _upload(value):
    import tvm

    if isinstance(value, int):
        return _tensors[value] if isinstance(value, Resident) else value
    return tvm.runtime.tensor(value, gpu())


@functools.cache
def _module(library):
    import tvm

    return tvm.runtime.load_module(str(library))


def run_kernel(library, name, inputs, outputs):
    """Returns the last output, having run the blocks and threads in both orders.

    `outputs` is a list of (shape, dtype), or the shape of the only one, which is f32.
    """
    import tvm

    outputs = outputs if isinstance(outputs, list) else [(outputs, "float32")]
    tensors, results = [_upload(value) for value in inputs], []
    for backwards in (False, True):
        _set_order(backwards)
        written = [tvm.runtime.empty(shape, dtype, gpu()) for shape, dtype in outputs]
        _module(library)[name](*tensors, *written)
        results.append(written[-1].numpy())
    np.testing.assert_array_equal(*results, "depends on the threads' order")
    return results[0]


def run_function(library, name, inputs):
    """A Relax function. The pooling allocator would round sizes up, and so hide overruns."""
    from tvm.runtime.vm import VirtualMachine

    vm = VirtualMachine(_module(library), gpu(), memory_cfg="naive")
    return vm[name](*map(_upload, inputs)).numpy()
