"""An index out of range is an error wherever ONNX Runtime raises one, also if the graph computes it."""

import pytest

from tests.frontend.onnx.graphs import Built, Graph
from tvm_stack.building.tensor.signature import describe_source
from tvm_stack.errors import RequestError
from tvm_stack.frontend.onnx import import_onnx

# Each op gets its values, negated, from the input of its name. The rest are the least and the most allowed.
OPS = {
    "Gather": (lambda g, x, i: g.Gather(g.normal(4, 3), i), -4, 3),
    "GatherElements": (lambda g, x, i: g.GatherElements(x, g.Unsqueeze(i, [1]), axis=1), -5, 4),
    "GatherND": (lambda g, x, i: g.GatherND(x, g.Unsqueeze(i, [1]), batch_dims=1), -5, 4),
    "ScatterElements": (
        lambda g, x, i: g.ScatterElements(x, g.Unsqueeze(i, [1]), g.normal(2, 1), axis=1),
        -5,
        4,
    ),
    "ScatterND": (
        lambda g, x, i: g.ScatterND(x, g.Concat([[0], [1]], g.Unsqueeze(i, [1]), axis=1), [7.0, 8.0]),
        -5,
        4,
    ),
    "ReverseSequence": (lambda g, x, i: g.ReverseSequence(x, i, batch_axis=0, time_axis=1), 0, 5),
    "RNN": (
        lambda g, x, i: g.RNN(
            g.input("steps", 3, 2, 1),
            g.normal(1, 2, 1),
            g.normal(1, 2, 2),
            None,
            g.Cast(i, to=6),
            hidden_size=2,
        ),
        0,
        3,
    ),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    g = Graph()
    x = g.input("x", 2, "n")
    for name, (op, *_) in OPS.items():
        g.output(**{f"{name}_": op(g, x, g.Neg(g.input(name, 2, dtype="int64")))})
    for name in ("Div", "Mod"):
        g.output(**{f"{name}_": g.node(name, [7, -7], g.Add(g.input(name, 2, dtype="int64"), 2))})
    with Built(g, tmp_path_factory.mktemp("indices")) as built:
        yield built


def feeds(built, **given):
    return built.graph.feeds({"n": 5}, **(dict.fromkeys(OPS, (-1, -1)) | given))


@pytest.mark.parametrize("op", OPS)
def test_the_ends_of_the_range_run_and_what_lies_beyond_them_is_an_error(built, op):
    _, least, most = OPS[op]
    assert not built.mismatches(feeds(built, **{op: [-least, -most]}))
    for bad in (least - 1, most + 1, *[2**33, 1 - 2**63] * (op != "RNN")):
        inputs = feeds(built, **{op: [-1, -bad]})
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            built.session.run(None, inputs)
        with pytest.raises(RequestError, match=f"{op} in .* {bad}, which must be from {least} to {most}"):
            built.model.run(inputs)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_an_integer_division_by_zero_is_an_error(built, op):
    with pytest.raises(RequestError, match=f"{op} in .* divides an integer by zero"):
        built.model.run(feeds(built, **{op: [1, -2]}))


def test_indices_that_cannot_be_out_of_range_get_no_check(tmp_path):
    g = Graph()
    x, ids, table = g.input("x", "n", 4), g.input("ids", "n", dtype="int64"), g.normal(4, 3)
    chosen = [ids, g.ArgMax(x, axis=1), g.TopK(x, [2], outputs=2)[1], g.Clip(g.Neg(ids), 0, 3), g.Mod(ids, 4)]
    g.output(rows=[g.Gather(table, indices) for indices in chosen])
    assert not describe_source(import_onnx(g.save(tmp_path)))[1].checks
