"""The gate and the self-test look at all that a matmul with a norm writes, and not only at `out`."""

import numpy as np
import pytest

from tvm_stack.formats import FORMATS
from tvm_stack.measure.side_outputs import compare_sides
from tvm_stack.ops import Linear, Matrix, Norm

OP = Linear(Matrix(2, 8, FORMATS["f16"]), norm=Norm(2, 0.0, out_dtype="float16", inner=Norm(2, 0.0)))
INPUTS = {"norm_residual": np.float32([[0, 8]])}
RIGHT = {"out": np.float32([[3, -3]]), "stream": np.float32([[1, 7]]), "normed": np.float16([[0.2, 1.4]])}


@pytest.mark.parametrize("name", OP.side_outputs)
@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_a_wrong_side_output_is_named(name, factor):
    assert compare_sides("kernel", OP, INPUTS, RIGHT) is None
    found = compare_sides("kernel", OP, INPUTS, RIGHT | {name: RIGHT[name] * factor})
    assert found.kernel == "kernel" and found.detail.startswith(f"in `{name}`, row 0")
