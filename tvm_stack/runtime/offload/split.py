"""Which weights stay in host memory, and what that costs on each side."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Library, Parameter, Quantizer
from tvm_stack.formats import ArrayType
from tvm_stack.ops import Embed, GroupedLinear, Linear
from tvm_stack.runtime.memory import byte_size
from tvm_stack.runtime.specs import kernel_ops
from tvm_stack.support import host

GIB = 2**30
# From so many rows for each matrix on, a copy to the card is taken to cost less than the CPU's arithmetic.
# It is llama.cpp's number for the same choice.
_COPIED_ROWS = 32
_ACTIVATION_COPIES = 6  # on the host: staged with room to double, as they came, as f32, and the last ones

Kind = Literal["table", "experts", "matrix"]


class Twin(NamedTuple):
    """The same matmul in a CPU's library."""

    parameter: Parameter
    op: Linear | GroupedLinear
    quantizer: Quantizer | None


@dataclass(frozen=True)
class Moved:
    """A parameter of the GPU's library that stays on the host."""

    index: int
    kernel: str
    op: Linear | GroupedLinear | Embed
    twin: Twin | None

    @property
    def share(self) -> float:
        """How much of it one token reads."""
        if isinstance(self.op, GroupedLinear):
            return self.op.k / self.op.experts
        return 0 if isinstance(self.op, Embed) else 1

    @property
    def kind(self) -> Kind:
        return "matrix" if self.share == 1 else "experts" if self.share else "table"


@dataclass(frozen=True)
class Split:
    moved: tuple[Moved, ...]
    host: Library | None  # the CPU's library, which has the twins
    copies: bool  # a matrix that has a twin is also kept in the GPU's layout, for long steps
    # What the weights made room for. They are the defaults of the options with these names.
    max_context: int | None = None
    step_tokens: int | None = None

    def on_cpu(self, moved: Moved, tokens: float) -> bool:
        """Whether the CPU multiplies so many tokens by the matrix. If not, it is copied to the card."""
        return bool(moved.twin) and not (self.copies and tokens * moved.share >= _COPIED_ROWS)

    @property
    def copied(self) -> list[Moved]:
        """The matrices that some steps copy to the card."""
        return [each for each in self.moved if each.kind != "table" and (self.copies or not each.twin)]

    @property
    def key(self) -> str:
        """Equal for splits that run the same code, so that one self-test serves them all."""
        kernels = sorted({(each.kernel, bool(each.twin)) for each in self.moved})
        cpu = self.host and (self.host.file, host.processor_name())
        return hashlib.sha256(repr((kernels, self.copies, cpu)).encode()).hexdigest()[:8]

    def window(self, library: Library) -> tuple[ArrayType, ...]:
        """Buffers on the card that hold the arrays of any one matrix that is copied."""
        sizes = (map(byte_size, library.parameters[each.index].arrays) for each in self.copied)
        return tuple(ArrayType((max(column),), "uint8") for column in zip_longest(*sizes, fillvalue=0))

    def resident(self, library: Library) -> tuple[Parameter, ...]:
        gone = {each.index for each in self.moved}
        return tuple(each for index, each in enumerate(library.parameters) if index not in gone)

    def on_card(self, library: Library) -> Library:
        """The library as the card's memory plan sees it."""
        window = [Parameter("that is copied to the card", arrays)] if (arrays := self.window(library)) else []
        return replace(library, parameters=(*self.resident(library), *window))

    @property
    def weight_bytes(self) -> int:
        """As the artifact stores them, which no library or variant changes."""
        return sum(each.op.matrix.stored_bytes for each in self.moved)

    def host_bytes(self, library: Library, tokens: int) -> int:
        """The weights in each of their layouts, and the activations that cross in a step of that length."""
        layouts = [library.parameters[each.index] for each in self.copied]
        layouts += [each.twin.parameter for each in self.moved if each.twin]
        tables = sum(each.op.matrix.stored_bytes for each in self.moved if each.kind == "table")

        def activations(moved: Moved) -> float:
            op, matrix = moved.op, moved.op.matrix
            if isinstance(op, Embed):
                return tokens * matrix.columns
            rows = tokens if self.on_cpu(moved, tokens) else min(tokens, _COPIED_ROWS / moved.share)
            return rows * (matrix.columns * getattr(op, "inputs", 1) + matrix.rows * moved.share)

        crossing = int(4 * _ACTIVATION_COPIES * max(map(activations, self.moved)))
        return tables + crossing + sum(byte_size(array) for each in layouts for array in each.arrays)


def movable(library: Library, cpu: Library | None) -> list[Moved]:
    """In the order in which they leave the card: first those of which a token reads the least.

    Experts go layer by layer, as a layer's two matmuls then share a crossing. Other matrices go largest
    first, which frees the most for each crossing.
    """
    ops, twins = kernel_ops(library), _twins(cpu) if cpu else {}
    found, slots = [], library.variants.slots if library.variants else ()
    for index, parameter in enumerate(library.parameters):
        op = ops.get(parameter.kernel) if parameter.kernel in slots else None
        if isinstance(op, Embed) and op == Embed(op.matrix):
            found.append(Moved(index, str(parameter.kernel), op, None))
        elif isinstance(op, Linear | GroupedLinear):
            twin = twins.get(parameter.weight)
            found.append(Moved(index, str(parameter.kernel), op, twin if _is_twin(op, twin) else None))

    def shape(moved: Moved) -> tuple[object, ...]:
        return moved.kind, moved.op.matrix.rows, moved.op.matrix.columns

    # A matrix that has no other of its size, as the output head, would only give its place to the window.
    counts = Counter(map(shape, found))
    found = [each for each in found if each.kind != "matrix" or counts[shape(each)] > 1]
    return sorted(found, key=lambda each: (each.share, -each.op.matrix.stored_bytes * (each.share == 1)))


def _twins(cpu: Library) -> dict[str, Twin]:
    """By their weights' names."""
    ops, quantizers = kernel_ops(cpu), {each.matmul: each for each in cpu.quantizers}
    return {
        each.weight: Twin(each, op, quantizers.get(str(each.kernel)))
        for each in cpu.parameters
        if isinstance(op := ops.get(each.kernel or ""), Linear | GroupedLinear)
    }


def with_linear(op: Linear | GroupedLinear, **fields: Any) -> Linear | GroupedLinear:
    """A GroupedLinear keeps those fields in its `linear`."""
    if isinstance(op, GroupedLinear):
        return replace(op, linear=replace(op.linear, **fields))
    return replace(op, **fields)


def _is_twin(op: Linear | GroupedLinear, twin: Twin | None) -> bool:
    """The two may differ only in what `HostMatmul` makes up for. With any other field, the GPU computes."""
    if not twin:
        return False
    own = op.linear if isinstance(op, GroupedLinear) else op
    outputs = [own.out_dtype, *([own.norm.out_dtype] if own.norm else [])]
    widths = [(own.x_dtype, own.matrix.columns), *((dtype, own.matrix.outputs) for dtype in outputs)]
    if any(dtype != "float32" and width % 2 for dtype, width in widths):  # activations cross as whole words
        return False
    made_up = {"x_dtype": "float32", "out_dtype": "float32", "rounds_to": "", "norm": None}
    return twin.op == with_linear(op, quantized_input=bool(twin.quantizer), **made_up)
