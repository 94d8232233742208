"""What Hopper's kernels share: tensor maps, a ring of stages behind barriers, and the warpgroups' products.

A block has two warpgroups that multiply, and after them the warps that copy.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import tvm
from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import address, call, subgroup_barrier
from tvm_stack.kernels.gpu.matrix_unit import OPERAND_TYPES

WARP, WARPGROUP = 32, 128  # threads
CONSUMERS = 2 * WARPGROUP
PANEL = 64  # 16-bit columns: the 128 bytes of a row that the swizzle permutes
PANEL_WORDS = PANEL // 2
_SWIZZLE_128, _PROMOTE_128 = 3, 2  # of CUtensorMapSwizzle and CUtensorMapL2promotion
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # of the 168 for each thread that three warpgroups get


def tensor_map(b: GpuBuilder, array: Array, rows: Expr, columns: int, box_rows: int) -> Expr:
    """Made on the host, for copies of `box_rows` rows of a panel. Outside the array it reads zeros."""
    variable = tirx.Var("map", tvm.ir.PointerType(tirx.TensorMapType(), "global"))
    b.emit(tirx.Bind(variable, tirx.tvm_stack_alloca("tensormap", 1)))
    shape = columns, rows, 2 * columns, PANEL, box_rows, 1, 1
    options = {"descriptor_dtype": "uint16", "swizzle": _SWIZZLE_128, "l2_promotion": _PROMOTE_128}
    b.call(tirx.op.tensormap_encode_tiled(variable, array.buffer.data, *shape, rank=2, **options))
    return tirx.address_of(variable)


@contextmanager
def producers(b: GpuBuilder) -> Iterator[Expr]:
    """Gives the index of the warp among them. A whole warpgroup of them hands its registers over."""
    warp = b.let(call("int32", "uniform", b.thread // WARP) - CONSUMERS // WARP, "warp")
    with b.when(warp >= 0):
        if b.threads == CONSUMERS + WARPGROUP:
            b.do("give_registers", _PRODUCER_REGISTERS)
        yield warp


@contextmanager
def consumers(b: GpuBuilder) -> Iterator[None]:
    """The other branch of `producers`."""
    with b.otherwise():
        if b.threads == CONSUMERS + WARPGROUP:
            b.do("take_registers", _CONSUMER_REGISTERS)
        yield


class Ring:
    """Stages that are filled and emptied in turn. Each thread has its own place in the ring.

    A stage is full after `fillers` arrivals and the bytes that they announced. It is empty again once each
    consumer warp has left it. A barrier of the block must follow the constructor.

    A stage is `loaded` if threads read it themselves, and not only through `wgmma`. Bulk copies belong to
    another proxy than such loads, so a barrier alone does not order them: the filler needs a proxy fence.
    Each thread then also arrives for itself, which is the form that NVIDIA's race checker follows.
    """

    def __init__(
        self, b: GpuBuilder, pool: Array, start: int, stages: int, fillers: int, loaded: bool = False
    ) -> None:
        self._b, self._pool, self._start, self._stages = b, pool, start, stages
        self._loaded = loaded
        self._stage, self._phase = b.register(b.index(0)), b.register(b.index(0))
        with b.when(b.thread < stages):
            b.do("init_barrier", self._full(b.thread), fillers)
            b.do("init_barrier", self._empty(b.thread), CONSUMERS if loaded else CONSUMERS // WARP)
            b.do("publish_barriers")

    @staticmethod
    def words(stages: int) -> int:
        return 4 * stages

    def _full(self, stage: Expr) -> Expr:
        return address(self._pool, self._start + 4 * stage)

    def _empty(self, stage: Expr) -> Expr:
        return address(self._pool, self._start + 4 * stage + 2)

    def _next(self) -> Expr:
        stage = self._b.let(self._stage.value, "stage")
        wraps = tirx.EQ(stage, self._b.index(self._stages - 1))
        self._stage.value = tirx.Select(wraps, self._b.index(0), stage + 1)
        self._phase.value = self._phase.value ^ wraps.astype("int32")
        return stage

    def to_fill(self) -> tuple[Expr, Expr]:
        """Waits until the next stage is empty. Gives it, and the barrier that its copies report to."""
        self._b.do("wait_for_phase", self._empty(self._stage.value), self._phase.value ^ 1)
        if self._loaded:
            self._b.do("fence_proxies")
        stage = self._next()
        return stage, self._full(stage)

    def to_read(self) -> Expr:
        """Waits until the next stage is full."""
        self._b.do("wait_for_phase", self._full(self._stage.value), self._phase.value)
        return self._next()

    def release(self, stage: Expr) -> None:
        """For a whole warp, whose products on that stage have finished."""
        b = self._b
        if not self._loaded:
            b.call(subgroup_barrier())
        with b.guard(not self._loaded, tirx.EQ(b.thread % WARP, b.index(0))):
            b.do("arrive", self._empty(stage))


def pin(b: GpuBuilder, registers: Array) -> None:
    """The compiler takes a product for finished once it has started, and must keep other work off it."""
    rows, columns = map(int, registers.buffer.shape)
    for i in b.unrolled(rows * columns):
        b.do("pin", address(registers, (i // columns, i % columns)))


class Operand(NamedTuple):
    """A right operand in shared memory: swizzled panels. Places count words."""

    pool: Array
    stage: Expr  # where its stage starts
    offset: int  # from there
    panel_words: int = 0  # if it is stored transposed, the distance between its panels


def multiply(
    b: GpuBuilder, dtype: str, sums: Array, left: tuple[Array, int], right: Operand, adds: bool = True
) -> None:
    """Starts sums [64, n] (+)= left [64, 16] @ right [n, 16].T, with 32 columns for e4m3.

    `left` is a row of four registers. Each warp holds 16 rows of it and of the sums, as for `mma.sync`.
    """
    kind, width = OPERAND_TYPES.get(dtype, dtype), 2 * math.prod(map(int, sums.buffer.shape))
    name = f"wgmma_{kind}_{width}_transposed" if right.panel_words else f"wgmma_{kind}_{width}"
    place = address(right.pool, right.stage), 4 * right.offset, 4 * right.panel_words or 16
    operands = address(sums, (0, 0)), address(left[0], (left[1], 0)), call("uint64", "descriptor", *place)
    b.do(name, *operands, int(adds))
