"""Indices are 32-bit, which must reach the end of the largest buffer."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.vulkan import lavapipe
from tests.conformance import generate
from tests.conformance.targets import Gpu
from tests.conformance.test_attention import CASES, PAGES, check, on_kernels, run_steps


@pytest.mark.parametrize("case", ["gqa", "int8"])
def test_the_last_pages_of_two_gibibytes(case):
    target, op, steps = Gpu("vulkan-baseline"), CASES[case], [(40, 3, 16), (1, 1, 1)]
    runtime = generate.backend(target.profile).runtime()
    pool, pages = lavapipe.on_lavapipe(lavapipe.keep_largest, runtime, op.page_elements, op.kv_dtype)
    assert (pages + 2) * op.page_elements * np.dtype(op.kv_dtype).itemsize > 2**31
    in_that_pool = SimpleNamespace(call=target.call, keep=lambda *_: pool)
    far = run_steps(op, steps, on_kernels(in_that_pool, op), pages - 3 * PAGES)
    lavapipe.on_lavapipe(lavapipe.release, pool)
    np.testing.assert_array_equal(far, check(target, op, steps))
