"""Checking a kernel's side outputs. Their reference starts from `out` as it came, so errors do not add up."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from tvm_stack.measure.compare import Array, Disagreement, as_floats, compare, within
from tvm_stack.ops import Linear, Op


def compare_sides(
    kernel: str, op: Op, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> Disagreement | None:
    if not op.side_outputs:
        return None
    with np.errstate(all="ignore"):
        results = op.side_results(as_floats(outputs["out"]), inputs)
    for name, values in results.items():
        dtype = op.norm.out_dtype if isinstance(op, Linear) and op.norm and name == "normed" else "float32"
        if found := compare(kernel, as_floats(outputs[name]), within(values, dtype)):
            return replace(found, detail=f"in `{name}`, {found.detail}")
    return None
