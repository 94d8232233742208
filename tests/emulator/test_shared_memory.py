"""Loading onto a GPU that shares the host's memory."""

import os
from unittest import mock

import pytest

import tvm_stack
from tests.emulator import builds
from tests.emulator.process import emulate
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.runtime.cuda import driver as cuda


def advice_while_loading(artifact, integrated):
    with (
        mock.patch.object(cuda, "_INTEGRATED", (80,) if integrated else ()),
        mock.patch.object(os, "posix_fadvise", wraps=os.posix_fadvise) as advise,
        tvm_stack.load(artifact, "cuda", max_context=16, max_batch=1),
    ):
        return [call.args[1:] for call in advise.call_args_list if call.args[3] == os.POSIX_FADV_DONTNEED]


@pytest.mark.parametrize("integrated", [False, True])
def test_only_then_do_the_weights_leave_the_file_cache(integrated):
    artifact = builds.tiny()
    advice = emulate(builds.PROFILES["cuda"], advice_while_loading, artifact, integrated)
    if not integrated:
        assert advice == []
        return
    (name,) = read_manifest(artifact).weight_files
    stored = (artifact / name).read_bytes()
    header = 8 + int.from_bytes(stored[:8], "little")
    first, *parts, last = advice
    assert first[:2] == last[:2] == (0, 0)
    assert sum(size for _, size, _ in set(parts)) == len(stored) - header
