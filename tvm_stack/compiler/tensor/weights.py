"""A graph's constants as the artifact's weights."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from tvm import relax

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.formats import FORMATS, Format, quantize
from tvm_stack.ir.calls import OpCall, dtype_of, operator_name, shape_of
from tvm_stack.ir.tensor_graph import Array, TensorGraph
from tvm_stack.ops import Load

_INLINE_ELEMENTS = 16  # a constant this small stays in the library
_SLICE_ELEMENTS = 1 << 22


class Constants:
    """Equal arrays are stored once."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._encoded: dict[str, list[list[Array]]] = {}

    def weight(self, array: Array, form: Format = FORMATS["f32"]) -> Weight:
        """Makes an array a weight. One with infinities, as a mask has, stays f32 whatever `form` is."""
        array = np.ascontiguousarray(array, np.float32)
        form = form if np.isfinite(array).all() else FORMATS["f32"]
        digest = hashlib.sha256(array.data).hexdigest()[:16]
        name = f"{form.name}_{'x'.join(map(str, array.shape))}_{digest}"
        self._arrays.setdefault(name, array)
        return Weight(name, array.shape, form, (Part(name, len(array)),))

    def array(self, weight: Weight) -> Array:
        return self._arrays[weight.name]

    def slices(self, weight: Weight) -> Iterator[Array]:
        array, step = self.array(weight), max(_SLICE_ELEMENTS // math.prod(weight.shape[1:]), 1)
        return (array[start : start + step] for start in range(0, len(array), step))

    def encoded(self, weight: Weight) -> Iterator[list[Array]]:
        """Gives a weight's stored arrays, in runs of rows. Raises OverflowError if they do not fit."""
        if weight.format.bits == 32:
            return ([rows] for rows in self.slices(weight))
        if weight.name not in self._encoded:  # measuring the model needs them many times
            self._encoded[weight.name] = [quantize(rows, weight.format) for rows in self.slices(weight)]
        return iter(self._encoded[weight.name])

    def store_rest(self, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
        """A rule: biases and the like are loaded too, so that several libraries hold no copies of them."""

        def loaded(x: relax.Expr) -> relax.Expr:
            if isinstance(x, relax.Tuple):
                return relax.Tuple([loaded(field) for field in x.fields])
            if (
                not graph.is_constant(x)
                or dtype_of(x) != "float32"
                or math.prod(shape_of(x)) <= _INLINE_ELEMENTS
            ):
                return x
            return graph.call(OpCall(Load(), self.weight(graph.array(x))), [], shape_of(x))

        if not operator_name(value := graph.value(var)):
            return None
        return relax.Call(value.op, [loaded(arg) for arg in value.args], value.attrs, value.ty_args)
