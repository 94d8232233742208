"""Many ops in each graph, with dynamic sizes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

from tests.frontend.onnx.graphs import END, Built, Graph, element_type
from tvm_stack.errors import RequestError


def shapes_graph():
    g = Graph()
    x, ids = g.input("x:0", "batch", "n", 6), g.input("ids", "batch", "n", dtype="int64")
    batch, n = g.size(x, 0), g.size(x, 1)
    count = g.Squeeze(n)
    # How PyTorch exports `expand(batch, -1, -1)`.
    wanted = g.Concat(batch, [-1], [-1], axis=0)
    ones = g.ConstantOfShape(g.Shape(wanted), value=helper.make_tensor("one", 7, [1], [1]))
    wanted = g.Where(g.Equal(wanted, g.Mul(ones, -1)), ones, wanted)
    g.output(
        token_first=g.Concat(g.Expand(g.normal(1, 1, 6), wanted), x, axis=1),
        flattened=g.Reshape(g.Reshape(x, [-1, 3]), g.Concat(batch, [-1], [2], axis=0)),
        last=g.Slice(x, [-1], [END], [1]),
        rest=g.Slice(x, [1], [END], [1]),
        tail=g.Slice(x, [-3], [END], [1]),
        reversed=g.Slice(x, [-1], [-END], [1], [-2]),
        half=g.Slice(x, g.Div(n, 2), n, [1]),
        table=g.Slice(g.normal(9, 2), [0], n),
        counted_down=g.Range(count, 0, -2),
        over_root=g.Div(x, g.Sqrt(g.Cast(count, to=1))),
        shape=g.Shape(x),
        tiled=g.Tile(x, g.Concat([1], [2], batch, axis=0)),
        causal=g.Trilu(g.Expand(1.0, g.Concat(n, n, axis=0)), upper=0),
        mirrored=g.Pad(x, [0, 0, 2, 0, 0, -1], mode="reflect"),
        padded=g.Pad(x, g.Concat([0, 1, 0, 0], g.Mod(n, 2), [0], axis=0), 3.0),
        positions=g.Gather(g.normal(12, 2), g.CumSum(g.Cast(g.Equal(ids, 1), to=7), 1)),
        looked_up=g.Gather(g.normal(5, 2), ids),
        computed=g.Gather(g.normal(5, 2), g.Neg(g.Abs(ids))),
        largest=g.TopK(x, [2], outputs=2),
        last_largest=g.ArgMax(g.Round(x), axis=1, select_last_index=1),
        assigned=g.ScatterElements(x, g.Unsqueeze(ids, [2]), g.Slice(g.Neg(x), [0], [1], [2]), axis=2),
        pairs=g.Einsum(x, x, equation="bik,bjk->bji"),
    )
    return g


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    with Built(shapes_graph(), tmp_path_factory.mktemp("shapes")) as built:
        yield built


@pytest.mark.parametrize(("batch", "n"), [(1, 1), (3, 2), (2, 9)])
def test_shape_arithmetic_and_indices(shapes, batch, n):
    ids = np.random.default_rng(0).integers(-5, 5, (batch, n))
    assert shapes.mismatches(shapes.graph.feeds({"batch": batch, "n": n}, ids=ids)) == []


def test_a_length_or_an_index_past_its_table_is_refused(shapes):
    with pytest.raises(RequestError, match="9"):
        shapes.model.run(shapes.graph.feeds({"batch": 1, "n": 10}))
    for bad in (5, -6, 2**40):
        with pytest.raises(RequestError, match="ids"):
            shapes.model.run(shapes.graph.feeds({"batch": 1, "n": 1}, ids=[[bad]]))


def test_a_size_as_a_number_beside_a_sum_of_other_sizes(tmp_path):
    g = Graph()
    joined = g.Concat(g.input("a", 1, "past"), g.input("b", 1, "new"), axis=1)
    count = g.Cast(g.size(g.input("c", "other"), 0), to=1)
    g.output(y=g.Add(g.Mul(g.input("d", 2, 1), count), joined), past=g.Shape("a"))
    with Built(g, tmp_path) as built:
        for past in (0, 3):
            assert built.mismatches(g.feeds({"past": past, "new": 2, "other": 5})) == []


def images_graph():
    g = Graph()
    x = g.input("x", "batch", 4, "height", "width")
    line = g.ReduceMean(x, [2], keepdims=0)
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "pads": [1, 0, 1, 1]}
    doubled = g.Concat([1, 4], g.Mul(g.Slice(g.Shape(x), [2], [4]), 2), axis=0)
    g.output(
        same=g.Conv(x, g.normal(3, 4, 3, 2), g.normal(3), auto_pad="SAME_LOWER", strides=[2, 1]),
        line=g.Conv(line, g.normal(4, 2, 3), group=2, dilations=[2], pads=[3, 1]),
        up=g.ConvTranspose(
            x, g.normal(4, 1, 3, 2), group=2, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]
        ),
        largest=g.MaxPool(x, **pool),
        mean=g.AveragePool(x, **pool),
        padded_mean=g.AveragePool(x, count_include_pad=1, **pool),
        nearest=g.Resize(
            x, None, [1.0, 1, 2, 1.5], coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        ),
        linear=g.Resize(x, None, None, g.Slice(doubled, [2], [4]), mode="linear", axes=[2, 3]),
        normalized=g.BatchNormalization(x, *g.normal(3, 4), np.abs(g.normal(4))),
        grouped=g.GroupNormalization(x, *g.normal(2, 4), num_groups=2),
    )
    return g


def test_images_of_any_size(tmp_path):
    with Built(images_graph(), tmp_path) as built:
        for batch, height, width in ((1, 2, 3), (2, 7, 4)):
            assert (
                built.mismatches(built.graph.feeds({"batch": batch, "height": height, "width": width})) == []
            )


def test_edges_of_arithmetic(tmp_path):
    g = Graph()
    a, b, x = g.input("a", 4, dtype="int64"), g.input("b", 4, dtype="int64"), g.input("x", 2, 3)
    g.output(
        quotient=g.Div(a, b),
        remainder=g.Mod(a, b),
        power=g.Pow(a, g.Abs(b)),
        folded=g.Div(g.Sub(g.Shape(x), 9), 2),
        largest=g.ReduceMax(x, [1]),
        where=g.ArgMax(x, axis=1),
        log_sum=g.ReduceLogSumExp(x, [1]),
        rounded=g.Round(x),
        elu=g.Elu(x),
        masked=g.Add(x, [0, -np.inf, 0]),
        empty=g.Slice(g.Unsqueeze(x, [2]), [1], [1], [1]),
        cut=g.Pad(x, [0, -4, 0, 2], 7.0),
        certain=g.LogSoftmax(g.Mul(x, 10.0)),
    )
    with Built(g, tmp_path) as built:
        feeds = g.feeds(a=[-7, 7, 3, 2**40 + 1], b=[2, -2, 33, -1], x=[[-np.inf] * 3, [0.5, 2.5, -1e-6]])
        assert built.mismatches(feeds) == []
        np.testing.assert_allclose(
            built.model.run(feeds)["certain"][1, 1], -np.exp(-20) - np.exp(-25), rtol=1e-4
        )
        # A processor traps on these two.
        with pytest.raises(RequestError, match="divides an integer by zero"):
            built.model.run(g.feeds(a=[1, -(2**63), 0, 0], b=[0, -1, 1, 1]))


def test_functions_branches_and_loops_of_an_old_opset(tmp_path):
    g = Graph(opset=11)
    x = g.input("x", "batch", 2, 3)
    leak = helper.make_node("LeakyRelu", ["a"], ["b"])
    leak.attribute.append(helper.make_attribute_ref("alpha", 1))
    leak.attribute[0].ref_attr_name = "slope"
    nodes = [leak, helper.make_node("Clip", ["b", "", "most"], ["c"])]
    opsets = [helper.make_opsetid("", 11)]
    g.functions.append(helper.make_function("local", "Leak", ["a", "most"], ["c"], nodes, opsets, ["slope"]))
    taken, other, body = Graph(), Graph(), Graph()
    taken.output("float32", a=taken.Neg(x))
    other.output("float32", b=other.RandomNormalLike(x))
    body.input("step", dtype="int64"), body.input("going", dtype="bool"), body.input("total", "batch", 2, 3)
    body.output("bool", again="going")
    body.output("float32", sum=body.Add("total", x), each=body.Mul("total", body.Cast("step", to=1)))
    g.output(
        "float32",
        softmax=g.Softmax(x, axis=1),
        leak=[g.Leak(x, domain="local", slope=0.5), g.Leak(x, 0.25, domain="local", slope=2.0)],
        branch=g.If(
            g.Greater(g.Gather(g.Shape(x), 0), 0), then_branch=taken.graph(), else_branch=other.graph()
        ),
        loop=g.Loop(3, True, x, body=body.graph(), outputs=2),
    )
    with Built(g, tmp_path) as built:
        assert built.mismatches(g.feeds({"batch": 2})) == []


def test_a_half_precision_model_computes_in_f32(tmp_path):
    g = Graph()
    x, weight = g.input("x", "batch", 64, dtype="float16"), g.normal(64, 40, dtype="float16")
    large = g.Mul(g.MatMul(x, weight), np.float16(60000))
    g.output("float16", y=g.Cast(g.Div(g.Cast(large, to=1), 60000.0), to=element_type("float16")))
    with Built(g, tmp_path) as built:
        feeds = g.feeds({"batch": 2})
        found = built.model.run(feeds)["y"]
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, feeds["x"].astype(float) @ weight.astype(float), rtol=1e-3)
