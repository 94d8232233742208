import numpy as np
import pytest

from tests.conformance.rotation import in_turns
from tests.conformance.specs import scan_op
from tests.conformance.targets import on_all_targets, on_distinct_float_profiles, on_wide_targets
from tvm_stack.ops import NO_SLOT, CausalConv, DeltaRule, Heads, SelectiveScan
from tvm_stack.ops.recurrent import plan_runs

LENGTH, SLOTS = 24, 12
MIXED = [(9, 0, 1), (1, 14, 1), (1, 1, 19), (1, 1, 1), (12, 8, 2)]

CASES = {
    "conv": CausalConv(Heads(1, 90, 5, 80), 80, 4, bias=True, silu=True),
    "dilated conv": CausalConv(Heads(1, 7, 0, 7), 7, 3, dilation=2),
    "delta rule": scan_op(DeltaRule, 4, 2, 64, 48, normalize=True, scale=0.125),
    "delta rule by channel": scan_op(DeltaRule, 3, 3, 18, 7, per_channel=True, normalize=True),
    "mamba 2": scan_op(SelectiveScan, 4, 1, 32, 20),
    "mamba 1": scan_op(SelectiveScan, 1, 1, 16, 72, per_channel=True),
}


def random_inputs(op):
    """Each is [sequence, position, width], or a constant."""
    inputs = op.example(np.random.default_rng(0), 3 * LENGTH)
    return {name: x if x.ndim == 1 else x.reshape(3, LENGTH, -1) for name, x in inputs.items()}


def run_steps(op, steps, execute, first_slot=0, hops=False):
    """Each step gives the number of new tokens of each sequence. Returns [sequence, position, columns].

    If it `hops`, a sequence runs two wrong tokens beyond its own into another slot, and goes on from the
    state before them, in a slot that it did not read.
    """
    given, out = random_inputs(op), np.zeros((3, LENGTH, op.out_width), np.float32)
    done, sources = np.zeros(3, int), np.full(3, NO_SLOT)
    for counts in steps:
        places, slots, starts = [], [], sources.copy()
        for sequence in np.flatnonzero(counts)[::-1]:
            own = first_slot + 3 * sequence
            sources[sequence] = own + (hops and sources[sequence] == own)
            places += [(sequence, done[sequence] + i) for i in range(counts[sequence])]
            slots += [sources[sequence]] * counts[sequence]
            if hops:
                places += [(sequence, -1), (sequence, -2)]
                slots += [own + 2] * 2
        sequences, positions = np.array(places).T
        inputs = {name: x if x.ndim == 1 else x[sequences, positions] for name, x in given.items()}
        result, right = execute(inputs, plan_runs(sequences, starts), np.int32(slots)), positions >= 0
        out[sequences[right], positions[right]] = result[right]
        done += counts
    return out


def on_kernels(target, op, first_slot=0, hops=False):
    pool = target.keep(np.full((SLOTS, op.state_elements), np.nan, np.float32), first_slot)
    # A step that overwrites its source cannot run twice.
    options = {"twice": hops} if hasattr(target, "profile") else {}
    return lambda inputs, *plan: target.call(op.name, op, *inputs.values(), *plan, pool, **options)


@on_distinct_float_profiles
@pytest.mark.parametrize("case", CASES)
@in_turns
def test_it_matches_numpy_with_the_same_bits_in_any_steps(target, case):
    op = CASES[case]
    pool = op.empty_pool(SLOTS)
    expected = run_steps(op, MIXED, lambda inputs, *plan: op.reference(*plan, pool, **inputs))
    assert np.isfinite(expected).all()
    result = run_steps(op, MIXED, on_kernels(target, op))
    np.testing.assert_allclose(result, expected, atol=2e-5 * expected.std(), rtol=1e-5)
    other = run_steps(
        op, [(LENGTH - 1, 3, 1), (1, LENGTH - 3, LENGTH - 1)], on_kernels(target, op, hops=True), hops=True
    )
    np.testing.assert_array_equal(other, result)


@on_all_targets
def test_a_key_whose_norm_overflows_gives_nan(target):
    op, runs = CASES["delta rule by channel"], np.int32([[0, 2, NO_SLOT]])
    inputs = {name: x[0, :2].copy() for name, x in random_inputs(op).items()}
    inputs["k"][1, op.k.offset] = 1e30
    out = on_kernels(target, op)(inputs, runs, np.int32([0, 0]))
    assert np.isnan(out[1, : op.value_dim]).all()
    assert np.isfinite(out[0]).all() and np.isfinite(out[1, op.value_dim :]).all()


@on_wide_targets
@pytest.mark.parametrize("case", ["conv", "delta rule by channel"])
def test_slots_beyond_two_to_the_31_elements(target, case):
    op, steps = CASES[case], [(3, 2, 1), (1, 1, 1)]
    first = 2**31 // op.state_elements + 1
    far = run_steps(op, steps, on_kernels(target, op, first), first)
    np.testing.assert_array_equal(far, run_steps(op, steps, on_kernels(target, op)))
