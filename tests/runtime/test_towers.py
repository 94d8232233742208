"""Towers and the decoders that read them, through the real runners."""

import numpy as np
import pytest
import torch

import tvm_stack
from tests import encoder_decoders
from tests.conformance.rotation import also
from tests.runtime.encoded import GREEDY, answered
from tests.runtime.offload.builds import built_from, on
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError, RequestError
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import plan_for
from tvm_stack.runtime.memory import byte_size, parameter_bytes
from tvm_stack.runtime.options import LoadOptions

# Three requests are padded to a graph for four. The longest source takes several steps' worth of rows.
SOURCES = [np.random.default_rng(size).integers(3, 259, (1, size), np.int32) for size in (5, 70, 17)]
FROM_SOURCES = [([1], [("text", [ids], ids.size)]) for ids in SOURCES]


def check_sources(model, found):
    tokens, scores, stats, summary = found
    for ids, answer, own in zip(SOURCES, tokens, scores, strict=True):
        with torch.no_grad():
            logits = model(
                torch.tensor(ids).long(), decoder_input_ids=torch.tensor([[1, *answer[:-1]]])
            ).logits
        best = logits[0].log_softmax(-1).max(-1)
        assert answer == best.indices.tolist() and len(answer) == GREEDY["max_tokens"]
        np.testing.assert_allclose(own, best.values, atol=1e-4)
    assert (stats.encoded_items, stats.cached_items) == (3, 3) and "Encoding text: weights" in summary


@pytest.mark.parametrize("target", ["cuda", *also("vulkan-baseline", "rocm-gfx1100")])
def test_an_encoder_decoder_on_a_gpu_whole_and_with_weights_on_the_host(target):
    model, checkpoint, _ = encoder_decoders.built("t5")
    artifact = built_from(lambda _: checkpoint, "t5", "f32", target)
    check_sources(model, on(target, answered, artifact, FROM_SOURCES))
    check_sources(model, split := on(target, answered, artifact, FROM_SOURCES, cpu_offload_gb=1))
    assert "Offloaded" in split[-1]


def test_the_plan_holds_the_tower_and_a_whole_source_within_any_budget():
    manifest = read_manifest(encoder_decoders.built("t5")[2])
    loads = [(manifest, Choice(manifest.libraries[0], 0))]
    page = sum(map(byte_size, manifest.libraries[0].cross_pools))
    with pytest.raises(DeviceError, match=r"\+ encoding \d"):
        plan_for(loads, LoadOptions(memory="100kB"))
    for budget in np.geomspace(2e6, 1e8, 12).astype(int).tolist():
        plan = plan_for(loads, LoadOptions(memory=budget))
        media = plan.media
        assert 0.9 * budget < plan.total_bytes <= budget
        assert media.weight_bytes == parameter_bytes(manifest.towers["text"].libraries[0])
        assert media.pages.pages * 16 >= 90 and media.page_bytes == (media.pages.pages + 1) * page


class Stopper:
    def __init__(self, most, allowed=0):
        self.calls, self._most, self._allowed = 0, most, allowed

    def allows(self, seconds):
        return seconds < self._allowed

    def __call__(self):
        self.calls += 1
        assert self.calls <= self._most, "stopped"
        return True


def test_a_tower_pauses_between_kernels_only_if_it_must_and_survives_being_stopped():
    with tvm_stack.load(encoder_decoders.built("t5")[2]) as model:
        tower = model.runner.towers["text"]
        plain = tower.encode([SOURCES[1]])
        with pytest.raises(Exception, match="stopped"):
            tower.encode([SOURCES[1]], Stopper(4))
        for pause in (often := Stopper(1000), once := Stopper(1000, allowed=3600)):
            np.testing.assert_array_equal(tower.encode([SOURCES[1]], pause), plain)
        assert often.calls > 8 and once.calls == 1
        tower._scratch.room = 30_000
        assert tower.encode([SOURCES[0]]).shape == (5, plain.shape[1])
        with pytest.raises(RequestError, match=r"scratch memory, and the plan has 30\.0 kB"):
            tower.encode([SOURCES[1]])
