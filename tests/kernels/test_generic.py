"""The ops of tensor models that have no kernel of ours, with several dynamic sizes, on every target."""

import functools

import numpy as np
import pytest
from tvm import relax, te, tirx

from tests.conformance import generate, on_rocm
from tests.kernels import harness
from tests.kernels.generic import CASES, SIZES, Case, built, is_parallel_and_vectorized, scheduled
from tvm_stack.errors import BuildError

CPU = harness.VARIANTS[0]
# The GPUs share one lowering, so the two with emulators run only what their compilers may differ on.
CHOSEN = {
    CPU: list(CASES),
    "vulkan-baseline": list(CASES),
    "ordinary": ["softmax", "argmax", "any", "scalar", "halves", "longs", "top k", "functions", "overflow"],
    on_rocm.COMPLETE[0]: [
        "softmax",
        "max",
        "bools",
        "halves",
        "long casts",
        "scatter rows",
        "functions",
        "overflow",
        "edges",
    ],
}


@functools.cache
def runner(target):
    return built(target, {name: CASES[name] for name in CHOSEN[target]})


@pytest.mark.parametrize(("target", "name"), [(target, name) for target in CHOSEN for name in CHOSEN[target]])
def test_it_matches_numpy(target, name):
    for sizes in SIZES:
        CASES[name].check(functools.partial(runner(target), name), sizes)


@pytest.mark.parametrize("target", [CPU, "vulkan-baseline"])
def test_empty_tensors(target):
    for name in ("softmax", "layer norm", "max pool", "cumsum", "scatter add"):
        CASES[name].check(functools.partial(runner(target), name), {"n": 0, "m": 5, "k": 4})


def test_an_element_has_the_same_bits_in_a_vector_and_after_the_last_one():
    (x,) = CASES["functions"].inputs({"m": 2, "k": 67})
    run = runner(CPU)
    np.testing.assert_array_equal(run("functions", [x.reshape(-1, 1)]).ravel(), run("functions", [x]).ravel())


def test_dynamic_axes_are_vectorized_and_a_softmax_calls_no_library():
    mod = scheduled(harness.backend(CPU), {name: CASES[name] for name in ("softmax", "max pool", "heads")})
    for function in mod.functions.values():
        if isinstance(function, tirx.PrimFunc):
            assert is_parallel_and_vectorized(function)
            text = function.script().replace('T.call_extern("int32", "tvmstack_offer"', "")  # it is inlined
            assert "extern" not in text and "T.exp" not in text


def test_a_serial_program_runs_on_cpu_and_is_refused_for_a_gpu():
    def running_total(x):
        def body(ins, outs):
            i = tirx.Var("i", "int64")
            before = tirx.if_then_else(i > 0, outs[0][i - 1], 0.0)
            return tirx.For(i, 0, 9, tirx.ForKind.SERIAL, tirx.BufferStore(outs[0], ins[0][i] + before, [i]))

        return te.extern(x.shape, [x], body, name="running_total")

    cases = {"total": Case(lambda x: relax.BlockBuilder.current().call_te(running_total, x), np.cumsum, "9")}
    cases["total"].check(functools.partial(built(CPU, cases), "total"), {})
    with pytest.raises(BuildError, match=r"running_total has a serial loop.*--target cpu"):
        scheduled(generate.backend("ordinary"), cases)
