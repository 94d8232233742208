"""The ops that we do not own, and the functions that GLSL lacks or leaves coarse."""

import math

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.backends.cuda import test_default_schedule as cases
from tests.backends.vulkan import building, lavapipe

ROW = [("n", 64)]


def through(*dtypes):
    def function(x):
        for dtype in dtypes:
            x = op.astype(x, dtype)
        return x

    return function


def integers(function, divisor):
    return lambda x: op.astype(function(op.astype(x, "int64"), relax.const(divisor, "int64")), "float32")


FUNCTIONS = {  # the op, its reference, and the relative error that it may have
    "exp": (op.exp, np.exp, 4e-7),
    "tanh": (op.tanh, np.tanh, 4e-7),
    "erf": (op.erf, np.vectorize(math.erf), 4e-7),
    "sigmoid": (op.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 1e-6),
    "atan": (op.atan, np.arctan, 1e-6),
    "asin": (op.asin, np.arcsin, 1e-6),
    "sinh": (op.sinh, np.sinh, 1e-6),
    "asinh": (op.asinh, np.arcsinh, 1e-6),
    "atanh": (op.atanh, np.arctanh, 1e-6),
    "fmod": (lambda x: op.mod(x, relax.const(0.75)), lambda x: np.fmod(x, 0.75), 0),
    "rsqrt": (op.rsqrt, lambda x: 1 / np.sqrt(x), 1e-6),
    "cube": (lambda x: op.power(x, relax.const(3.0)), lambda x: x**3, 3e-7),
    "to_half": (through("float16"), np.float16, 0),
    "through_half": (through("float16", "float32"), np.float16, 0),
    "is_negative": (lambda x: op.less(x, relax.const(0.0)), lambda x: x < 0, 0),
}
ON_INTEGERS = {
    "to_long": (through("int64"), np.int64),
    "to_byte": (through("int32", "int8"), lambda x: np.int32(x).astype(np.int8)),
    "floor_divide": (integers(op.floor_divide, -7), lambda x: x // -7),
    "floor_mod": (integers(op.floor_mod, 7), lambda x: x % 7),
    "fifth_power": (lambda x: op.power(x, relax.const(5.0)), lambda x: x**5),
    "argmax": (lambda x: op.argmax(x, axis=1), lambda x: x.argmax(1)),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Generic kernels use no feature of a variant, so the smallest and one of the others will do."""
    extra = {name: (entry[0], ROW) for name, entry in (FUNCTIONS | ON_INTEGERS).items()}
    libraries = {}
    for name, functions in (("vulkan-baseline", extra), ("vulkan-subgroup", {})):
        backend, folder = building.backend(building.profile(name)), tmp_path_factory.mktemp(name)
        with building.with_tools(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(cases, "LEFTOVERS", cases.LEFTOVERS | functions)
            libraries[name] = backend.runtime(), cases.build(backend, folder)
        building.check_shaders(folder, backend.requirements)
    return lambda name, *inputs, variant="vulkan-baseline": lavapipe.on_lavapipe(
        lavapipe.run_function, *libraries[variant], name, inputs
    )


@pytest.mark.parametrize("variant", ["vulkan-baseline", "vulkan-subgroup"])
@pytest.mark.parametrize("name", cases.LEFTOVERS)
def test_leftover_ops_match_numpy(run, variant, name):
    rng = np.random.default_rng(0)
    for n in (1, 19):
        inputs = [
            rng.integers(0, 50 if name == "take" else 10**6, n, np.int32)
            if shape == "index"
            else rng.standard_normal([n if size == "n" else size for size in shape], np.float32)
            for shape in cases.LEFTOVERS[name][1]
        ]
        expected = cases.REFERENCES[name](*(x if x.dtype == np.int32 else np.float64(x) for x in inputs))
        result = run(name, *inputs, variant=variant)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())


def every_exponent():
    rng = np.random.default_rng(0)
    bits = np.arange(512, dtype=np.uint32)[:, None] << 23 | rng.integers(0, 1 << 23, (512, 64), np.uint32)
    bits[:, 0] &= 0xFF800000  # powers of two, zeros and infinities
    bits[:, 1:9] = bits[:, 1:9] & 0xFFFFE000 | 0x1000  # halfway between two f16 values
    bits[[0, 256]] &= 0x80000000  # a device may flush subnormals
    bits[[255, 511], 1:] |= 0x00400000  # quiet NaNs
    return bits.view(np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_at_every_exponent(run, name):
    (_, reference, error), x = FUNCTIONS[name], every_exponent()
    with np.errstate(all="ignore"):
        expected = np.float32(reference(np.float64(x)))
    np.testing.assert_allclose(np.float32(run(name, x)), expected, rtol=error, atol=2e-38)


@pytest.mark.parametrize("name", ["sine", "cosine"])
def test_sine_and_cosine_are_accurate_at_every_exponent(run, name):
    x = every_exponent()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run(name, x), cases.REFERENCES[name](np.float64(x)), rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_negative_and_narrow_integers(run, name):
    x = np.random.default_rng(0).permutation(np.arange(-320, 320, dtype=np.float32)).reshape(-1, 64)
    np.testing.assert_allclose(run(name, x), ON_INTEGERS[name][1](np.float64(x)), rtol=1e-5)


def test_a_grid_of_more_than_65535_blocks(run):
    x = np.random.default_rng(0).standard_normal((65536 * 2 + 77, 64), np.float32)  # 128 threads a block
    np.testing.assert_array_equal(run("is_negative", x), x < 0)
