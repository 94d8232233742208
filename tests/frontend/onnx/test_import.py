"""What the importer makes of a file, with no build: shapes, dimensions, external data and refusals."""

import itertools
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper
from tvm import relax

from tests.frontend.onnx.graphs import MICROSOFT, Graph
from tvm_stack.artifact.conditions import describe, evaluate, nearest_sizes, unmet
from tvm_stack.artifact.tensors import Dimension, IndexRange
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.onnx import import_onnx, sizes
from tvm_stack.ir.calls import operator_name


def calls(source):
    (block,) = source.module["main"].body.blocks
    assert not any(isinstance(binding, relax.MatchCast) for binding in block.bindings)
    return [binding.value for binding in block.bindings if isinstance(binding.value, relax.Call)]


def constants(source):
    return [
        x.value.numpy()
        for call in calls(source)
        for x in call.args
        if hasattr(x, "value") and hasattr(x.value, "numpy")
    ]


def test_minilm_has_no_shape_arithmetic_left():
    source = import_onnx(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    assert source.dimensions == (Dimension("batch_size"), Dimension("sequence_length", most=512))
    assert IndexRange("input_ids", -30522, 30521) in source.indices
    assert source.conditions == ()
    for call in calls(source):
        assert call.ty.shape is not None
        assert operator_name(call) == "arange" or any(isinstance(x, relax.Var) for x in call.args)
        assert operator_name(call) not in ("concat", "shape_of", "shape_to_tensor", "strided_slice")


def test_sizes_keep_their_values_through_the_normal_form():
    rng, a, b = random.Random(0), sizes.Variable("a"), sizes.Variable("b", least=0)
    points = [{"a": x, "b": y} for x, y in itertools.product((1, 2, 7, 30), (0, 1, 12))]
    steps = [
        lambda x, y, pick: x + y,
        lambda x, y, pick: x - y,
        lambda x, y, pick: x * y,
        lambda x, y, pick: (x + 1) // 2,
        lambda x, y, pick: (4 * x - y) // 6,
        lambda x, y, pick: x // (y * y + 1),
        lambda x, y, pick: pick(x, y),
    ]
    for _ in range(60):
        pool = [(sizes.Size.of(v), [point[v.name] for point in points]) for v in (a, b)] + [
            (3, [3] * len(points))
        ]
        for step in rng.choices(steps, k=4):
            (x, xs), (y, ys) = rng.choices(pool, k=2)
            symbolic, plain = rng.choice([(sizes.minimum, min), (sizes.maximum, max)])
            size, values = step(x, y, symbolic), [step(*pair, plain) for pair in zip(xs, ys, strict=True)]
            assert [evaluate(sizes.as_term(size), point) for point in points] == values, size
            assert sizes.bounds(size)[0] <= min(values) <= max(values) <= sizes.bounds(size)[1]
            pool.append((size, values))


def test_dimensions_are_shared_by_name_and_by_use(tmp_path):
    g = Graph()
    a, b = g.input("input.1", None, "a b", 3), g.input("2", None, "a b", None)
    g.input("apart", None, -1, "?")
    g.input("stored", 3)
    g.weights.append(onnx.numpy_helper.from_array(g.normal(3), "stored"))
    g.output(y=g.Add(g.Add(a, b), "stored"))
    source = import_onnx(g.save(tmp_path))
    assert [(spec.name, spec.shape) for spec in source.inputs] == [
        ("input.1", ("input_1_0", "a_b", 3)),
        ("2", ("input_1_0", "a_b", 3)),
        ("apart", ("apart_0", "apart_1", "apart_2")),
    ]


def test_sizes_that_follow_from_others_become_conditions(tmp_path):
    g = Graph()
    new, past, mask = g.input("x", "new", 2), g.input("cache", "past", 2), g.input("mask", "past + 1", 1)
    joined = g.Concat(past, new, axis=0)
    image = g.input("image", 1, 1, "side", 4)
    g.output(
        masked=g.Mul(joined, mask),
        positions=g.Slice(g.normal(64, 2), g.size(past, 0), g.size(joined, 0)),
        blocks=g.SpaceToDepth(g.Conv(image, g.normal(1, 1, 3, 1)), blocksize=2),
    )
    source = import_onnx(g.save(tmp_path))
    assert "past_plus_1 == new + past" in map(describe, source.conditions)
    ranges = {d.name: (d.least, d.most) for d in source.dimensions}
    assert (ranges["past"], ranges["side"][0]) == ((0, 64), 3)
    good = {"new": 4, "past": 60, "past_plus_1": 64, "side": 6}
    assert unmet(source.conditions, good) is None
    assert "new + past <= 64" in unmet(source.conditions, good | {"new": 5, "past_plus_1": 65})
    assert "side is 7" in unmet(source.conditions, good | {"side": 7})
    assert unmet(source.conditions, nearest_sizes(source.conditions, ranges, dict.fromkeys(good, 5))) is None


def test_work_on_constants_is_folded_even_by_ops_that_are_not_supported(tmp_path):
    g = Graph()
    places = g.Cast(g.NonZero([0, 1, 1]), to=1)
    g.output(y=g.Add(g.input("x", "n", 2), g.Relu(g.DequantizeLinear(g.QuantizeLinear(places, 0.5), 1.5))))
    g.RandomNormal(shape=[1])  # which nothing reads
    source = import_onnx(g.save(tmp_path))
    assert [*map(operator_name, calls(source))] == ["add"]
    assert constants(source)[0].tolist() == [[3, 6]]


def test_one_error_lists_every_op_with_its_nodes(tmp_path):
    g = Graph()
    x, inner = g.input("x", 2, 2), Graph()
    inner.output(y=inner.Det(x, name="inside"))
    found = g.NonZero(g.Foo(g.Foo(x, domain="local", name="first"), domain="local", name="second"))
    branch = g.If(g.Cast(found, to=9), then_branch=inner.graph(), else_branch=inner.graph())
    g.output(y=[branch, g.RandomNormalLike(x), g.ConcatFromSequence(g.SplitToSequence(x), axis=0)])
    with pytest.raises(UnsupportedModelError) as error:
        import_onnx(g.save(tmp_path))
    for words in ("local.Foo (first, second)", "Det (inside)", "depends on the data", "random", "sequences"):
        assert words in str(error.value)


def _pool(g, x, **attributes):
    return g.AveragePool(g.Reshape(x, [1, 1, 4]), kernel_shape=[2], dilations=[2], strides=[2], **attributes)


def _branch(g, x):
    inner = Graph()
    inner.output(y=x)
    return g.If(g.Greater(g.ReduceSum(x), 0.0), then_branch=inner.graph(), else_branch=inner.graph())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda g, x: g.Reshape(x, g.Abs(g.input("s", 1, dtype="int64"))),
            "shape must be known .* values of s",
        ),
        (_branch, "condition must be known .* values of x"),
        (lambda g, x: g.input("text", 1, dtype="object"), r"An input \(text\): it needs string"),
        (lambda g, x: g.Gather(x, 2), "indices run from 2 to 2, outside an axis of 2"),
        (lambda g, x: g.Add(x, g.normal(3)), "sizes 2 and 3 to be equal"),
        (lambda g, x: g.Add(x, 1), "float32 and int64"),
        (lambda g, x: g.Reshape(x, [3]), "sizes 4 and 3 to be equal"),
        (lambda g, x: g.FastGelu(x, domain=MICROSOFT, novel=1), "attribute novel = 1 is not supported"),
        (lambda g, x: _pool(g, x, auto_pad="SAME_UPPER"), "pad a dilated window differently"),
        (lambda g, x: _pool(g, x, ceil_mode=1, count_include_pad=1), "past the padding differently"),
        (lambda g, x: g.Abs(x, x), "input number 2 is not supported"),
        (lambda g, x: g.Transpose(x, perm=[0, 0]), "not valid"),
    ],
)
def test_a_node_is_refused_with_its_reason(tmp_path, capfd, make, words):
    g = Graph()
    g.output(y=make(g, g.input("x", 2, 2)))
    with pytest.raises(UnsupportedModelError, match=words):
        import_onnx(g.save(tmp_path))
    assert capfd.readouterr() == ("", "")


def test_the_reference_adds_up_bytes_exactly(tmp_path):
    g = Graph()
    g.output(y=g.MatMulInteger(g.input("x", 2, 64, dtype="uint8"), np.full((64, 3), 127, np.int8)))
    found = import_onnx(g.save(tmp_path)).reference({"x": np.full((2, 64), 255, np.uint8)})["y"]
    assert (found == 255 * 127 * 64).all()


def with_external_data(folder):
    g = Graph()
    weight = g.normal(40, 40)
    g.output(y=g.MatMul(g.input("x", "n", 40), weight))
    folder.mkdir(parents=True)
    return g.save(folder, save_as_external_data=True, location="weights.bin"), weight


def test_external_data_in_a_hub_cache(tmp_path):
    path, weight = with_external_data(tmp_path / "snapshots" / "commit" / "onnx")
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    source = import_onnx(path)
    np.testing.assert_array_equal(constants(source)[0], weight)
    np.testing.assert_array_equal(source.reference({"x": np.eye(40, dtype=np.float32)})["y"], weight)


def test_a_tensor_past_the_first_4_gib_of_its_file(tmp_path):
    path, weight = with_external_data(tmp_path / "model")
    model = onnx.load(path, load_external_data=False)
    next(x for x in model.graph.initializer[0].external_data if x.key == "offset").value = str(2**32 + 2)
    path.write_bytes(model.SerializeToString())
    with (path.parent / "weights.bin").open("wb") as sparse:
        sparse.seek(2**32 + 2)
        sparse.write(weight.tobytes())
    np.testing.assert_array_equal(constants(import_onnx(path))[0], weight)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_inside_the_folder(tmp_path, way):
    path, _ = with_external_data(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    location = {"parent": "../outside.bin", "absolute": str(outside), "link": "link"}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(SourceError, match="outside the model's folder"):
        import_onnx(path)


def _rewired(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.node[0].input[0] = model.graph.node[1].output[0]
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(b""), "no graph"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.with_name("weights.bin").unlink(), "weights.bin, which is missing"),
        (lambda path: path.with_name("weights.bin").write_bytes(b"abc"), "has 3 bytes.* ends at 6,400"),
        (_rewired, "nothing makes its tensor"),
    ],
)
def test_a_damaged_model(tmp_path, damage, words):
    path, _ = with_external_data(tmp_path / "model")
    damage(path)
    with pytest.raises(SourceError, match=words):
        import_onnx(path)


def test_a_function_that_calls_itself(tmp_path):
    g = Graph()
    call = helper.make_node("Again", ["a"], ["b"], domain="local")
    g.functions.append(helper.make_function("local", "Again", ["a"], ["b"], [call], []))
    g.output(y=g.Again(g.input("x", 1), domain="local"))
    with pytest.raises(SourceError, match="calls itself"):
        import_onnx(g.save(tmp_path))
