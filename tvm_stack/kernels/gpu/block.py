"""The builder for GPU kernels: launches, shared memory, barriers and vector accesses.

Threads exchange data only by shuffles, or through shared memory across a barrier that the whole block
reaches. Offsets into parameters are 64-bit, and all other indices 32-bit.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tvm
from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import (
    Array,
    Builder,
    Expr,
    element_type,
    lane_count,
    reinterpreted,
    run,
)
from tvm_stack.kernels.gpu.intrinsics import call, shuffle_xor
from tvm_stack.kernels.gpu.numbers import BF16_BITS, narrowed
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import DETERMINISTIC

DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # as TVM spells it
VECTOR_BYTES = 16  # the widest access
QUAD = 4  # floats in the widest access
_LOADS_IN_FLIGHT = 4  # for each thread, while it fills a tile; more would cost too many registers
_SHARED_ALIGNMENT = 64  # bytes, as TVM declares each array


def ceil_div(count: Expr, size: Expr) -> Expr:
    return (count + (size - 1)) // size


def shared_bytes(*shapes: Sequence[int]) -> int:
    """What f32 arrays of these shapes take."""
    return sum(ceil_div(4 * math.prod(shape), _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT for shape in shapes)


class GpuBuilder(Builder):
    """Collects one host function, with the kernels that it launches."""

    thread: Expr  # the index within the block of the current launch
    threads: int
    blocks: Expr

    def __init__(self, gpu: Gpu) -> None:
        super().__init__("int32", "local")
        self.gpu = gpu
        self._shared_bytes = 0
        self.last_pool: Array | None = None  # of the current launch

    def dim(self, name: str) -> Expr:
        return tirx.Var(name, "int64")

    def param(self, name: str, shape: Sequence[Expr], dtype: str = "float32") -> Array:
        # Flattening multiplies each index by these sizes, and so widens it.
        wide = [tirx.const(size, "int64") if isinstance(size, int) else size for size in shape]
        return super().param(name, wide, BF16_BITS if dtype == "bfloat16" else dtype)

    def deterministic(self) -> Expr:
        """Adds the `deterministic` parameter, and gives it as a condition."""
        return self.scalar(DETERMINISTIC) > 0

    def launch(
        self, grid: Sequence[Expr], threads: int, cluster: Expr | None = None, waits: bool = True
    ) -> Iterator[list[Expr]]:
        """Emits one kernel. Yields the block's place in `grid`, whose last axis varies fastest.

        The device's grid has only an x axis, the one that is not limited to 65,535. A `cluster` is so many
        adjacent blocks. Unless it `waits`, the kernel itself must call `wait_for_inputs`.
        """
        self.threads, self._shared_bytes, self.last_pool = threads, 0, None
        self.blocks = blocks = self.index(math.prod(grid))
        with (
            self.when(blocks > 0),
            self._bind("blockIdx.x", blocks) as block,
            nullcontext() if cluster is None else self._bind("clusterCtaIdx.x", cluster),
            self._bind("threadIdx.x", self.index(threads)) as self.thread,
        ):
            if self.gpu.overlaps_launches:
                self.do("start_next_launch")
            if waits:
                self.wait_for_inputs()
            place = []
            for size in reversed(grid[1:]):
                place.append(self.let(block % size, "block"))
                block = block // size
            yield [self.let(block, "block"), *reversed(place)]

    def wait_for_inputs(self) -> None:
        """Where launches overlap, a thread may read only weights before this, and write nothing global."""
        if self.gpu.overlaps_launches:
            self.do("wait_for_last_launch")

    def do(self, intrinsic: str, *arguments: Any) -> None:
        self.call(call("void", intrinsic, *arguments))

    def finish(self) -> tirx.PrimFunc:
        function = super().finish()
        if not self.gpu.overlaps_launches:
            return function
        return function.with_attr("tirx.kernel_launch_params", [DEPENDENT_LAUNCH])

    @contextmanager
    def _bind(self, axis: str, extent: Expr) -> Iterator[Expr]:
        variable = tirx.Var(axis, "int32")
        domain = tvm.ir.Range(self.index(0), extent)
        with self.attribute(
            tirx.IterVar(domain, variable, tirx.IterVar.ThreadIndex, axis), "thread_extent", extent
        ):
            yield variable

    def shared(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Array:
        self._shared_bytes += shared_bytes([ceil_div(math.prod(shape) * tvm.DataType(dtype).bits, 32)])
        profile = self.gpu.profile
        if self._shared_bytes > self.gpu.static_bytes:
            raise BuildError(
                f"The profile {profile.name} allows {self.gpu.static_bytes} bytes of shared memory, "
                f"and a kernel needs at least {self._shared_bytes}. Raise `shared_memory_bytes` if the "
                f"device has more, or lower `threads` and `depth` in {profile.schedule}."
            )
        return self.alloc(name, shape, dtype, "shared")

    def pool(self, words: int, dynamic: bool = False) -> Array:
        """Declares shared memory that the kernel divides itself. It may take the profile's whole limit."""
        if 4 * words <= self.gpu.static_bytes and not dynamic:
            self.last_pool = self.shared("tiles", (words,), "uint32")
        else:
            self.do("note_dynamic_shared", 4 * words)
            self.last_pool = self.alloc("dynamic", (words,), "uint32", "shared.dyn")
        return self.last_pool

    def barrier(self) -> None:
        self.call(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def unrolled(self, count: int, name: str = "i") -> Iterator[Expr]:
        """A loop that the device's compiler unrolls, so that arrays indexed by it stay in registers."""
        return iter([self.index(0)]) if count == 1 else self.loop(count, name, tirx.ForKind.UNROLLED)

    def guard(self, needed: bool, condition: Expr) -> AbstractContextManager[Any]:
        return self.when(condition) if needed else nullcontext()

    def clamped(self, index: Expr, count: Expr, needed: bool = True) -> Expr:
        """Lets a thread past the edge repeat the last one's reads, so that only its writes need a guard."""
        return self.let(tirx.min(index, count - 1) if needed else index, "index")

    def strided(self, count: int, lane: Expr, lanes: int, unroll: int = 1) -> Iterator[Expr]:
        """Deals `count` items out to `lanes` threads, adjacent items to adjacent threads."""
        turns = ceil_div(count, lanes)
        unroll = max(size for size in range(1, unroll + 1) if turns % size == 0)
        for turn in [self.index(0)] if turns == unroll else self.loop(turns // unroll, "turn"):
            for i in self.unrolled(unroll):
                item = self.let((turn * unroll + i) * lanes + lane, "item")
                with self.guard(count % lanes > 0, item < count):
                    yield item

    def spread(self, rows: int, columns: int, unroll: int = _LOADS_IN_FLIGHT) -> Iterator[tuple[Expr, Expr]]:
        """Deals the cells of a tile out to the block."""
        for item in self.strided(rows * columns, self.thread, self.threads, unroll):
            yield self.let(item // columns, "row"), self.let(item % columns, "column")

    def zeros(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Array:
        array = self.alloc(name, shape, dtype)
        for i in self.unrolled(math.prod(shape)):
            cell = (i // shape[1], i % shape[1]) if len(shape) == 2 else i
            array[cell] = tirx.const(0, dtype)
        return array

    def load(self, source: Array, row: Expr | None, index: Expr, count: int, ragged: bool = False) -> Array:
        """Elements [index * count, +count) of a row, in registers. If `ragged`, zeros follow its end."""
        dtype = str(source.buffer.dtype)
        values = (self.zeros if ragged else self.alloc)("loaded", (count,), dtype)
        for part, place in self._vectors(source, row, index, count, ragged):
            values[part] = source[place]
        return values

    def viewed(self, vector: Expr, dtype: str) -> Array:
        """A vector's bits in registers, as elements of another type."""
        value = reinterpreted(vector, dtype)
        values = self.alloc("viewed", (lane_count(value),), dtype)
        values[run(0, lane_count(value))] = value
        return values

    def store(
        self, target: Array, row: Expr, index: Expr, values: Sequence[Expr], ragged: bool = False
    ) -> None:
        """The inverse of `load`, which narrows f32 values to the target's type."""
        dtype = str(target.buffer.dtype)
        staged = self.alloc("stored", (len(values),), dtype)
        for i, value in enumerate(values):
            staged[i] = narrowed(self, value, dtype)
        for part, place in self._vectors(target, row, index, len(values), ragged):
            target[place] = staged[part]

    def _vectors(
        self, array: Array, row: Expr | None, index: Expr, count: int, ragged: bool
    ) -> Iterator[tuple[run, Any]]:
        """Splits an access into the widest vectors that are aligned in every row."""
        width = int(array.buffer.shape[-1])
        lanes = math.gcd(count, width, VECTOR_BYTES * 8 // array.bits)
        for offset in range(0, count, lanes):
            start = self.index(index) * count + offset
            with self.guard(ragged, start < width):
                yield run(offset, lanes), run(start, lanes) if row is None else (row, run(start, lanes))

    def across(self, value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines a 32-bit value over each run of `lanes` adjacent threads, and gives all the same result.

        The whole subgroup must get here; if `lanes` is larger, the whole block must, and not in a loop.
        """
        result, stride = self.register(value), 1
        while stride < min(lanes, self.gpu.profile.subgroup_size):
            result.value = combine(result.value, self.let(shuffle_xor(result.value, stride)))
            stride *= 2
        while stride < lanes:
            fan = min(lanes // stride, 32)
            partial = self.shared("partial", (self.threads,), element_type(value))
            partial[self.thread] = result.value
            self.barrier()
            first = self.let(self.thread - self.thread // stride % fan * stride, "first")
            result.value = partial[first]
            for i in self.unrolled(fan - 1):
                result.value = combine(result.value, partial[first + (i + 1) * stride])
            stride *= fan
        return result.value

    def prefix_sum(self, value: Expr, lanes: int) -> Expr:
        """Sums an integer over the earlier threads in this run of `lanes`. The rules of `across` hold."""
        before, total, stride = self.register(self.index(0)), self.register(value), 1
        while stride < min(lanes, self.gpu.profile.subgroup_size):
            other = self.let(shuffle_xor(total.value, stride))
            before.value = before.value + other * (self.thread // stride % 2)
            total.value, stride = total.value + other, 2 * stride
        if stride < lanes:
            totals = self.shared("totals", (self.threads,), "int32")
            totals[self.thread] = total.value
            self.barrier()
            for i in self.loop(self.thread % lanes // stride):
                before.value = before.value + totals[self.thread - (i + 1) * stride]
        return before.value

    def sum_across(self, value: Expr, lanes: int) -> Expr:
        return self.across(value, lanes, operator.add)
