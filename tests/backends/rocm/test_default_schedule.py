"""Ops that have no kernel of ours, on a wave64 and a wave32 chip."""

import numpy as np
import pytest

from tests.backends.cuda.test_default_schedule import LEFTOVERS, REFERENCES, build
from tests.backends.rocm import raw
from tests.emulator.process import emulate, scratch
from tools.emulator import device, hip
from tvm_stack.backends.rocm.backend import RocmBackend

TOKENS = 19


@pytest.fixture(scope="module", params=["gfx90a", "gfx1100"])
def built(request, tmp_path_factory):
    profile = raw.profile(request.param)
    library = build(RocmBackend(profile), tmp_path_factory.mktemp("leftovers"))
    hip.register_dump(scratch(), library.parent)
    return profile, library


@pytest.mark.parametrize("name", LEFTOVERS)
def test_leftover_ops_match_numpy(built, name):
    (profile, library), rng = built, np.random.default_rng(0)
    inputs = [
        rng.integers(0, 50 if name == "take" else 10**6, TOKENS, np.int32)
        if shape == "index"
        else rng.standard_normal([TOKENS if size == "n" else size for size in shape], np.float32)
        for shape in LEFTOVERS[name][1]
    ]
    result = emulate(profile, device.run_function, library, name, inputs)
    expected = REFERENCES[name](*(x if x.dtype == np.int32 else x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())
