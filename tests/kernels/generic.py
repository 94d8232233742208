"""Ops that have no kernel of ours, each with a NumPy reference, and a way to run them on any target."""

import contextlib
import functools
import math
import re
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax, tirx
from tvm.relax import op

from tests.backends.vulkan import building, lavapipe
from tests.conformance import generate, on_rocm, on_vulkan
from tests.emulator.process import emulate, scratch
from tests.kernels import harness
from tools.emulator import device, hip
from tvm_stack.compiler.passes.layout import rewrite_reshape
from tvm_stack.compiler.pipeline import PassRunner, vm_passes
from tvm_stack.kernels.builder import lane_count
from tvm_stack.kernels.generic.indices import found, loads
from tvm_stack.kernels.generic.legalize import legalize

SIZES = [{"n": 3, "m": 37, "k": 10}, {"n": 1, "m": 4, "k": 3}]


class Case:
    """Each input is its sizes and its type, as in "n m 8 int64". The type may be left out for f32."""

    def __init__(self, ours, reference, *inputs, prepare=None, tolerance=1e-5):
        self.ours, self.reference, self.prepare, self.tolerance = ours, reference, prepare, tolerance
        words = [text.split() for text in inputs]
        self.types = [(w[:-1], w[-1]) if w and re.match("[a-z]{3}", w[-1]) else (w, "float32") for w in words]

    def inputs(self, sizes):
        rng, arrays = np.random.default_rng(0), []
        for words, dtype in self.types:
            x = rng.standard_normal([int(sizes.get(word, word)) for word in words])
            arrays.append(
                np.asarray(x > 0 if dtype == "bool" else x * 20 if "int" in dtype else x).astype(dtype)
            )
        return [np.array(x, order="C") for x in self.prepare(*arrays)] if self.prepare else arrays

    @np.errstate(all="ignore")
    def check(self, run, sizes):
        inputs = self.inputs(sizes)
        expected = np.asarray(self.reference(*(np.float64(x) if x.dtype.kind == "f" else x for x in inputs)))
        result = run(inputs)
        assert result.shape == expected.shape
        if result.dtype.kind == "f":
            expected = np.where(abs(expected) > np.finfo(result.dtype).max, expected * np.inf, expected)
            np.testing.assert_allclose(result, expected, rtol=self.tolerance, atol=self.tolerance)
        else:
            np.testing.assert_array_equal(result, expected)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def windows(x, axes, fill=0.0, size=3, stride=2):
    """With a padding of 1. The window's own axes come last."""
    padded = np.pad(x, [(1, 1) if i in axes else (0, 0) for i in range(x.ndim)], constant_values=fill)
    steps = tuple(slice(None, None, stride if i in axes else 1) for i in range(x.ndim))
    return sliding_window_view(padded, [size] * len(axes), axes)[steps]


def adaptive_mean(x, axis, count):
    size = x.shape[axis]
    parts = (range(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count))
    return np.stack([x.take(part, axis).mean(axis) for part in parts], axis)


def doubled(x, axis):
    """Linear, with half-pixel centers."""
    size = x.shape[axis]
    return np.apply_along_axis(
        lambda line: np.interp(np.arange(2 * size) / 2 - 0.25, range(size), line), axis, x
    )


def transposed_conv(x, weight):
    out = np.zeros((len(x), weight.shape[1], 2 * x.shape[2] + 1, 2 * x.shape[3] + 1))
    for i, j in np.ndindex(3, 3):
        out[:, :, i::2, j::2][..., : x.shape[2], : x.shape[3]] += np.einsum(
            "nchw,co->nohw", x, weight[..., i, j]
        )
    return out


def specials(x):
    """Rows of -inf, with a NaN, and with a tie."""
    x[0] = -np.inf
    x[1:2, 2], x[2:, 1:4:2] = np.nan, 9
    return [x]


def gathered(table, indices):
    inside = (indices >= 0) & (indices < len(table))
    return np.where(inside[:, None], table[indices * inside], np.nan)


def scatter_added(data, indices, updates):
    np.add.at(data, (np.arange(len(data))[:, None], indices), updates)
    return data


def replaced(data, indices, updates):
    inside = indices[:, 0] < len(data)
    data[indices[inside, 0]] = updates[inside]
    data[0, 0] = data[0, 0] if inside.all() else np.nan
    return data


def long(value):
    return relax.const(value, "int64")


def spread_wide(a, b):
    """Past 32 bits, and with the divisors that would end a process."""
    a, b = a * 123456789012345, b * np.where(np.arange(b.shape[-1]) % 2, 987654321, 1)
    a[0, :2], b[0, :3] = -(2**63), (-1, 7, 0)
    return a, b


def stacked(*functions):
    return lambda *x: op.concat([op.expand_dims(function(*x), 0) for function in functions], 0)


def np_stacked(*functions):
    return lambda *x: np.stack([function(*x) for function in functions])


def sizes_of(x):
    return list(x.ty.shape.values)


NHWC = {"layout": "NHWC"}
INVERSES = "tan asin acos atan sinh cosh asinh acosh atanh".split()
CASES = {
    "softmax": Case(op.nn.softmax, softmax, "n 2 m", prepare=lambda x: [np.where(x > 1.5, -np.inf, x * 30)]),
    "softmax across": Case(lambda x: op.nn.log_softmax(x, 1), lambda x: np.log(softmax(x, 1)), "n 5 m"),
    "layer norm": Case(
        lambda x, w: op.nn.layer_norm(x, w, w, [-1]), lambda x, w: normalized(x, -1) * w + w, "n k 44", "44"
    ),
    "group norm": Case(
        lambda x, w: op.nn.group_norm(x, w, w, 2, 1, [2]),
        lambda x, w: (normalized(x.reshape(len(x), 2, -1), -1).reshape(x.shape) + 1) * w[:, None],
        *("n 6 m", "6"),
        prepare=lambda x, w: (x + 300, w),
        tolerance=5e-4,
    ),
    "max": Case(lambda x: op.max(x, 1), lambda x: x.max(1), "n m", prepare=specials),
    "argmax": Case(lambda x: op.argmax(x, 1), lambda x: x.argmax(1), "n m", prepare=specials),
    "argmin of all": Case(op.argmin, np.argmin, "n m int64"),
    "scalar": Case(lambda x, y: x - op.mean(x) * y, lambda x, y: x - x.mean() * y, "n m", ""),
    "masked mean": Case(
        lambda x, mask: op.sum(x * op.astype(mask, "float32"), 1) / op.astype(op.sum(mask, 1), "float32"),
        lambda x, mask: (x * mask).sum(1) / mask.sum(1),
        *("n m 24", "n m 1 int64"),
        prepare=lambda x, mask: (x, (mask > -9) * np.int64(1)),
    ),
    "bools": Case(
        lambda a, x: op.where(op.logical_xor(a, x > relax.const(0.0)), op.not_equal(x, x), op.logical_not(a)),
        lambda a, x: np.where(a ^ (x > 0), x != x, ~a),
        *("n m bool", "n m"),
        prepare=lambda a, x: (a, np.where(x < -0.5, np.nan, x)),
    ),
    "any": Case(
        lambda a: op.max(a, 1), lambda a: a.any(1), "m k bool", prepare=lambda a: [a & a[::-1] & a[:, ::-1]]
    ),
    "halves": Case(
        lambda x: op.sum(op.tanh(x) + op.astype(relax.const(600.0), "float16"), 1, keepdims=True) * x,
        lambda x: (np.tanh(x) + 600).sum(1, keepdims=True) * x,
        "n m float16",
        tolerance=1e-3,
    ),
    "through bf16": Case(
        lambda x: op.astype(op.astype(x, "bfloat16"), "float32"),
        lambda x: np.float64(np.float32(x).astype(ml_dtypes.bfloat16)),
        "n m",
    ),
    "longs": Case(
        stacked(
            op.add,
            op.multiply,
            op.floor_divide,
            op.floor_mod,
            op.maximum,
            lambda a, b: op.right_shift(a, long(35)) - op.left_shift(b, long(5)),
        ),
        np_stacked(
            np.add, np.multiply, np.floor_divide, np.mod, np.maximum, lambda a, b: (a >> 35) - (b << 5)
        ),
        *["n m int64"] * 2,
        prepare=spread_wide,
    ),
    "overflow": Case(
        lambda a: op.floor_mod(op.multiply(a, long(3)), long(3)),
        lambda a: a * 3 % 3,
        "n m int64",
        prepare=lambda a: [a << 58],
    ),
    "edges": Case(
        stacked(
            op.power,
            lambda x, y: op.multiply(x, relax.const(0.0)),
            lambda x, y: op.divide(relax.const(0.0), x),
        ),
        np_stacked(np.power, lambda x, y: x * 0, lambda x, y: 0 / x),
        *["11 11"] * 2,
        prepare=lambda *_: np.meshgrid(
            *[np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2, 3, -3])] * 2
        ),
    ),
    "long casts": Case(
        lambda a: op.sum(op.astype(op.astype(a, "float32"), "int64"), 1),
        lambda a: np.int64(np.float32(a)).sum(1),
        "n m int64",
        prepare=lambda a: [a * 12345678901],
    ),
    "cumsum": Case(
        lambda x: op.cumsum(x, 1), lambda x: x.cumsum(1), "n m int64", prepare=lambda x: [x << 33]
    ),
    "cumprod": Case(op.cumprod, np.cumprod, "n 2"),
    "top k": Case(
        lambda x: op.topk(x, 3, ret_type="indices", dtype="int64"),
        lambda x: np.lexsort((-x, ~np.isnan(x)))[:, :3],
        "n m",
        prepare=specials,
    ),
    "sort": Case(lambda x: op.sort(x, 0), lambda x: np.sort(x, 0), "m n int32"),
    "take": Case(
        lambda x, i: op.take(x, i, 0),
        gathered,
        "m 12",
        "k int64",
        prepare=lambda x, i: (x, i + (i > 9) * 2**32),
    ),
    "gather": Case(
        lambda x, i: op.gather_elements(x, i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        *("n m", "n k int64"),
        prepare=lambda x, i: (x, i % x.shape[1]),
    ),
    "scatter add": Case(
        lambda *x: op.scatter_elements(*x, 1, "add"),
        scatter_added,
        *("n m", "n k int64", "n k"),
        prepare=lambda x, i, new: (x, i % 7 - 3, new),
    ),
    "scatter rows": Case(
        op.scatter_nd,
        replaced,
        *("m 5", "k 1 int64", "k 5"),
        prepare=lambda x, i, new: (x, np.arange(len(i))[:, None] * 3 - 2, new),
    ),
    "max pool": Case(
        lambda x: op.nn.max_pool2d(x, 3, 2, 1, **NHWC),
        lambda x: windows(x, (1, 2), -np.inf).max((-1, -2)),
        "n k k 20",
    ),
    "average pool": Case(
        lambda x: op.nn.avg_pool2d(x, 3, 2, 1),
        lambda x: np.nanmean(windows(x, (2, 3), np.nan), (-1, -2)),
        "n 2 k m",
    ),
    "adaptive pool": Case(
        lambda x: op.nn.adaptive_avg_pool2d(x, 3),
        lambda x: adaptive_mean(adaptive_mean(x, 2, 3), 3, 3),
        "n 2 k m",
    ),
    "resize": Case(
        lambda x: op.image.resize2d(x, [2 * size for size in sizes_of(x)[1:3]], **NHWC),
        lambda x: doubled(doubled(x, 1), 2),
        "n k k 9",
    ),
    "pad": Case(
        lambda x: op.nn.pad(op.nn.pad(x, [0, 0, 2, 1], "reflect"), [1, 0, 3, 9], pad_value=2.0),
        lambda x: np.pad(np.pad(x, [(0, 0), (2, 1)], "reflect"), [(1, 0), (3, 9)], constant_values=2),
        "n m",
    ),
    "one of two": Case(
        lambda x, y: op.strided_slice(op.concat([x, y], 0), [0], [1], [2]), lambda x, y: x[1:2], "3", "2"
    ),
    "heads": Case(
        lambda x: op.reshape(op.permute_dims(x, [0, 2, 1, 3]), [sizes_of(x)[0] * sizes_of(x)[2], 48]),
        lambda x: x.swapaxes(1, 2).reshape(-1, 48),
        "n 3 m 16",
    ),
    "flatten": Case(
        lambda x: op.permute_dims(op.reshape(x + x, [sizes_of(x)[0], math.prod(sizes_of(x)[1:])])),
        lambda x: 2 * x.reshape(len(x), -1).T,
        "n k m",
    ),
    "conv1d": Case(
        lambda x, w: op.nn.relu(op.nn.conv1d(x, w, padding=1)),
        lambda x, w: np.einsum("ncwk,ock->now", windows(x, (2,), stride=1), w).clip(0),
        *("n 4 m", "5 4 3"),
    ),
    "conv3d": Case(
        lambda x, w: op.nn.conv3d(x, w, 2, 1),
        lambda x, w: np.einsum("ncdhwijk,ocijk->nodhw", windows(x, (2, 3, 4)), w),
        *("1 2 n k m", "3 2 3 3 3"),
    ),
    "transposed conv": Case(
        lambda x, w: op.nn.conv2d_transpose(x, w, 2), transposed_conv, "n 2 k k", "2 3 3 3"
    ),
    "functions": Case(
        stacked(*(getattr(op, name) for name in [*INVERSES, "exp", "tanh", "erf", "sigmoid", "log"])),
        np_stacked(
            *(getattr(np, name) for name in [*INVERSES, "exp", "tanh"]),
            *(np.vectorize(math.erf), lambda x: 1 / (1 + np.exp(-x)), np.log),
        ),
        "m k",
        prepare=lambda x: [x**3 * 3],
    ),
}


def scheduled(backend, cases):
    builder = relax.BlockBuilder()
    for name, case in cases.items():
        dims = functools.cache(lambda word: int(word) if word.isdigit() else tirx.Var(word, "int64"))
        types = [relax.TensorType(list(map(dims, words)), dtype) for words, dtype in case.types]
        inputs = [relax.Var(f"x{i}", kind) for i, kind in enumerate(types)]
        with builder.function(name.replace(" ", "_"), inputs):
            with builder.dataflow():
                result = builder.emit_output(builder.emit(case.ours(*inputs)))
            builder.emit_func_output(result)
    passes = relax.transform
    fusion = [passes.AnnotateTIROpPattern(), passes.FuseOps(), passes.FuseTIR(), rewrite_reshape]
    return PassRunner(None).run(builder.get(), [legalize(), *fusion, backend.schedule_defaults()])


def is_parallel_and_vectorized(function, transposes=False):
    parallel = any(loop.kind == tirx.ForKind.PARALLEL for loop in found(function.body, tirx.For))
    reads = [load for load in loads(function.body) if any(map(load.source.same_as, function.params))]
    writes = [
        s.value for s in found(function.body, tirx.BufferStore) if s.buffer.same_as(function.params[-1])
    ]
    return parallel and any(lane_count(value) > 1 for value in (writes if transposes else reads))


def planned(mod):
    passes = relax.transform
    calls = [passes.ToNonDataflow(), passes.RemovePurityChecking(), passes.CallTIRRewrite()]
    return tvm.transform.Sequential([*calls, passes.StaticPlanBlockMemory(), *vm_passes()])(mod)


def built(target, cases):
    """A function of a case's name and its inputs."""
    backend = (harness if target in harness.VARIANTS else generate).backend(target)
    with backend.target:
        mod = planned(scheduled(backend, cases))
        executable = relax.build(mod, backend.target, relax_pipeline=None, tir_pipeline=backend.tir_pipeline)
    if target in harness.VARIANTS:
        vm = relax.VirtualMachine(executable, tvm.cpu())
        return lambda name, inputs: vm[name.replace(" ", "_")](*map(tvm.runtime.tensor, inputs)).numpy()
    machine, library = generate.machine(target), Path(tempfile.mkdtemp(dir=scratch()), "library.so")
    with building.with_tools() if machine is on_vulkan else contextlib.nullcontext():
        backend.export(executable, library, library.parent)
    if machine is on_vulkan:
        building.check_shaders(library.parent, backend.requirements)
        run = functools.partial(lavapipe.on_lavapipe, lavapipe.run_function, backend.runtime())
    else:
        run = functools.partial(emulate, generate.PROFILES[target], device.run_function)
    if machine is on_rocm:
        hip.register_dump(scratch(), library.parent)
    return lambda name, inputs: run(library, name.replace(" ", "_"), inputs)
