import ctypes
import itertools
import re
import subprocess

import pytest

from tvm_stack.backends.cuda.nvrtc import Toolchain
from tvm_stack.backends.cuda.occupancy import multiprocessors
from tvm_stack.backends.cuda.usage import kernel_usage
from tvm_stack.backends.link import link
from tvm_stack.errors import BuildError
from tvm_stack.runtime.cuda.driver import nvidia_file

SOURCE = r"""
extern "C" {
__global__ void single(float* p) { *p = 1; }
__global__ void __launch_bounds__(128) tiled(float* p, int n) {
  __shared__ float tile[10000];
  tile[threadIdx.x] = p[threadIdx.x];
  __syncthreads();
  p[0] = tile[n];
}
__global__ void __launch_bounds__(64) matrix(float* p, unsigned a) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
               : "+f"(p[0]), "+f"(p[1]), "+f"(p[2]), "+f"(p[3]) : "r"(a));
}
__global__ void __launch_bounds__(1024, 1) spilling(volatile float* p) {
  float kept[100];
  _Pragma("unroll") for (int i = 0; i < 100; i++) kept[i] = p[i * 1024 + threadIdx.x];
  _Pragma("unroll") for (int i = 0; i < 100; i++) p[i * 1024 + threadIdx.x] = kept[99 - i];
}
__global__ void __launch_bounds__(32) dynamic(float* p, int n) {
  extern __shared__ float pool[];
  *p = pool[n];
}
}
"""

CALCULATOR = """
#include "%s"
extern "C" int blocks(int chip, int most_threads, int all_registers, int all_shared, int reserved,
                      int threads, int registers, int shared) {
  cudaOccDeviceProp device;
  device.computeMajor = chip / 10, device.computeMinor = chip %% 10, device.numSms = 1, device.warpSize = 32;
  device.maxThreadsPerBlock = 1024, device.maxThreadsPerMultiprocessor = most_threads;
  device.regsPerBlock = device.regsPerMultiprocessor = all_registers;
  device.sharedMemPerBlock = 49152, device.sharedMemPerMultiprocessor = all_shared;
  device.sharedMemPerBlockOptin = all_shared - reserved, device.reservedSharedMemPerBlock = reserved;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.sharedSizeBytes = shared;
  cudaOccDeviceState state;
  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, 0)) return -1;
  return result.activeBlocksPerMultiprocessor;
}
"""


@pytest.mark.parametrize("chip", [75, 86, 120])
def test_usage_is_that_of_the_cubin(chip, tmp_path):
    code = Toolchain().compile(SOURCE, [chip], chip)
    used = {kernel.name: kernel for kernel in kernel_usage(chip, code.logs[chip], code.chip_ptx[chip])}
    (tmp_path / "image.fatbin").write_bytes(code.fatbin)
    command = [nvidia_file("bin/cuobjdump"), "-res-usage", tmp_path / "image.fatbin"]
    listed = re.findall(
        r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
    )
    assert {name: (int(registers), int(stack)) for name, registers, stack in listed} == {
        name: (kernel.registers, kernel.local_bytes) for name, kernel in used.items()
    }
    assert [name for name in used if used[name].tensor_cores] == ["matrix"]
    assert [name for name in used if used[name].spill_bytes] == ["spilling"]
    assert [name for name in used if used[name].occupancy is None] == ["dynamic"]
    assert (used["single"].threads, used["tiled"].threads, used["tiled"].shared_bytes) == (1, 128, 40000)
    assert used["tiled"].occupancy == (0.125 if chip == 75 else 0.1667)


def test_a_log_that_lacks_a_kernel_is_refused():
    with pytest.raises(BuildError, match="registers and stack of kernel"):
        kernel_usage(80, "", ".visible .entry kernel() {}")


def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    (tmp_path / "calculator.cc").write_text(CALCULATOR % nvidia_file("include/cuda_occupancy.h"))
    link(str(tmp_path / "calculator.so"), [str(tmp_path / "calculator.cc")])
    blocks = ctypes.CDLL(str(tmp_path / "calculator.so")).blocks
    kernels = itertools.product(
        (1, 32, 96, 100, 256, 1024), (8, 33, 64, 81, 168, 255), (0, 4097, 20000, 49152)
    )
    for (name, chip), kernel in itertools.product(multiprocessors().items(), kernels):
        limits = chip.threads, chip.registers, chip.shared_bytes, chip.shared_reserved
        warps = blocks(int(name[3:]), *limits, *kernel) * -(-kernel[0] // 32)
        assert chip.occupancy(*kernel) == warps / (chip.threads // 32), (name, kernel)
