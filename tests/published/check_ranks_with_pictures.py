"""Ranks that read pictures. Each kind takes two builds, which is too long for `make test`."""

import pytest

import tvm_stack
from tests import wrappers
from tests.models import BEST_VARIANT
from tests.runtime.encoded import answered
from tests.runtime.test_towers import assert_alike, chats


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_ranks_read_the_rows_of_rank_0(tmp_path, kind):
    checkpoint, artifact = wrappers.built_wrapper(kind)
    ranks = tvm_stack.build(checkpoint, BEST_VARIANT, "f32", tensor_parallel=2, output=tmp_path / "ranks")
    assert_alike(answered("cpu", ranks, chats(), threads=1), answered("cpu", artifact, chats()))
