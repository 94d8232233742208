"""RoBERTa numbers only the tokens that are not padding, and starts at 2."""

import numpy as np

import tvm_stack
from tests.compiler.comparing import assert_close
from tests.models import BEST_VARIANT, expected_logits, run_interleaved, save, tiny_model
from tvm_stack.artifact.reader import read_manifest

PAD = 1


def test_padding_is_not_counted_up_to_the_last_position(tmp_path):
    model = tiny_model("roberta", is_decoder=True, num_hidden_layers=1, pad_token_id=PAD)
    # The count must be exact even in a rounded cache, so nothing else that goes through it may show.
    model.roberta.encoder.layer[0].attention.output.dense.weight.data.zero_()
    artifact = tvm_stack.build(
        save(model, tmp_path / "model"), BEST_VARIANT, "f32", kv="q8", output=tmp_path / "out"
    )
    rng = np.random.default_rng(0)
    texts = rng.integers(3, 259, (2, 698))
    texts[0, rng.random(698) < 0.7] = PAD
    with tvm_stack.load(artifact) as loaded:
        assert read_manifest(artifact).model.max_context == 698
        found = run_interleaved(loaded.runner, texts, [(300, 5), (1, 1), (1, 400), (200, 291), (196, 1)])
    for text, logits in zip(texts, found, strict=True):
        assert_close(logits, expected_logits(model, text))
