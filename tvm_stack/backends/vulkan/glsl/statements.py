"""TIR statements as GLSL."""

import math
from typing import Any

from tvm import tirx

from tvm_stack.backends.vulkan.glsl.expressions import Expressions, callee, pointed, type_of
from tvm_stack.backends.vulkan.glsl.matrices import Matrices
from tvm_stack.backends.vulkan.glsl.memory import BUFFER_FENCE, Packed, Registers, Shared
from tvm_stack.backends.vulkan.glsl.source import Source, Unsupported
from tvm_stack.backends.vulkan.glsl.values import WORD_BITS, parse
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.intrinsics import PREFIX
from tvm_stack.kernels.gpu.shares import ONCE

_SUBGROUP_BARRIER = (
    "controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, "
    "gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);"
)
# A guess at the length of a loop with no constant bound. Long contexts take more.
_USUAL_TURNS = 16


class Statements:
    def __init__(self, source: Source, expressions: Expressions, matrix_shape: tuple[int, int, int]) -> None:
        self._source, self._expressions = source, expressions
        self._matrices = Matrices(source, expressions, matrix_shape)
        self.shared: list[Shared] = []
        self.extents: dict[str, Expr] = {}  # by axis, such as threadIdx.x; `main` must define threadIdx_x

    def write(self, statement: Any) -> None:
        source, expressions = self._source, self._expressions
        match type(statement).__name__:
            case "SeqStmt":
                for child in statement.seq:
                    self.write(child)
            case "BufferStore":
                value, first = statement.value, expressions.first_index(statement.indices)
                expressions.arrays[statement.buffer].write(first, type_of(value), expressions.lanes(value))
            case "Bind":
                expressions.bind(statement.var, statement.value)
            case "AllocBuffer":
                self._allocate(statement.buffer)
            case "DeclBuffer":
                self._alias(statement.buffer, pointed(statement.data))
            case "For":
                self._loop(statement)
            case "IfThenElse":
                with source.block(f"if ({expressions.scalar(statement.condition)})"):
                    self.write(statement.then_case)
                if statement.else_case is not None:
                    with source.block("else"):
                        self.write(statement.else_case)
            case "AttrStmt":
                if statement.attr_key == "thread_extent":
                    axis = str(statement.node.thread_tag)
                    self.extents[axis] = statement.value
                    expressions.variables[statement.node.var] = [axis.replace(".", "_")]
                self.write(statement.body)
            case "Evaluate":
                if not isinstance(statement.value, tirx.IntImm):
                    self._effect(*callee(statement.value))
            case node:
                raise Unsupported(f"the statement {node}")

    def _loop(self, loop: Any) -> None:
        source, scalar = self._source, self._expressions.scalar
        kind, name = type_of(loop.loop_var).kind, source.name(loop.loop_var.name)
        start, end = scalar(loop.min), scalar(loop.min + loop.extent)
        if not end.isdigit():
            end = source.let(kind, end, "end")
        step = "1" if loop.step is None else scalar(loop.step)
        hint = "[[unroll]] " if loop.kind == tirx.ForKind.UNROLLED else ""
        self._expressions.variables[loop.loop_var] = [name]
        bound = loop.extent.b if isinstance(loop.extent, tirx.Min) else loop.extent
        usual = 1 if loop.loop_var.name == ONCE else _USUAL_TURNS
        turns = int(bound) if isinstance(bound, tirx.IntImm) else usual
        with source.block(f"{hint}for ({kind} {name} = {start}; {name} < {end}; {name} += {step})", turns):
            self.write(loop.body)

    def _allocate(self, buffer: Expr) -> None:
        source, scope, of = self._source, str(buffer.ty.storage_scope), parse(str(buffer.dtype))
        if of.lanes > 1 or not all(isinstance(size, tirx.IntImm) for size in buffer.ty.shape):
            raise Unsupported("an array of vectors, or one whose size is not constant")
        name, size = source.name(buffer.name), math.prod(map(int, buffer.ty.shape))
        arrays, words = self._expressions.arrays, -(-size * of.bits // WORD_BITS)
        if scope in self._matrices.types:
            self._matrices.allocate(buffer, name, size)
        elif scope == "shared":
            self.shared.append(Shared(source, name, words))
            arrays[buffer] = self.shared[-1]
        elif scope != "local":
            raise Unsupported(f"an array in the scope {scope}")
        elif of.bits < WORD_BITS and size > 1:
            arrays[buffer] = Packed(source, name, words)
        else:
            arrays[buffer] = Registers(source, name, of, size)

    def _alias(self, buffer: Expr, original: Expr) -> None:
        array = self._expressions.arrays[original]
        if isinstance(array, Registers) and str(buffer.dtype) != str(original.dtype):
            raise Unsupported("a private array that is viewed as two types")
        self._expressions.arrays[buffer] = array

    def _effect(self, name: str, arguments: list[Expr]) -> None:
        if name == "tvm_storage_sync" and arguments[0].value == "shared":
            self._source.emit("barrier();")
        elif name == PREFIX + "subgroup_barrier":
            self._source.needs.add("subgroups")
            self._source.emit(_SUBGROUP_BARRIER)
        elif name in (PREFIX + "release_stores", PREFIX + "acquire_stores"):
            self._source.coherent = True
            self._source.emit(BUFFER_FENCE)
        elif name == PREFIX + "schedule_barrier":
            pass  # a hint that GLSL cannot give
        elif name.startswith(PREFIX + "matrix_"):
            self._matrices.call(name.removeprefix(PREFIX), arguments)
        else:
            raise Unsupported(f"the function {name}")
