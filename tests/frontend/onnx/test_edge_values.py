"""NaN, infinities, signed zeros and the ends of integer types, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontend.onnx.graphs import Built, Graph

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


def test_a_sequence_of_no_steps_ends_in_the_state_that_onnx_runtime_gives(tmp_path):
    g = Graph()
    x, lengths, first = g.input("x", 1, 2, 1), g.input("lengths", 2, dtype="int32"), g.normal(1, 2, 2)
    for op, gates, states in (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)):
        weights = g.normal(1, 2 * gates, 1), g.normal(1, 2 * gates, 2), None
        g.output(
            **{op: g.node(op, x, *weights, lengths, *[first] * states, hidden_size=2, outputs=1 + states)}
        )
    with Built(g, tmp_path) as built:
        assert not built.mismatches(g.feeds(lengths=[0, 1]))


def test_a_graph_that_folds_to_a_constant_builds(tmp_path):
    g = Graph()
    g.output(y=g.Range(1.0, 5.0, 2.0))
    with Built(g, tmp_path) as built:
        assert built.model.run({})["y"].tolist() == [1, 3]


def test_the_sign_of_nan_is_nan(results):
    np.testing.assert_array_equal(results[0]["Sign"][[5, 0, 6]], [1, np.nan, -1])


def test_every_op_agrees_down_to_the_sign_of_zero(results):
    for name, ours in results[0].items():
        theirs = results[1][name]
        np.testing.assert_allclose(ours, theirs, 1e-5 * (ours.dtype.kind == "f"), 1e-30, err_msg=name)
        if name.startswith("with_zero"):
            np.testing.assert_array_equal(*(np.signbit(x[theirs == 0]) for x in (ours, theirs)), name)
