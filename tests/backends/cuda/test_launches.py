"""A tiny Qwen3 on CUDA: its logits and launches in decode, and how a build counts those."""

import json

import msgspec
import numpy as np
import pytest
import tvm
from click.testing import CliRunner
from tvm import relax, tirx

import tvm_stack
from tests.backends.cuda.harness import EAGER, backend
from tests.emulator import stepping
from tests.emulator.process import emulate
from tests.models import expected_logits, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.cli.inspect import inspect
from tvm_stack.compiler.launches import decode_launches
from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu.block import GpuBuilder

PROFILE = EAGER["ordinary"]  # it folds launches


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("qwen3"),
        tiny_model("qwen3", head_dim=16, max_position_embeddings=1024),
    )
    profile, fields = folder / "one-chip.toml", msgspec.to_builtins(PROFILE)
    profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    return model, tvm_stack.build(save(model, folder / "model"), str(profile), "f32", output=folder / "out")


def test_fused_head_norms_match_transformers(qwen3):
    model, artifact = qwen3
    text = np.random.default_rng(0).integers(3, 259, 21)
    logits = emulate(PROFILE, stepping.logits, artifact, text, [19, 1, 1])
    expected = expected_logits(model, text)
    np.testing.assert_allclose(logits, expected, atol=2e-4 * expected.std())


def test_a_layer_takes_five_launches_for_one_sequence_and_inspect_says_so(qwen3):
    (library,) = read_manifest(qwen3[1]).libraries
    layer, step, fewest_layer, fewest_step = msgspec.structs.astuple(library.launches)
    assert (layer, fewest_layer) == (9, 5)
    assert fewest_step + (36 - 2) * fewest_layer <= 200  # with as many layers as Qwen3-8B
    assert not [k.name for k in library.kernels if k.name.startswith(("reshape", "strided_slice"))]
    shown = CliRunner().invoke(inspect, [str(qwen3[1]), "--kernels"]).stdout
    assert f"Launches in decode: at most {layer} a layer and {step} a step" in shown
    assert f"launch least: 5 a layer and {fewest_step} a step" in shown
    report = json.loads(CliRunner().invoke(inspect, [str(qwen3[1]), "--kernels", "--json"]).stdout)
    assert report["libraries"][0]["launches"] == msgspec.to_builtins(library.launches)


def test_the_recorded_launches_are_those_that_the_emulator_sees(qwen3):
    layers, steps = [], []
    for kernels in emulate(PROFILE, stepping.decode_kernels, qwen3[1], (1, 16, 128), 64):
        kernels = [name for name in kernels if not name.startswith("step_")]  # the runtime's own
        attends = [name.startswith("attention") for name in kernels]
        first, second = (i for i in range(1, len(kernels)) if attends[i] and not attends[i - 1])
        layers.append(second - first)
        steps.append(len(kernels))
    launches = read_manifest(qwen3[1]).libraries[0].launches
    assert (launches.layer, launches.step) == (max(layers), max(steps))
    assert (launches.fewest_layer, launches.fewest_step) == (layers[0], steps[0])


def module_of(condition):
    """Two layers of one host function, which launches twice if its condition holds, and otherwise once."""
    b = GpuBuilder(backend("ordinary").templates.gpu)
    n, batch, width = (b.dim(name) for name in ("rows", "sequences", "columns"))
    x, _ = b.param("x", (n,), "int32"), b.param("table", (batch, width), "int32")
    deterministic = tirx.Var("deterministic", "int64")
    for _ in b.launch([1], 32):
        x[0] = b.thread
    with b.when(condition(x, b.let(n.astype("int32")), batch, width, deterministic)):
        for _ in b.launch([n.astype("int32")], 32):
            x[0] = b.thread
    host = b.finish()
    builder = relax.BlockBuilder()
    kernel = builder.add_func(tirx.PrimFunc([*host.params, deterministic], host.body), "attention")
    n, batch, width, flag = (tirx.Var(name, "int64") for name in ("n", "batch", "width", "flag"))
    inputs = [relax.Var("x", relax.TensorType(shape, "int32")) for shape in ((n,), (batch, width))]
    functions = {}
    for name, count in (("layers", 2), ("head", 0)):
        calls = [relax.VarBinding(relax.Var("_"), relax.Call(kernel, [*inputs, flag])) for _ in range(count)]
        body = relax.SeqExpr([relax.BindingBlock(calls)], inputs[0])
        functions[name] = relax.Function(inputs, body, inputs[0].ty, is_pure=False)
    return tvm.IRModule({**builder.get().functions, **functions})


@pytest.mark.parametrize(
    ("condition", "launches"),
    [
        (lambda x, n, batch, width, deterministic: n > batch, 1),
        (lambda x, n, batch, width, deterministic: deterministic > 0, 1),
        (lambda x, n, batch, width, deterministic: tirx.all(n > 8, n < 64, deterministic < 1), 2),
        (lambda x, n, batch, width, deterministic: tirx.min(width // 16, 64) > n, 2),
    ],
)
def test_launches_follow_the_host_functions_conditions(condition, launches):
    found = decode_launches(module_of(condition), PROFILE)
    assert (found.layer, found.step) == (launches, 2 * launches)


def test_a_condition_on_data_is_not_guessed():
    with pytest.raises(BuildError, match="cannot evaluate"):
        decode_launches(module_of(lambda x, *_: x[0] > 0), PROFILE)
