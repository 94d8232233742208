"""Write TIR as ordinary Python: `range` unrolls, while `builder.loop` makes a loop in the kernel.

TVMScript would do the same, but its parser dominates the build time of unrolled tiles, and type
checkers cannot read it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from tvm_stack.formats import ArrayType

Expr = Any  # a TIR expression, or a Python number where one converts

OWN_KERNEL = "tvm_stack.kernel"  # marks functions that need no scheduling
USEFUL_WITH = "tvm_stack.useful_with"  # a processor's flag, without which a variant is not worth a try
_FINE_STEPS = 2**24
# Keeps the count of the longest parallel loop, which the profiler reads and clears.
_OFFER = """
@tvmstack_tasks = weak global i64 0
define linkonce_odr hidden i32 @tvmstack_offer(i64 %count) alwaysinline nounwind {
  %before = load atomic i64, ptr @tvmstack_tasks monotonic, align 8
  %most = call i64 @llvm.smax.i64(i64 %before, i64 %count)
  store atomic i64 %most, ptr @tvmstack_tasks monotonic, align 8
  ret i32 0
}
"""


def lane_count(value: Expr) -> int:
    return int(tvm.DataType(str(value.ty.dtype)).lanes)


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def reinterpreted(value: Expr, dtype: str) -> Expr:
    """The same bits, as however many elements of `dtype` they make."""
    bits = lane_count(value) * tvm.DataType(element_type(value)).bits
    return tirx.reinterpret(vector_type(dtype, bits // tvm.DataType(dtype).bits), value)


def kernel_type(array: ArrayType) -> ArrayType:
    """Kernels read bf16 by its bits, which needs no support from the device."""
    return ArrayType(array.shape, "uint16") if array.dtype == "bfloat16" else array


class Array:
    """A buffer whose item assignment emits a store. The last index may be a `run`."""

    def __init__(self, builder: "Builder", buffer: tirx.Buffer) -> None:
        self._builder, self.buffer = builder, buffer

    @property
    def bits(self) -> int:
        """The width of one element."""
        return int(tvm.DataType(str(self.buffer.dtype)).bits)

    def __getitem__(self, index: Any) -> Expr:
        return tirx.BufferLoad(self.buffer, self._indices(index))

    def __setitem__(self, index: Any, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self.buffer, value, self._indices(index)))

    def _indices(self, index: Any) -> list[Expr]:
        items = index if isinstance(index, tuple) and not isinstance(index, run) else (index,)
        return [self._index(item) for item in items]

    def _index(self, item: Any) -> Expr:
        if not isinstance(item, run):
            return self._builder.index(item)
        start, count = self._builder.index(item[0]), item[1]
        return start if count == 1 else tirx.Ramp(start, self._builder.index(1), count)


class run(tuple[Expr, int]):
    """An index that reads or writes `count` adjacent elements as one vector."""

    def __new__(cls, start: Expr, count: int) -> "run":
        return super().__new__(cls, (start, count))


class Register:
    """A variable that can be assigned again, as an accumulator is."""

    def __init__(self, builder: "Builder", value: Expr) -> None:
        self._all = run(0, lane_count(value))
        self._array = builder.alloc("register", (lane_count(value),), element_type(value))
        self.value = value

    @property
    def value(self) -> Expr:
        return self._array[self._all]

    @value.setter
    def value(self, value: Expr) -> None:
        self._array[self._all] = value


class Builder:
    """Collects one function. A loop's body must run to its end: no `break` or `return` inside it."""

    def __init__(self, index_dtype: str = "int64", private_scope: str = "global") -> None:
        self._index_dtype, self._private_scope = index_dtype, private_scope
        self._params: list[tirx.Buffer | tirx.Var] = []
        self._blocks: list[list[tirx.Stmt]] = [[]]
        self._imported: set[str] = set()

    def index(self, value: Expr) -> Expr:
        if isinstance(value, int):
            return tirx.const(value, self._index_dtype)
        return (
            value if element_type(value) in ("int64", self._index_dtype) else value.astype(self._index_dtype)
        )

    def dim(self, name: str) -> Expr:
        """A size that is read from the arguments' shapes."""
        return tirx.Var(name, self._index_dtype)

    def param(self, name: str, shape: Sequence[Expr], dtype: str = "float32") -> Array:
        self._params.append(tirx.decl_buffer([self.index(size) for size in shape], dtype, name, layout=None))
        return Array(self, self._params[-1])

    def scalar(self, name: str) -> Expr:
        """An integer parameter."""
        self._params.append(tirx.Var(name, "int64"))
        return self._params[-1]

    def alloc(self, name: str, shape: Sequence[int], dtype: str = "float32", scope: str = "") -> Array:
        """Memory private to the thread, unless a scope is given."""
        buffer = tirx.decl_buffer(
            [self.index(size) for size in shape], dtype, name, scope=scope or self._private_scope, layout=None
        )
        # Without the annotation, TVM moves a CPU buffer of 1 KiB or more to the heap.
        self.emit(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.const(1, "bool")}))
        return Array(self, buffer)

    def register(self, value: Expr) -> Register:
        return Register(self, value)

    def let(self, value: Expr, name: str = "v") -> Expr:
        """Compute a value once, here."""
        if str(value.ty.dtype) not in ("int64", self._index_dtype):
            # TVM's analyzer inlines what is bound, in exponential time on long chains, but not a load.
            return self.register(value).value
        variable = tirx.Var(name, str(value.ty.dtype))
        self.emit(tirx.Bind(variable, value))
        return variable

    def emit(self, statement: tirx.Stmt) -> None:
        self._blocks[-1].append(statement)

    def call(self, effect: Expr) -> None:
        self.emit(tirx.Evaluate(effect))

    def import_llvm(self, definitions: str) -> None:
        """Adds functions written in LLVM IR, for `call_extern`."""
        if definitions not in self._imported:
            self._imported.add(definitions)
            self.emit(
                tirx.AttrStmt(
                    self.index(0), "pragma_import_llvm", tvm.ir.StringImm(definitions), tirx.Evaluate(0)
                )
            )

    def loop(self, count: Expr, name: str = "i", kind: tirx.ForKind = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        if isinstance(count, int) and count == 0:
            return
        count = self.index(count)
        variable = tirx.Var(name, element_type(count))
        self._blocks.append([])
        yield variable
        body = self._close()
        self.emit(tirx.For(variable, tirx.const(0, element_type(count)), count, kind, body))

    def parallel(self, count: Expr, name: str = "task") -> Iterator[Expr]:
        """A loop that a CPU's threads share."""
        for first, end in self._chunks(count):
            for task in self.loop(end - first, name):
                yield self.let(first + task)

    def parallel_runs(self, rows: Expr, length: Expr, most: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A parallel loop over rows of tasks. A thread joins up to `most` that are adjacent in a row.

        It yields (row, first task, count). So few threads take long runs, and many still all have work.
        """
        for first, end in self._chunks(rows * length):
            task, end = self.register(first), self.let(end)
            for _ in self.loop(end - first, "task"):
                with self.when(task.value < end):
                    row, start = self.let(task.value // length), self.let(task.value % length)
                    count = self.let(tirx.min(tirx.min(end - task.value, length - start), most))
                    task.value = task.value + count
                    yield row, start, count

    def _chunks(self, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The thread pool runs the body once for each chunk, an even part of the range, as (first, end)."""
        count = self.let(self.index(count))
        self.import_llvm(_OFFER)
        self.call(tirx.call_extern("int32", "tvmstack_offer", count))
        with self.attribute(self.index(0), "pragma_parallel_launch_point", tirx.const(1, "int32")):
            # TVM would round a chunk's size up, and leave the last chunks empty. So it cuts a long loop,
            # which only notes the chunk's bounds, and which LLVM turns into a formula.
            end, size = self.register(self.index(0)), self.register(self.index(0))
            for i in self.loop(_FINE_STEPS, "step", tirx.ForKind.PARALLEL):
                end.value, size.value = i + 1, size.value + 1
            first = self.let((end.value - size.value) * count // _FINE_STEPS)
            yield first, end.value * count // _FINE_STEPS

    @contextmanager
    def attribute(self, node: Any, key: str, value: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._close()
        self.emit(tirx.AttrStmt(node, key, value, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._close()
        self.emit(tirx.IfThenElse(condition, body, None))

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Drops what is emitted within it, for a dry run."""
        self._blocks.append([])
        yield
        self._blocks.pop()

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before it."""
        branch = self._blocks[-1].pop()
        self._blocks.append([])
        yield
        body = self._close()
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, body))

    def finish(self) -> tirx.PrimFunc:
        function = tirx.PrimFunc(self._params, self._close())
        opaque = 8  # the op pattern that Relax never fuses
        return function.with_attr(
            {
                "tirx.noalias": True,
                "tirx.is_scheduled": True,
                "op_pattern": opaque,
                "s_tir": True,
                OWN_KERNEL: True,
            }
        )

    def _close(self) -> tirx.Stmt:
        statements = self._blocks.pop() or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
