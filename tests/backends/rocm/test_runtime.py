"""The C++ runtime and the queue, on the stand-in for HIP."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.backends.rocm import raw
from tests.emulator.process import emulate

CHIP = "gfx1100"
# *out += amount * scale
ADD = """
  %old = load i32, ptr addrspace(1) %out
  %wide = sitofp i32 %amount to float
  %product = fmul float %wide, %scale
  %step = fptosi float %product to i32
  %new = add i32 %old, %step
  store i32 %new, ptr addrspace(1) %out
"""


@pytest.fixture(scope="module")
def module():
    code = raw.code_object(CHIP, "i32 %amount, float %scale, ptr addrspace(1) %out", ADD)
    return raw.serialized(code, [1, 1.0, None])


def run(function, *arguments):
    return emulate(raw.profile(CHIP), function, *arguments)


def add(kernel, number):
    import tvm

    tvm.get_global_func("__tvm_set_device")(number.device.dlpack_device_type(), number.device.index)
    kernel(1, 1.0, ctypes.c_void_p(number.data_ptr()), 1, 1, 1, 0)


def zero(index=0):
    import tvm

    return tvm.runtime.tensor(np.int32([0]), tvm.rocm(index))


def test_numbers_reach_a_kernel_at_their_own_widths(module):
    assert run(raw.launch, module, [-6, 2.5, np.int32([100])], 1).tolist() == [85]


def count_on_threads(module):
    kernel = raw.load(module)

    def count(index):
        number = zero(index % 2)
        for _ in range(50):
            add(kernel, number)
        return number.numpy().item()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(count, range(4)))


def test_threads_share_a_module_across_two_devices(module):
    assert run(count_on_threads, module) == [50] * 4


def copy_around(values):
    import tvm

    first = tvm.runtime.tensor(values, tvm.rocm(0))
    pinned = first.copyto(tvm.rocm(0)).copyto(tvm.rocm(1)).copyto(tvm.device(11))  # kDLROCMHost
    tvm.rocm(1).sync()
    return pinned.copyto(tvm.rocm(0))._create_view((2,), relative_byte_offset=256).numpy()


def test_copies_go_within_a_device_between_devices_and_through_pinned_memory():
    assert run(copy_around, np.arange(99, dtype=np.int32)).tolist() == [64, 65]


def attributes():
    import tvm

    gpu = tvm.rocm(1)
    found = gpu.device_name, gpu.warp_size, gpu.max_threads_per_block, gpu.max_shared_memory_per_block
    return [*found, gpu.api_version, gpu.exist, tvm.rocm(2).exist]


def test_tvm_gets_the_devices_attributes():
    assert run(attributes) == ["AMDGPU emulator", 32, 1024, 65536, 604, True, False]


def two_streams(module, waits):
    import tvm
    import tvm_ffi

    gpu, number = tvm.rocm(), zero()
    first, second = gpu.create_raw_stream(), gpu.create_raw_stream()
    with tvm_ffi.use_raw_stream(gpu, first):
        add(kernel := raw.load(module), number)
    gpu.sync(first if waits else second)
    seen = number.numpy().item()
    gpu.free_raw_stream(first), gpu.free_raw_stream(second)
    del kernel
    return seen


@pytest.mark.parametrize("waits", [True, False])
def test_a_launch_goes_to_the_threads_stream_and_no_other(module, waits):
    assert run(two_streams, module, waits) == waits


def queued(module, waits):
    """A number goes up, a graph adds 1 twice, and it comes down."""
    from tvm_stack.runtime.rocm.queue import RocmQueue

    kernel, number = raw.load(module), zero(1)
    add(kernel, number)  # which loads it
    queue = RocmQueue(number.device)
    with queue.current():
        up, down, graph = queue.staging(1), queue.staging(1), queue.record(lambda: add(kernel, number))
        up.array[0] = 10
        up.upload(number, 1)
        graph(), graph()
        down.download(number, 1)
        if waits:
            down.wait()
        seen = down.array.item()
        queue.finish()
    return seen


@pytest.mark.parametrize(("waits", "result"), [(True, 12), (False, -1)])
def test_the_queue_replays_graphs_and_its_copies_wait_for_nothing(module, waits, result):
    assert run(queued, module, waits) == result


def allocate_in_capture():
    import tvm

    from tvm_stack.runtime.rocm.queue import RocmQueue

    queue = RocmQueue(tvm.rocm())
    with queue.current():
        queue.record(zero)


def allocate(size, index):
    import tvm

    tvm.runtime.empty((size,), "uint8", tvm.rocm(index))


def call_with(module, *arguments):
    raw.load(module)(*arguments)


def test_failures_name_the_call_and_the_reason(module):
    for arguments, message in [
        ((allocate, 1 << 60, 1), rf"hipMalloc failed \(out of memory\) for {1 << 60} bytes on rocm:1"),
        ((allocate, 1, 2), r"hipSetDevice failed \(invalid device ordinal\)"),
        ((allocate_in_capture,), "hipMalloc is not permitted while a stream is capturing"),
        ((call_with, module, 1), "kernel takes 7 arguments, and was given 1"),
        ((call_with, module[:-1]), "ROCm module is cut short"),
        ((call_with, module.replace(b"blockIdx.y", b"blockIdx.w")), "needs blockIdx.w, which HIP lacks"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(*arguments)
