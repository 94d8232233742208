"""A kernel that may start before the one ahead of it ends, and what it may touch until its wait."""

import numpy as np
import pytest

from tests.emulator import raw
from tests.emulator.hopper_kernels import PRELUDE, planted
from tests.emulator.process import emulate
from tools.emulator import device

# Thread 0 waits for all, and the weights come early.
KERNELS = r"""
extern "C" __global__ void first(int* x) {
  ASM("griddepcontrol.launch_dependents");
  x[threadIdx.x] = threadIdx.x;
}
extern "C" __global__ void second(const int* x, const int* weights, int* out) {
  int i = threadIdx.x, weight = __ldg(weights + i), early = 0;
  ASM("prefetch.global.L2 [%0]; cp.async.bulk.prefetch.L2.global [%0], 256", "l"(x));
  if (i == 0) ASM("griddepcontrol.wait");
  __syncthreads();
  out[i] = weight * __ldcg(x + i) + early;
}
"""
EARLY = "if (i == 0) ASM"
BULK = "if (i == 0) init(at(256), 1), expect(at(256), 256), copy(at(0), x, 256, at(256)), wait(at(256), 0);"
FAULTS = {
    "a load ahead of the wait": (
        "early = 0",
        "early = __ldcg(x)",
        "no griddepcontrol.wait before a global read",
    ),
    "a copy ahead of the wait": (EARLY, BULK + EARLY, "no griddepcontrol.wait before a global bulk copy"),
    "a store ahead of the wait": (
        EARLY,
        "out[i] = 0;" + EARLY,
        "no griddepcontrol.wait before a global write",
    ),
    "another thread's wait": ("__syncthreads();", "", "no griddepcontrol.wait before .*thread 1"),
    "a read-only load": ("__ldcg", "__ldg", "ld.global.nc of what a kernel has written"),
    "no wait at all": (EARLY, "return;" + EARLY, "no thread waits"),
    "a prefetch out of bounds": ("[%0], 256", "[%0], 272", "out-of-bounds global prefetch"),
}


def launch_both(fatbin, between, dependent):
    import tvm

    from tvm_stack.runtime.cuda.queue import CudaQueue

    queue = CudaQueue(tvm.cuda())
    first, second = raw.load(fatbin, "first"), raw.load(fatbin, "second")
    tensors = [tvm.runtime.tensor(np.full(64, 3, np.int32), tvm.cuda()) for _ in range(3)]
    values, stream = [np.uint64([tensor.data_ptr()]) for tensor in tensors], queue._stream.value

    def both():
        raw.start(first, values[:1], 64, stream=stream)
        if between in ("sync", "mark"):
            queue.finish()
        if between == "mark":
            device.mark_written(tensors[0])
        raw.start(second, values, 64, 1, 264, dependent=dependent, stream=stream)

    (queue.record(both) if between == "graph" else both)()
    queue.finish()
    return tensors[2].numpy()


def run(source, between=None, dependent=True):
    return emulate(raw.HOPPER, launch_both, raw.fatbin_of(PRELUDE + source, raw.HOPPER), between, dependent)


@pytest.mark.parametrize("between", [None, "graph"])
def test_a_wait_covers_the_threads_that_are_ordered_after_it(between):
    np.testing.assert_array_equal(run(KERNELS, between), 3 * np.arange(64))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    *change, message = FAULTS[fault]
    for between in (None, "graph", "mark"):
        with pytest.raises(RuntimeError, match=message):
            run(planted(KERNELS, *change), between)


@pytest.mark.parametrize("options", [{"between": "sync"}, {"dependent": False}])
def test_an_early_load_is_sound_once_the_writer_has_ended(options):
    source = planted(KERNELS, "early = 0", "early = __ldg(x + 1)")
    np.testing.assert_array_equal(run(source, **options), 3 * np.arange(64) + 1)
