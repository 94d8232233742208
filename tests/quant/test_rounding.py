"""The quantizers alone, beside plain NumPy."""

import numpy as np
import pytest
import torch

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.quant import feedback
from tvm_stack.quant.importance import Importance

Q4 = FORMATS["q4"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(values, importance=None):
    return dequantize(quantize(values, Q4, importance), Q4, values.shape[1])


def peak_rounded(values):
    """Q4_0's rule: a group's peak goes to -8."""
    groups = values.reshape(-1, 32)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    scales = (peaks / -8).astype(np.float16).astype(np.float32)
    return (np.rint(groups / scales).clip(-8, 7) * scales).reshape(values.shape)


@pytest.mark.parametrize("given", [True, False])
def test_no_group_is_worse_than_with_its_peak_as_the_scale(given):
    values, importance = normal(300, 256), np.exp(2 * normal(256, seed=1))
    costs = importance if given else values**2
    ours, plain = (
        (costs * (found - values) ** 2).reshape(-1, 32).sum(axis=1)
        for found in (rounded(values, importance if given else None), peak_rounded(values))
    )
    assert (ours <= plain * 1.02).all() and ours.sum() < 0.85 * plain.sum()


def test_a_row_is_rounded_alike_in_any_slice():
    values, importance = normal(500, 172), np.exp(normal(172, seed=1))
    pieces = [rounded(rows, importance) for rows in np.split(values, [1, 7, 400])]
    np.testing.assert_array_equal(np.concatenate(pieces), rounded(values, importance))


def test_values_on_a_grid_stay_and_huge_ones_are_refused():
    values = peak_rounded(normal(20, 64))
    values[3] = 0
    np.testing.assert_array_equal(rounded(values), values)
    assert np.isfinite(rounded(normal(20, 64).clip(-1, 1) * 5.2e5)).all()  # just within f16's scales
    with pytest.raises(OverflowError, match="do not fit q4"):
        rounded(values * 1e7)


def test_importance_follows_the_channels_and_not_one_huge_token():
    x, part, importance = normal(48, 64), Part("w", 8), Importance()
    x[:, 5] *= 10
    x[:, 6] = x[1] = 0
    x[0, 9] = 1e25
    assert importance.of(part) is None
    importance.observe(Weight("w", (8, 64), Q4, (part,)), x)
    found = importance.of(part)
    assert found.argmax() == 5 and found.argmin() == 6 and found.min() > 0


def fitted(values, x, y, form=Q4):
    arrays = feedback.round_with_feedback(*map(torch.from_numpy, (values, x, y - x @ values.T)), form)
    return dequantize(arrays, form, values.shape[1])


def test_feedback_lowers_the_error_on_other_inputs_of_the_kind():
    values, mixing = normal(40, 172), normal(172, 172, seed=1) * 0.95 ** np.arange(172, dtype="f4")[:, None]
    mixing[:, 7] = 0  # a dead channel
    x, held = np.split(normal(5000, 172, seed=2) @ mixing, [4000])
    ours, plain = (
        np.square(held @ (found - values).T).mean()
        for found in (fitted(values, x, x @ values.T), rounded(values))
    )
    assert ours < 0.35 * plain


def test_fp8_scales_each_group_to_its_range_and_gains_from_feedback():
    form, values = FORMATS["fp8"], normal(40, 172)
    values[:, 128:] /= 1000
    plain = dequantize(quantize(values, form), form, 172)
    for group in (np.s_[:, :128], np.s_[:, 128:]):
        scales = np.abs(values[group]).max(axis=1, keepdims=True) / 448
        codes = torch.from_numpy(values[group] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        np.testing.assert_array_equal(plain[group], codes.float().numpy() * scales)
    mixing = normal(172, 172, seed=1) * 0.95 ** np.arange(172, dtype="f4")[:, None]
    x, held = np.split(normal(5000, 172, seed=2) @ mixing, [4000])
    ours, plain = (
        np.square(held @ (found - values).T).mean()
        for found in (fitted(values, x, x @ values.T, form), plain)
    )
    assert ours < 0.5 * plain


def test_feedback_makes_up_for_an_error_in_the_inputs():
    values, x = normal(40, 70), normal(4000, 70, seed=1)
    found = fitted(values, 0.8 * x, x @ values.T, FORMATS["q8"])
    assert np.abs(0.8 * found - values).mean() < 0.02


def test_a_panel_makes_up_for_those_before_it(monkeypatch):
    """The second half of the inputs repeats the first, so the first's error can be all but undone."""
    monkeypatch.setattr(feedback, "_WIDEST_PANEL", 64)
    values, x = normal(40, 126), np.tile(normal(4000, 64, seed=1), 2)[:, :126]
    values[:, 64:] /= 100
    ours, plain = (
        np.square(x @ (found - values).T).mean()
        for found in (fitted(values, x, x @ values.T), rounded(values))
    )
    assert ours < 0.1 * plain


def test_inputs_whose_squares_overflow_are_refused():
    with pytest.raises(FloatingPointError):
        fitted(normal(4, 32), normal(8, 32) * 1e20, normal(8, 4))


def test_a_few_samples_do_no_harm():
    values, x = normal(40, 172), normal(4, 172, seed=1)
    ours, plain = (
        np.square(found - values).mean() for found in (fitted(values, x, x @ values.T), rounded(values))
    )
    assert ours < 1.1 * plain
