"""What every op defines: its kernel's parameters, a NumPy reference, a tolerance and a cost."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import msgspec
from numpy.typing import NDArray

from tvm_stack.ops.tolerance import rounding_error

Array = NDArray[Any]
T = TypeVar("T")

# Parameters that a kernel may have after its inputs, in this order. Its caller supplies them.
DETERMINISTIC = "deterministic"  # 1 to sum in the same order whatever the batch, or 0
COUNTERS = "counters"  # int32 [COUNTER_COUNT]: zeros, which a kernel may count in and must leave as zeros
SCRATCH = "scratch"  # memory of a fixed shape or with a row for each token, of no meaning outside the call
COUNTER_COUNT = 4096


class Cost(msgspec.Struct, frozen=True):
    """The least that a call must do."""

    bytes: int
    operations: int = 0  # a product and its sum are two; 0 where they are not counted
    arithmetic: str = "f32"


@dataclass(frozen=True)
class Call:
    """The arrays that one call of a kernel gets, by the names of its parameters and `out`."""

    shapes: Mapping[str, tuple[int, ...]]
    sizes: Mapping[str, int]  # in bytes; an array that is passed twice counts once
    read: Callable[[str], Array]
    on_cpu: bool

    def bytes_of(self, *names: str) -> int:
        return sum(self.sizes.get(name, 0) for name in names)


class Op(msgspec.Struct, frozen=True, tag=True, tag_field="op", omit_defaults=True):
    """A spec holds all that a kernel is generated from. Artifacts store it as JSON.

    Each op's docstring gives the shapes of its kernel's parameters, in order, and `?` marks an optional one.
    Arrays are f32 unless it says otherwise. `matrix` stands for the arrays of the target's own layout. An
    `out_dtype` other than f32 means that `out` is what Narrow would make of the result.
    """

    name: ClassVar[str]  # begins the name of each of its kernels

    @property
    def parameters(self) -> list[str]:
        """The names of its kernel's inputs, in order."""
        return ["x"]

    @property
    def side_outputs(self) -> list[str]:
        """The names of its kernel's other outputs, which come just before `out`."""
        return []

    @property
    def precision(self) -> str:
        """The coarsest type that its result passes through."""
        return "float32"

    def bind(self, inputs: Sequence[T]) -> dict[str, T]:
        """Names the first arguments of a call, given one for each parameter."""
        return dict(zip(self.parameters, inputs[: len(self.parameters)], strict=True))

    def reference(self, *args: Any, **kwargs: Any) -> Array:
        """What the op means, in NumPy. It takes the inputs by their names."""
        raise NotImplementedError

    def result(self, inputs: Mapping[str, Array], out_shape: Sequence[int]) -> Array:
        """The reference's result for a call whose output has that shape."""
        return self.reference(**inputs)

    def side_results(self, out: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The side outputs before any narrowing, for a call that gave `out`. It reads no matrix."""
        return {}

    def tolerance(self, values: Array) -> Array:
        """How far a kernel may be from each of the reference's [rows, columns] values."""
        return rounding_error(values, self.precision)

    def cost(self, call: Call) -> Cost:
        return Cost(sum(call.sizes.values()), self.operations(call))

    def operations(self, call: Call) -> int:
        return 0


def present(**flags: object) -> list[str]:
    """The names of those optional parameters whose flags are set."""
    return [name for name, flag in flags.items() if flag]
