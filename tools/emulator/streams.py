"""Uses and misuses of streams, events and graphs. This runs in the emulator's process."""

import ctypes
from collections import Counter

import numpy as np

from tools.emulator import device
from tvm_stack.runtime.cuda import driver as cuda

COUNTERS = (
    "launches",  # of single kernels, outside captures
    "graph_launches",
    "uploads",
    "pinned_uploads",
    "upload_bytes",
    "download_bytes",
    "device_bytes",  # allocated now
)


def counts():
    values = (ctypes.c_uint64 * len(COUNTERS))()
    device._state["driver"].emulator_stream_counts(values)
    return Counter(dict(zip(COUNTERS, values, strict=True)))


class Bench:
    """A queue, one number on the device, and a kernel that adds to it."""

    def __init__(self, fatbin):
        import tvm

        from tvm_stack.runtime.cuda.queue import CudaQueue

        self.queue, self.number = CudaQueue(tvm.cuda()), tvm.runtime.tensor(np.int32([0]), tvm.cuda())
        self.first, self.second = self.queue.staging(1), self.queue.staging(1)
        self.amount = ctypes.c_int(1)
        self._driver, module, self._kernel = cuda._Driver(), ctypes.c_void_p(), ctypes.c_void_p()
        self._driver.call("cuModuleLoadData", ctypes.byref(module), fatbin)
        self._driver.call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"add")

    def add(self):
        pointer, config = ctypes.c_uint64(self.number.data_ptr()), (ctypes.c_uint32 * 14)(*[1] * 6)
        ctypes.c_uint64.from_buffer(config, 32).value = self.queue._stream.value
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, (pointer, self.amount)))
        self._driver.call("cuLaunchKernelEx", config, self._kernel, arguments, None)

    def value(self):
        self.queue.finish()
        return self.number.numpy().item()


def run(fatbin, scenario, *arguments):
    return scenario(Bench(fatbin), *arguments)


def round_trip(bench, waits_to_rewrite, waits_to_read):
    bench.first.array[0] = 10
    bench.first.upload(bench.number, 1)
    if waits_to_rewrite:
        bench.first.wait()
    bench.first.array[0] = 20
    bench.add()
    bench.second.download(bench.number, 1)
    if waits_to_read:
        bench.second.wait()
    return bench.second.array.item()


def work_after_an_event(bench):
    bench.add()
    bench.first.download(bench.number, 1)
    bench.add()
    bench.first.wait()
    return bench.number.numpy().item(), bench.value()  # TVM's copy is on the default stream


def replay(bench, frees):
    graph = bench.queue.record(bench.add)
    values, bench.amount.value = [bench.value()], 100
    if frees:
        bench.number = None
    graph()
    return [*values, bench.value()]


def illegal_capture(bench, name):
    """The call's error, the capture's, and the result of a capture after them."""
    import tvm

    calls = {
        "cudaMalloc": lambda: tvm.runtime.empty((1,), "int32", tvm.cuda()),
        "synchronizing": bench.queue.finish,
        "cudaEventSynchronize": bench.first.wait,
        "cudaGraphLaunch": bench.queue.record(bench.add),
    }
    errors = []

    def noting(call, *arguments):
        try:
            call(*arguments)
        except Exception as error:
            errors.append(str(error))

    noting(bench.queue.record, lambda: noting(calls[name]))
    noting(bench.queue.record, calls[name])
    bench.queue.record(bench.add)()
    return errors, bench.value()
