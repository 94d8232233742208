"""A tiny Whisper transcribes on an emulated GPU as on the CPU."""

import shutil

import pytest

import tvm_stack
from tests.emulator.process import emulate
from tests.encoder_decoders import built
from tests.engine.speech.whispers import noise
from tests.quick_loads import quick_loads
from tvm_stack.artifact.profiles import resolve_target


def first_segment(artifact, device):
    with quick_loads(), tvm_stack.load(artifact, device) as model:
        return model.transcribe((noise(1.5), 16000), timestamps=True, temperature=[0]).segments[0]


def test_the_tokens_and_their_scores_are_the_cpus(tmp_path):
    (gpu,), artifact = (
        resolve_target("cuda-sm75"),
        shutil.copytree(built("whisper")[2], tmp_path / "artifact"),
    )
    tvm_stack.build(artifact, gpu.name)
    expected, got = first_segment(artifact, "cpu"), emulate(gpu, first_segment, artifact, "cuda")
    assert got.tokens == expected.tokens and got.avg_logprob == pytest.approx(expected.avg_logprob, abs=0.01)
