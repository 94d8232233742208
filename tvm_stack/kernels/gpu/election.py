"""Work that needs the results of many blocks, done by the last of them and not by another launch.

No block waits for another. Which one is last varies, but what it does and the order of its sums do not.
"""

import operator
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, reinterpreted
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import address, call
from tvm_stack.kernels.gpu.schedule import power_below
from tvm_stack.ops import COUNTER_COUNT, COUNTERS


def global_barrier(b: GpuBuilder) -> None:
    """A barrier after which the block's threads also see each other's stores to global memory."""
    b.do("acquire_stores")  # within a block it orders both ways, and AMD's release would write back all of L2
    b.barrier()
    b.do("acquire_stores")


class Counters:
    """Declares the parameter. The calls of a step share it, and the step begins by zeroing it."""

    def __init__(self, b: GpuBuilder) -> None:
        self._b, self._counters = b, b.param(COUNTERS, (COUNTER_COUNT,), "int32")

    def last(self, index: Expr, arrivals: Expr, sums: int = 0) -> Iterator["Elected"]:
        """Yields in the last of the `arrivals` blocks that name this counter. It sees all their stores.

        The whole block must get here, and be done with its pool. It may then take so many `sums`.
        """
        b = self._b
        size = max(sums * (b.threads // b.gpu.profile.subgroup_size), 1)
        roomy = b.last_pool and int(b.last_pool.buffer.shape[0]) >= size
        words = b.last_pool if b.last_pool and roomy else b.shared("election", (size,), "uint32")
        b.do("release_stores")
        b.barrier()
        with b.when(tirx.EQ(b.thread, b.index(0))):
            words[0] = call("int32", "count_arrival", address(self._counters, index)).astype("uint32")
        b.barrier()
        with b.when(tirx.EQ(words[0].astype("int32") + 1, b.index(arrivals))):
            b.do("acquire_stores")
            b.barrier()  # the pool is free again
            with b.when(tirx.EQ(b.thread, b.index(0))):
                self._counters[index] = b.index(0)
            yield Elected(b, words)


class Elected:
    """The last block as one team. Threads past a power of two repeat the first ones' reads."""

    def __init__(self, b: GpuBuilder, words: Array) -> None:
        self._b, self._words, self._used = b, words, 0
        self.lanes = power_below(b.threads)

    def total(self, value: Expr) -> Expr:
        """The sum of an f32 over the lanes. In a loop, a barrier must follow."""
        b, subgroup, first = self._b, self._b.gpu.profile.subgroup_size, self._used
        self._used += b.threads // subgroup
        own = b.across(value, subgroup, operator.add)
        with b.guard(subgroup > 1, tirx.EQ(b.thread % subgroup, b.index(0))):
            self._words[first + b.thread // subgroup] = reinterpreted(own, "uint32")
        b.barrier()
        total = b.register(tirx.const(0, "float32"))
        for i in b.loop(self.lanes // subgroup):
            total.value = total.value + reinterpreted(self._words[first + i], "float32")
        return total.value
