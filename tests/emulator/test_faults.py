"""Each check of the emulator, shown by a fault planted in a kernel that is otherwise right."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from msgspec.structs import replace
from tvm import tirx

from tests.backends.cuda.harness import PROFILES, backend, export_functions
from tests.emulator import raw
from tests.emulator.process import emulate, scratch
from tools.emulator import device
from tools.emulator.toolchain import DRIVER
from tvm_stack.backends.cuda.nvrtc import Toolchain
from tvm_stack.ops import Norm
from tvm_stack.runtime.cuda import driver as cuda

PROFILE = PROFILES["ordinary"]
REVERSE = """
extern "C" __global__ void reverse(const float* x, float* out) {
  __shared__ float tile[64];
  int i = threadIdx.x;
  tile[i] = x[i];
  __syncthreads();
  out[i] = tile[63 - i];
}
"""
VALUES = np.arange(64, dtype=np.float32)
FAULTS = {
    "no barrier": ("__syncthreads();", "", "(race|unwritten memory) in a shared read"),
    "two writers": ("tile[i] =", "tile[i / 2] =", "race in a shared write"),
    "a warp's barrier for a block's": ("syncthreads", "syncwarp", "(race|unwritten memory) in a shared read"),
    "lockstep": ("out[i] =", "tile[i] += 1; out[i] = tile[i ^ 1] +", "race in a shared"),
    "write after read": ("[63 - i];", "[0]; if (i == 63) tile[0] = -1;", "race in a shared write"),
    "global read": ("x[i]", "x[i + 1]", "out-of-bounds global read at offset 256"),
    "global write": ("out[i]", "out[i - 1]", "out-of-bounds global write"),
    "shared read": ("63 - i", "64 - i", "out-of-bounds shared read at offset 256"),
    "shared write": ("tile[i]", "tile[i + 1]", "out-of-bounds shared write"),
    "misaligned": ("out[i] = tile[63 - i]", "*(float2*)(out + i) = {tile[i], 1}", "misaligned global write"),
    "unwritten shared": ("tile[i] =", "if (i != 5) tile[i] =", "unwritten memory in a shared read"),
    "unwritten global": ("x[i]", "out[i]", "unwritten memory in a global read"),
    "unwritten result": ("out[i] =", "if (i != 5) out[i] =", "unwritten memory in a global copy"),
    "division by zero": ("63 - i", "63 / i", "an integer division by zero"),
    "launch bounds": ("void", "void __launch_bounds__(32)", "64 threads, where the limit is 32"),
    "unknown instruction": ("x[i]", "atomicAdd(out, 1)", "unknown PTX instruction atom.global.add.f32"),
    "unknown modifier": ("x[i]", "__fadd_ru(x[i], 1)", "unknown PTX instruction add.rp.f32"),
}


def launch(fatbin, grid):
    """Through the driver's own calls, since TVM would not generate these kernels."""
    driver, module, kernel = cuda._Driver(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuModuleLoadData", ctypes.byref(module), fatbin)
    driver.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"reverse")
    tensors = tvm.runtime.tensor(VALUES, tvm.cuda()), tvm.runtime.empty((64,), "float32", tvm.cuda())
    pointers = [ctypes.c_uint64(tensor.data_ptr()) for tensor in tensors]
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, pointers))
    driver.call("cuLaunchKernelEx", (ctypes.c_uint32 * 14)(*grid, 64, 1, 1, 0), kernel, arguments, None)
    return tensors[1].numpy()


def run(source, profile=PROFILE, grid=(1, 1, 1)):
    return emulate(profile, launch, Toolchain().compile(source, [], PROFILE.ptx).fatbin, grid)


def test_the_kernel_without_a_fault_runs_and_the_driver_stays_in_its_process():
    np.testing.assert_array_equal(run(REVERSE), VALUES[::-1])
    assert str(scratch() / DRIVER) not in Path("/proc/self/maps").read_text()


def test_a_warp_barrier_orders_the_lanes_of_its_warp():
    source = REVERSE.replace("syncthreads", "syncwarp").replace("63 - i", "i ^ 1")
    np.testing.assert_array_equal(run(source), np.arange(64) ^ 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    right, wrong, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        run(REVERSE.replace(right, wrong))


def outcomes_after(right, wrong, grid):
    """Of a bad launch, of a good one and a query after it, and of a good one after recovering."""
    kept, outcomes = tvm.runtime.empty((1,), "int32", tvm.cuda()), []
    for fatbin, shape in ((wrong, grid), (right, (1, 1, 1))):
        try:
            outcomes.append(launch(fatbin, shape)[0])
        except Exception as error:
            outcomes.append(str(error))
    outcomes.append(device._state["driver"].cuMemGetInfo_v2(*[ctypes.byref(ctypes.c_size_t())] * 2))
    del kept
    device.recover()
    return [*outcomes, launch(right, (1, 1, 1))[0]]


def test_a_fault_is_sticky_and_a_refused_launch_is_not():
    right, wrong = raw.fatbin_of(REVERSE), raw.fatbin_of(REVERSE.replace("x[i]", "x[i + 1]"))
    first, second, status, recovered = emulate(PROFILE, outcomes_after, right, wrong, (1, 1, 1))
    assert "out-of-bounds" in first and "out-of-bounds" in second and (status, recovered) == (719, 63)
    first, *rest = emulate(PROFILE, outcomes_after, right, right, (0, 1, 1))
    assert "0 blocks along x" in first and rest == [63, 0, 63]


@pytest.mark.parametrize(
    ("limits", "grid", "message"),
    [
        ({"max_threads_per_block": 63}, (1, 1, 1), "64 threads"),
        ({"shared_memory_bytes": 255}, (1, 1, 1), "256 bytes of shared memory"),
        ({}, (1, 65536, 1), "65536 blocks along y"),
        ({}, (0, 1, 1), "0 blocks along x"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(limits, grid, message):
    with pytest.raises(RuntimeError, match=message):
        run(REVERSE, replace(PROFILE, **limits), grid)


DYNAMIC = """
extern "C" __global__ void kernel(int* out) {
  __shared__ volatile int fixed[256];
  extern __shared__ volatile int rest[];
  fixed[0] = 1, rest[0] = 2, rest[out[0]] = 4;
  out[0] = fixed[0] + rest[0] + rest[out[0]];
}
"""


@pytest.mark.parametrize(
    ("kib", "opt_in", "message"),
    [
        (47, None, None),
        (48, None, "50176 bytes of shared memory and no cuFuncSetAttribute"),
        (98, 98 << 10, None),
        (98, 97 << 10, "100352 bytes of dynamic shared memory"),
        (99, 99 << 10, "102400 bytes of shared memory, where the limit is 101376"),
    ],
)
def test_shared_memory_above_48_kib_must_be_asked_for(kib, opt_in, message):
    arguments = DYNAMIC, [np.array([kib * 256 - 1], np.int32)], 1, 1, kib << 10, opt_in
    profile = replace(PROFILE, shared_memory_bytes=99 << 10)
    if message:
        with pytest.raises(RuntimeError, match=message):
            raw.run(*arguments, profile=profile)
    else:
        assert raw.run(*arguments, profile=profile) == [7]


COUNT = """
extern "C" __global__ void kernel(int* out) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads(); // before
  int earlier = atomicAdd(&total, 2);
  __syncthreads(); // after
  atomicAdd(out, total), atomicMax(out + 1, earlier), atomicMin(out + 2, -earlier);
  atomicOr(out + 3, 1 << threadIdx.x % 5);
}
"""


def test_atomics_race_with_plain_accesses_and_not_with_each_other():
    arrays = [np.zeros(4, np.int32)]
    assert raw.run(COUNT, arrays, 64, 2).tolist() == [128 * 128, 126, -126, 31]
    for barrier in ("before", "after"):
        with pytest.raises(RuntimeError, match="race in a shared atomic"):
            raw.run(
                COUNT.replace(f"__syncthreads(); // {barrier}", 'asm volatile("":::"memory");'), arrays, 64
            )


def test_a_template_without_its_barriers_fails_through_tvms_runtime(tmp_path):
    function = backend("ordinary").templates.kernel(Norm(1024, 1e-6))
    rule = (tirx.Evaluate, lambda node: tirx.Evaluate(0) if "storage_sync" in str(node) else node)
    racy = function.with_body(tvm_ffi.structural_map(function.body, rule))
    library = export_functions(backend("ordinary"), {"norm": racy}, tmp_path)
    with pytest.raises(RuntimeError, match=r"norm_kernel: (race|unwritten memory) in a shared"):
        emulate(PROFILE, device.run_kernel, library, "norm", [np.ones((1, 1024), np.float32)], (1, 1024))
