"""A few of ONNX's own node tests, through the script that runs them all."""

import importlib

import pytest
from onnx.backend.test.case import node

from benchmarks.onnx_node_tests import run_case

SAMPLE = [
    ("attention", "test_attention_4d_causal_with_past_and_present", "passed"),
    ("dft", "test_dft_inverse_opset19", "passed"),
    ("gru", "test_gru_with_initial_bias", "passed"),
    ("mod", "test_mod_float64_mixed_sign_fmod_0", "passed"),
    ("qlinearconv", "test_qlinearconv", "passed"),
    ("resize", "test_resize_downsample_scales_cubic_antialias", "bound"),
    ("scatternd", "test_scatternd_add", "passed"),
    ("nonzero", "test_nonzero_example", "refused"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*our kernels do not cover")
@pytest.mark.parametrize(("module", "name", "outcome"), SAMPLE)
def test_node_test(tmp_path, module, name, outcome):
    importlib.import_module(f"{node.__name__}.{module}")  # collecting every op's tests takes seconds
    (case,) = (case for case in node._NodeTestCases if case.name == name)
    found, reason = run_case(case, "cpu-portable", tmp_path)
    assert found == outcome, reason
