"""NaN, infinities, signed zeros and the ends of integer types, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx_models.graphs import Built, Graph

FLOATS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 3, -2, 0.1, 1e5])
INTEGERS = np.int32([-(2**31), 2**31 - 1, 2**31 - 2, 0, -1, 7])
UNARY = (
    "Sign Abs Neg Floor Ceil Round Sqrt Log Exp Reciprocal Tanh Erf Sigmoid LeakyRelu ThresholdedRelu IsInf"
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    g = Graph()
    feeds = {"x": FLOATS, "n": INTEGERS, "u": np.uint8([0, 1, 255])}
    x, n, u = (g.input(name, len(array), dtype=array.dtype.name) for name, array in feeds.items())
    g.output(**{op: g.node(op, x) for op in UNARY.split()})
    g.output(
        with_zero=[g.Mul(x, 0.0), g.Mul(0.0, x), g.Div(0.0, x), g.Add(x, 0.0), g.LeakyRelu(x, alpha=0.0)],
        after_matmul=g.Mul(g.Relu(g.MatMul(g.Unsqueeze(x, [1]), [[2.0]])), 0.0),
        there_and_back=[g.Cast(g.Cast(x, to=half), to=1) for half in (10, 16)],
        wrapped=g.Less(n, g.Add(n, np.int32(1))),
        mean=g.ReduceMean(g.Reshape(g.Max(n, np.int32(2**30)), [3, 2]), [1]),
        unsigned=g.Sign(u),
    )
    with Built(g, tmp_path_factory.mktemp("edges")) as built:
        return built.model.run(feeds), dict(zip(g.outputs, built.session.run(None, feeds), strict=True))


def test_the_sign_of_nan_is_nan(results):
    np.testing.assert_array_equal(results[0]["Sign"][[5, 0, 6]], [1, np.nan, -1])


def test_every_op_agrees_down_to_the_sign_of_zero(results):
    for name, ours in results[0].items():
        theirs = results[1][name]
        np.testing.assert_allclose(ours, theirs, 1e-5 * (ours.dtype.kind == "f"), 1e-30, err_msg=name)
        if name.startswith("with_zero"):
            np.testing.assert_array_equal(*(np.signbit(x[theirs == 0]) for x in (ours, theirs)), name)
