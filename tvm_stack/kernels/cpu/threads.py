"""A parallel loop whose threads take over each other's tasks.

Cores differ in speed: by design, or because something else shares them. With equal shares, all wait for
the slowest.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.kernels.cpu.vector import import_llvm

_MOST_RUNS = 512  # a thread looks at every run's flag before it leaves

# TIR has no atomic operation for CPUs. The look before the exchange spares a taken flag's cache line.
_CLAIM = """
define linkonce_odr hidden i32 @tvmstack_claim(ptr %flag) alwaysinline nounwind {
  %seen = load atomic i8, ptr %flag monotonic, align 1
  %free = icmp eq i8 %seen, 0
  br i1 %free, label %try, label %taken
try:
  %old = atomicrmw xchg ptr %flag, i8 1 monotonic, align 1
  %won = icmp eq i8 %old, 0
  %result = zext i1 %won to i32
  ret i32 %result
taken:
  ret i32 0
}
"""


@contextmanager
def all_threads(b: Builder) -> Iterator[None]:
    """Every thread runs what is within, and takes its share of each parallel loop there without waiting."""
    with b.attribute(b.index(0), "pragma_parallel_launch_point", tirx.const(1, "int32")):
        yield


def shared_tasks(b: Builder, count: Expr, grain: Expr = 1) -> Iterator[Expr]:
    """Yields each task once, in runs of at least `grain`.

    A thread goes through its own share in order. Then it works back from there, through what others have
    not begun.
    """
    count = b.index(count)
    runs = b.let(tirx.min(tirx.ceildiv(count, b.index(grain)), _MOST_RUNS))
    flags = b.alloc("flags", (_MOST_RUNS,), "int8")
    for i in b.loop(runs):
        flags[i] = tirx.const(0, "int8")
    import_llvm(b, _CLAIM)
    with all_threads(b):
        own_end, own = b.register(b.index(0)), b.register(b.index(0))
        for i in b.parallel(runs):
            own_end.value, own.value = i + 1, own.value + 1
        for turn in b.loop(runs, "turn"):
            place = own_end.value + tirx.Select(turn < own.value, turn - own.value, runs - 1 - turn)
            which = b.let(tirx.Select(tirx.all(turn >= own.value, place >= runs), place - runs, place))
            with b.when(tirx.call_extern("int32", "tvmstack_claim", tirx.address_of(flags[which])) != 0):
                first = b.let(which * count // runs)
                for task in b.loop((which + 1) * count // runs - first, "task"):
                    yield b.let(first + task)
