"""Each check of the AMDGPU emulator, shown by a fault planted in a kernel that is otherwise right."""

import numpy as np
import pytest

from tests.backends.rocm import raw
from tvm_stack.formats import ArrayType

PARAMS = "ptr addrspace(1) %x, ptr addrspace(1) %out"
TILE = "@tile = internal addrspace(3) global [128 x i32] undef, align 16"
BARRIER, WAVE_BARRIER = (
    f"fence release\ncall void @llvm.amdgcn.{name}()\nfence acquire" for name in ("s.barrier", "wave.barrier")
)
# out[i] = x[i ^ 127], through shared memory.
REVERSE = f"""
  %from = getelementptr i32, ptr addrspace(1) %x, i32 %i
  %value = load i32, ptr addrspace(1) %from, align 4
  %own = getelementptr i32, ptr addrspace(3) @tile, i32 %i
  store i32 %value, ptr addrspace(3) %own, align 4
  {BARRIER}
  %j = xor i32 %i, 127
  %other = getelementptr i32, ptr addrspace(3) @tile, i32 %j
  %result = load i32, ptr addrspace(3) %other, align 4
  %to = getelementptr i32, ptr addrspace(1) %out, i32 %i
  store i32 %result, ptr addrspace(1) %to, align 4
"""
VALUES = np.arange(128, dtype=np.int32)
RESULT = "load i32, ptr addrspace(3) %other, align 4"
FAULTS = {
    "no barrier": (BARRIER, "", "(race|unwritten memory) in a shared read"),
    "a wave's barrier for a block's": (BARRIER, WAVE_BARRIER, "(race|unwritten memory) in a shared read"),
    "write after read": ("%to =", "store i32 -1, ptr addrspace(3) %own\n%to =", "race in a shared"),
    "global read": (
        "i32, ptr addrspace(1) %x",
        "i64, ptr addrspace(1) %x",
        "out-of-bounds global read at offset 512",
    ),
    "global write": (
        "i32, ptr addrspace(1) %out",
        "i64, ptr addrspace(1) %out",
        "out-of-bounds global write",
    ),
    "shared read": ("xor i32 %i, 127", "sub i32 128, %i", "out-of-bounds shared read at offset 512"),
    "misaligned": ("%from, align 4", "%from, align 8", "misaligned global read at offset 4"),
    "misaligned shared": ("%own, align 4", "%own, align 16", "misaligned shared write at offset 4"),
    "unwritten shared": (
        "i32 %value, ptr addrspace(3)",
        "i8 1, ptr addrspace(3)",
        "unwritten memory in a shared read",
    ),
    "unwritten global": ("addrspace(1) %x", "addrspace(1) %out", "unwritten memory in a global read"),
    "division by zero": ("xor i32 %i, 127", "udiv i32 127, %value", "an integer division by zero"),
    "unknown instruction": (
        RESULT,
        "atomicrmw add ptr addrspace(3) %other, i32 1 monotonic",
        "unknown LLVM instr",
    ),
    "unknown intrinsic": (
        RESULT,
        "call i32 @llvm.amdgcn.s.getreg(i32 1)",
        "unknown intrinsic llvm.amdgcn.s.getreg",
    ),
    "divergent shuffle": (
        "%to =",
        "%odd = trunc i32 %i to i1\nbr i1 %odd, label %some, label %all\n"
        "some:\n%moved = call i32 @llvm.amdgcn.ds.bpermute(i32 %i, i32 %value)\n"
        f"store i32 %moved, ptr addrspace(1) %from\nbr label %all\nall:\n{BARRIER}\n%to =",
        "a wave instruction waits for lanes that never come",
    ),
}


def run(body, *shape, chip="gfx90a", built_for=None):
    code = raw.code_object(built_for or chip, PARAMS, body, TILE)
    return raw.run(chip, code, [VALUES, ArrayType((128,), "int32")], *shape or [128])


@pytest.mark.parametrize("chip", ["gfx90a", "gfx1100"])
def test_the_kernel_without_a_fault_runs(chip):
    np.testing.assert_array_equal(run(REVERSE, chip=chip), VALUES[::-1])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    old, new, message = FAULTS[fault]
    assert REVERSE.count(old) == 1
    with pytest.raises(RuntimeError, match=message):
        run(REVERSE.replace(old, new))


def test_a_waves_barrier_orders_64_lanes_on_cdna_and_only_32_on_rdna():
    body = REVERSE.replace(BARRIER, WAVE_BARRIER).replace("%i, 127", "%i, 63")
    np.testing.assert_array_equal(run(body), VALUES ^ 63)
    with pytest.raises(RuntimeError, match="in a shared read"):
        run(body, chip="gfx1100")


def test_a_waves_barrier_in_a_branch_orders_only_the_lanes_that_take_it():
    """Lanes 0 to 15 of each wave read their partners' values."""
    body = REVERSE.replace(
        BARRIER,
        "%bits = and i32 %i, 48\n%low = icmp eq i32 %bits, 0\nbr i1 %low, label %some, label %all\n"
        f"some:\n{WAVE_BARRIER}",
    ).replace(
        "%to =", f"br label %all\nall:\n%kept = phi i32 [%result, %some], [%value, %0]\n{BARRIER}\n%to ="
    )
    body = body.replace("store i32 %result", "store i32 %kept")
    np.testing.assert_array_equal(run(body.replace("%i, 127", "%i, 15")), VALUES ^ 15 * (VALUES & 48 == 0))
    with pytest.raises(RuntimeError, match="race in a shared read"):
        run(body.replace("%i, 127", "%i, 16"))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((512,), "512 threads, where the limit is 256"),
        ((128, (1, 65537)), "65537 blocks along y"),
        ((128, (1, 1), 65536 - 508), "65540 bytes of shared memory, where the limit is 65536"),
        ((128, (1 << 25, 1)), "4294967296 for the threads along one axis"),
        ((128, (1 << 32, 1)), "4294967296 for blockIdx.x"),
        ((128, (1, -1)), "-1 for blockIdx.y"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(shape, message):
    with pytest.raises(RuntimeError, match=message):
        run(REVERSE, *shape)


def test_a_code_object_for_another_chip_does_not_load():
    with pytest.raises(
        RuntimeError, match=r"hipModuleLoadData failed \(a code object for gfx1100, on gfx1030"
    ):
        run(REVERSE, chip="gfx1030", built_for="gfx1100")
