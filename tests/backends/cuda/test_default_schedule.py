import math
import re
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op

from tests.backends.cuda.harness import PROFILES, backend, resources
from tests.emulator.process import emulate
from tests.kernels.generic import planned
from tools.emulator import device


def rms_norm(x):
    return x / op.sqrt(op.mean(x * x, axis=-1, keepdims=True) + relax.const(1e-5))


def rope_table(positions, frequencies):
    angles = op.matmul(op.expand_dims(op.astype(positions, "float32"), 1), frequencies)
    angles = op.concat([angles, angles], axis=-1)
    return op.cos(angles) + op.sin(angles)


# Each op with its inputs' shapes; "n" is the token axis, and "index" marks int32 [n].
LEFTOVERS = {
    "elementwise": (lambda x, y: op.exp(x) * op.tanh(y) + op.nn.gelu(x), [("n", 172), ("n", 172)]),
    "broadcast": (lambda x, y: op.broadcast_to(y, x.ty.shape) + x, [("n", 3, 17), (3, 1)]),
    "take": (lambda i, table: op.take(table, i, axis=0), ["index", (50, 172)]),
    "concat": (
        lambda x, y: op.concat([x, op.strided_slice(y, [1], [2], [9])], axis=1),
        [("n", 5), ("n", 40)],
    ),
    "transpose": (lambda x: op.permute_dims(x, [0, 2, 1]), [("n", 3, 17)]),
    "row_sum": (lambda x: op.sum(x, axis=-1), [("n", 4545)]),
    "middle_max": (lambda x: op.max(x, axis=1), [("n", 7, 64)]),
    "token_sum": (lambda x: op.sum(x, axis=0), [("n", 40)]),
    "total": (op.sum, [("n", 40)]),
    "rms_norm": (rms_norm, [("n", 4, 72)]),
    "softmax": (op.nn.softmax, [("n", 9000)]),
    "matmul": (op.matmul, [("n", 256), (256, 128)]),
    "rope_table": (rope_table, ["index", (1, 32)]),
    "sine": (op.sin, [("n", 64)]),
    "cosine": (op.cos, [("n", 64)]),
    "joined_sines": (lambda x, y: op.concat([op.sin(op.cos(x)), op.cos(y)], axis=1), [("n", 5), ("n", 40)]),
    "sum_of_sines": (lambda x: op.sum(op.sin(x), axis=-1), [("n", 300)]),
}
REFERENCES = {
    "elementwise": lambda x, y: np.exp(x) * np.tanh(y) + x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "broadcast": np.add,
    "take": lambda i, table: table[i],
    "concat": lambda x, y: np.concatenate([x, y[:, 2:9]], axis=1),
    "transpose": lambda x: x.swapaxes(1, 2),
    "row_sum": lambda x: x.sum(-1),
    "middle_max": lambda x: x.max(1),
    "token_sum": lambda x: x.sum(0),
    "total": np.sum,
    "rms_norm": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "matmul": np.matmul,
    "rope_table": lambda i, f: np.tile(sum(g(np.float32(i[:, None] * f)) for g in (np.cos, np.sin)), 2),
    "sine": np.sin,
    "cosine": np.cos,
    "joined_sines": lambda x, y: np.concatenate([np.sin(np.cos(x)), np.cos(y)], axis=1),
    "sum_of_sines": lambda x: np.sin(x).sum(-1),
}


def build(cuda, folder):
    builder = relax.BlockBuilder()
    for name, (function, shapes) in LEFTOVERS.items():
        n = tirx.Var("n", "int64")
        types = [
            relax.TensorType([n], "int32")
            if shape == "index"
            else relax.TensorType([n if size == "n" else size for size in shape], "float32")
            for shape in shapes
        ]
        inputs = [relax.Var(f"x{i}", kind) for i, kind in enumerate(types)]
        with builder.function(name, inputs):
            with builder.dataflow():
                result = builder.emit_output(builder.emit(function(*inputs)))
            builder.emit_func_output(result)
    passes = relax.transform
    with cuda.target:
        mod = tvm.transform.Sequential(
            [
                passes.LegalizeOps(),
                passes.AnnotateTIROpPattern(),
                passes.FuseOps(),
                passes.FuseTIR(),
                cuda.schedule_defaults(),
            ]
        )(builder.get())
        executable = relax.build(
            planned(mod), cuda.target, relax_pipeline=None, tir_pipeline=cuda.tir_pipeline
        )
    cuda.export(executable, folder / "library.so", folder)
    return folder / "library.so"


@pytest.fixture(scope="module", params=PROFILES)
def built(request, tmp_path_factory):
    return request.param, build(backend(request.param), tmp_path_factory.mktemp("leftovers"))


@pytest.mark.parametrize("name", LEFTOVERS)
@pytest.mark.parametrize("n", [1, 19])
def test_leftover_ops_match_numpy(built, name, n):
    (profile, library), rng = built, np.random.default_rng(0)
    inputs = [
        rng.integers(0, 50 if name == "take" else 10**6, n, np.int32)
        if shape == "index"
        else rng.standard_normal([n if size == "n" else size for size in shape], np.float32)
        for shape in LEFTOVERS[name][1]
    ]
    result = emulate(PROFILES[profile], device.run_function, library, name, inputs)
    expected = REFERENCES[name](*(x if x.dtype == np.int32 else x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["sine", "cosine"])
def test_sine_and_cosine_are_accurate_at_every_exponent(built, name):
    rng = np.random.default_rng(0)
    bits = np.arange(512, dtype=np.uint32)[:, None] << 23 | rng.integers(0, 1 << 23, (512, 64), np.uint32)
    bits[:, 0] &= 0xFF800000  # powers of two, zeros and infinities
    bits[:, 1] |= 0x007FFFFF
    eighths = (rng.integers(-(10**4), 10**4, (128, 64)) * (np.pi / 4)).astype(np.float32)
    x = np.concatenate([bits.view(np.float32), eighths])
    result = emulate(PROFILES[built[0]], device.run_function, built[1], name, [x])
    finite = np.isfinite(x)
    assert np.isnan(result[~finite]).all()
    expected = REFERENCES[name](x[finite].astype(np.float64))
    np.testing.assert_allclose(result[finite], expected, rtol=0, atol=2e-7)


def test_leftover_ops_compile_within_the_profile_and_with_accurate_functions(built):
    profile, folder = built[0], built[1].parent
    used, ptx = resources(folder), (folder / "kernels.ptx").read_text()
    assert len(used) >= len(LEFTOVERS)
    assert max(kernel["shared"] for kernel in used.values()) <= PROFILES[profile].shared_memory_bytes
    assert max(map(int, re.findall(r"\.maxntid (\d+)", ptx))) <= PROFILES[profile].max_threads_per_block
    calls = set(re.findall(r"\b(\w*(?:sin|cos|exp)f)\(", (folder / "kernels.cu").read_text()))
    assert calls == {"expf"}
    assert not any(kernel["local"] for kernel in used.values())
    assert "sin.approx" not in ptx and "cos.approx" not in ptx
    assert "tvm.s_tir.tensor_intrin.cuda" not in sys.modules  # importing it takes most of a minute
