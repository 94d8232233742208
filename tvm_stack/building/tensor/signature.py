"""What an imported graph takes and gives, and which shapes and indices it is sound for."""

import contextlib
import math

import tvm
import tvm_ffi
from tvm import relax

from tvm_stack.artifact.conditions import Term, describe
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.building.tensor.conditions import tidied
from tvm_stack.building.tensor.ranges import settle_checks
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import Size, as_term, bounded_analyzer, equal, product
from tvm_stack.ir.tensor_graph import TensorGraph


def describe_source(source: TensorSource) -> tuple[TensorSource, TensorInfo]:
    """Gives the source as it is to be compiled, with its checks settled, and its description."""
    main = source.module["main"]
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    tensors = [b.var for b in bindings if isinstance(b.var.ty, relax.TensorType)]
    if any(isinstance(b, relax.MatchCast) for b in bindings) or any(x.ty.shape is None for x in tensors):
        raise UnsupportedModelError(f"{source.name} cannot be compiled: a tensor's shape depends on values.")
    source = settle_checks(source)
    main = source.module["main"]
    graph, sizes = TensorGraph(main), []
    tvm_ffi.structural_walk(main, (tvm.ir.Constant, lambda x: sizes.append(_elements(x))))
    kinds = list(graph.result.ty.fields)[: len(source.outputs)]
    dtypes = source.output_dtypes or [str(kind.dtype.dtype) for kind in kinds]
    outputs = [
        TensorSpec(name, dtype, tuple(map(_shown, kind.shape.values)))
        for name, dtype, kind in zip(source.outputs, dtypes, kinds, strict=True)
    ]
    return source, TensorInfo(
        source.model_type,
        sum(sizes),
        source.inputs,
        tuple(outputs),
        source.dimensions,
        indices=source.indices,
        checks=source.checks,
        conditions=tidied([*source.conditions, *_conditions(graph, source)], source.dimensions),
    )


def _elements(value: relax.Expr) -> int:
    is_weight = isinstance(value.ty, relax.TensorType) and value.ty.ndim and "float" in dtype_of(value)
    return math.prod(shape_of(value)) if is_weight else 0


def _shown(size: Size) -> int | str:
    try:
        term = as_term(size)
    except ValueError:
        return "?"
    return term if isinstance(term, int) else describe(term)


def _conditions(graph: TensorGraph, source: TensorSource) -> list[Term]:
    """Kernels trust that no size is negative, and views that a reshape keeps the number of elements."""
    analyzer, found = bounded_analyzer(graph.params, source.dimensions), []
    seen: set[str] = set()
    for var in graph.order:
        if not isinstance(var.ty, relax.TensorType):
            continue
        with contextlib.suppress(ValueError):  # a size that no term can hold is left to the VM's own checks
            for size in shape_of(var):
                if not isinstance(size, int) and str(size) not in seen and not analyzer.can_prove(size >= 0):
                    found.append(Term("<=", 0, as_term(size)))
                seen.add(str(size))
            if args := graph.match(var, "reshape"):
                before, after = product(shape_of(args[0])), product(shape_of(var))
                if not equal(before, after):
                    found.append(Term("==", as_term(before), as_term(after)))
    return found
