"""Towers and the decoders that read them, through the real runners."""

import numpy as np
import pytest
import torch

from tests import encoder_decoders
from tests.conformance.rotation import also
from tests.runtime.encoded import GREEDY, answered
from tests.runtime.offload.builds import built_from, on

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
