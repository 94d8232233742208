"""Each way that a PyTorch model comes, and each reason to refuse one."""

import numpy as np
import pytest
import torch
from torch import nn

import tvm_stack
from tests.command_line import in_process
from tests.frontend.torch.building import CPU, assert_same, expected, noise, randomized
from tests.frontend.torch.running import run
from tvm_stack import torch_backend
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import BuildError, RequestError, SourceError, UnsupportedModelError
from tvm_stack.frontend.torch import context, pointwise  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        return self.layers(x)


@pytest.fixture
def build(tmp_path):
    return lambda model, **options: tvm_stack.build(model, CPU, output=tmp_path / "a", **options)


def test_an_exported_file_keeps_its_dimensions_and_their_limits(build, tmp_path):
    module = Function(lambda x: x[:, ::2] - x[:, 1::2])
    shapes = {"x": {0: torch.export.Dim("rows", max=6), 1: 2 * torch.export.Dim("half", max=50)}}
    path = tmp_path / "a modèle.pt2"
    torch.export.save(torch.export.export(module, (noise(2, 8),), dynamic_shapes=shapes), path)
    inputs = {"x": noise(6, 14)}
    with tvm_stack.load(build(path)) as model:
        assert_same(model.run(inputs), expected(module, inputs))
        for shape, reason in (((7, 8), "6"), ((2, 9), "x_1 is 9")):
            with pytest.raises(RequestError, match=reason):
                model.run({"x": noise(*shape)})


def test_sizes_that_take_another_path_are_refused_and_mixed_rows_are_never_batched(build):
    def branching(x):
        x = x - x.mean(0)
        return x + 1 if x.shape[1] % 3 == 0 else x * 5 if x.shape[1] == 1 else x

    artifact = build(Function(branching), example_inputs=noise(2, 4))
    with tvm_stack.load(artifact) as model:
        assert not model.info.batched
        inputs = {"x": noise(5, 8)}
        assert_same(model.run(inputs), expected(Function(branching), inputs))
        for columns in (1, 6):
            with pytest.raises(RequestError, match="x_1"):
                model.run({"x": noise(2, columns)})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_module_in_training_mode_and_half_precision_is_built_for_inference_and_left_alone(build, dtype):
    module, x = randomized(Small()).to(getattr(torch, dtype)).train(), noise(4, 5).to(getattr(torch, dtype))
    (outputs,) = run(build(module, example_inputs=(x,)), [{"x": x}])
    assert module.training and module.layers[1].num_batches_tracked == 0
    assert outputs["output"].dtype.name == dtype
    wanted = expected(module.float().eval(), {"x": x.float()})
    assert_same({"output": outputs["output"].astype(np.float32)}, wanted, 5e-3)


def test_torchscript_is_converted_or_refused_with_the_recipe(build, tmp_path):
    module, inputs = randomized(Small()), {"x": noise(7, 5)}
    torch.jit.save(torch.jit.script(module), path := tmp_path / "model.pt")
    with pytest.raises(SourceError, match=r"--example-inputs.*torch\.export\.save"):
        build(path)
    np.savez(tmp_path / "inputs.npz", x=noise(4, 5, seed=1))
    done = in_process(
        "build", path, "--target", CPU, "--example-inputs", "inputs.npz", "-o", "a", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert_same(run(tmp_path / "a", [inputs])[0], expected(module, inputs))


def test_one_error_lists_every_op_that_is_missing_with_its_module(build, tmp_path):
    steps = {"gamma": torch.lgamma, "noise": lambda x: x + torch.rand_like(x), "rare": lambda x: x.nonzero()}
    module = nn.Sequential()
    for name, step in steps.items():
        module.add_module(name, Function(step))
    with pytest.raises(UnsupportedModelError, match=r"lgamma.* in gamma; rand.* in noise; nonzero.* in rare"):
        build(module, example_inputs=noise(2, 3))
    assert not list(tmp_path.iterdir())


def test_a_wrong_import_is_caught_by_the_build(build, monkeypatch):
    monkeypatch.setitem(context.CONVERTERS, "sin", context.CONVERTERS["tanh"])
    with pytest.raises(UnsupportedModelError, match=r"does not reproduce it.*output is off by"):
        build(Function(torch.sin), example_inputs=noise(2, 3), dynamic_shapes=False)


def test_what_is_no_model_or_does_not_apply_gets_a_reason(build, tmp_path):
    torch.save(Small().state_dict(), weights := tmp_path / "weights.pt")
    (damaged := tmp_path / "cut.pt2").write_bytes(weights.read_bytes()[:100])
    for model, options, kind, reason in [
        (weights, {}, SourceError, "holds no graph"),
        (damaged, {}, SourceError, "damaged"),
        (tmp_path / "absent.onnx", {}, SourceError, "no file"),
        (torch.sin, {}, SourceError, r"torch\.nn\.Module"),
        (Small(), {}, SourceError, "needs `example_inputs`"),
        (Small(), {"example_inputs": noise(2, 9)}, SourceError, "fails on its example inputs"),
        (Small(), {"example_inputs": noise(2, 5), "kv": "q8"}, BuildError, "--kv does not apply"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            {"example_inputs": noise(2)},
            UnsupportedModelError,
            "export",
        ),
    ]:
        with pytest.raises(kind, match=reason):
            build(model, **options)


def test_torch_compile_follows_new_sizes_and_changed_weights_and_refuses_gradients(monkeypatch):
    built, real = [], tvm_stack.api.build

    def counted(*args, **options):
        built.append(read_manifest(folder := real(*args, **options)))
        return folder

    monkeypatch.setattr(tvm_stack.api, "build", counted)
    module = randomized(Small())
    compiled = torch.compile(module, backend="tvmstack", options={"target": CPU})
    for rows in (2, 3, 9):
        torch.testing.assert_close(compiled(noise(rows, 5)), module(noise(rows, 5)))
    assert len(built) == 2 and [spec.shape for spec in built[1].tensors.inputs] == [("batch", 5)]
    module.layers[0].weight.data.mul_(2)
    torch.testing.assert_close(result := compiled(noise(4, 5)), module(noise(4, 5)))
    with pytest.raises(UnsupportedModelError, match="inference"):
        result.sum().backward()


def test_torch_compile_follows_any_edit_of_one_element_and_builds_only_for_those(monkeypatch):
    module, ids = nn.Embedding(64, 64).requires_grad_(False), torch.tensor([7, 8])
    module.weight.data = torch.from_numpy(outside := module.weight.numpy().copy())
    compiled = torch.compile(module, backend="tvmstack", options={"target": CPU})
    assert torch.equal(compiled(ids), module(ids))
    module.weight.data[7, 5] = 1.0
    assert torch.equal(compiled(ids), module(ids))
    outside[8, [3, 9]] = outside[8, [9, 3]]
    assert torch.equal(compiled(ids), module(ids))
    monkeypatch.delattr(tvm_stack.api, "build")
    module.weight.mul_(1)
    assert torch.equal(compiled(ids), module(ids))
    with pytest.raises(RequestError, match="64"):
        compiled(torch.tensor([7, 64]))


def test_torch_compile_with_frozen_weights_still_follows_the_edits_that_torch_counts():
    module = nn.PReLU().requires_grad_(False)
    compiled = torch.compile(module, backend="tvmstack", options={"target": CPU, "freezing": True})
    for _ in range(2):
        torch.testing.assert_close(compiled(noise(9)), module(noise(9)))
        module.weight.mul_(2)


def test_torch_compile_carries_sizes_and_numbers_across_a_break_in_the_graph():
    def function(x, factor):
        rows, y = x.shape[0] * 2, x.sin() * factor
        torch._dynamo.graph_break()
        return y.reshape(rows, -1)

    compiled = torch.compile(function, backend="tvmstack", dynamic=True, options={"target": CPU})
    for x, factor in ((noise(3, 4), 0.5), (noise(5, 4), -2.25)):
        torch.testing.assert_close(compiled(x, factor), function(x, factor))


def test_a_module_that_keeps_state_is_refused_and_keeps_it(build):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return x + self.calls.add_(1)

    with pytest.raises(UnsupportedModelError, match="changes calls in place"):
        build(module := Counter(), example_inputs=noise(2), dynamic_shapes=False)
    assert module.calls == 0


def test_constants_that_are_infinite_or_empty_are_kept_as_they_are(build):
    mask = torch.full((6, 6), -torch.inf).triu(1)
    module = Function(lambda x: {"added": x + mask, "rows": mask[x.argmax(1)], "nothing": torch.zeros(0, 2)})
    inputs = {"x": noise(6, 6)}
    artifact = build(module, quant="q8", example_inputs=inputs, dynamic_shapes=False)
    assert_same(run(artifact, [inputs])[0], expected(module, inputs))


def test_threads_that_hash_the_weights_miss_no_byte(monkeypatch):
    monkeypatch.setattr(torch_backend, "_THREAD_BYTES", 1)
    weights = [torch.zeros(size, dtype=torch.uint8) for size in (7, 0, 1)] + [torch.zeros(2, 3).T]
    seen = [torch_backend._digests(weights, 3)]
    for weight in weights:
        for index in np.ndindex(weight.shape):
            weight[index] = 1
            state = torch_backend._digests(weights, 3)
            assert len(state) == 3 and state not in seen
            seen.append(state)
