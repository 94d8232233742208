"""GPT-2 with its real weights, whose checkpoint has old names and stored masks."""

import numpy as np
import torch
import transformers

import tvm_stack
from tests.models import BEST_VARIANT, expected_logits, run_interleaved

MODEL = "openai-community/gpt2"
TEXT = "Alan Turing theorized that computers would one day become the most powerful machines on the planet. "


def test_real_weights_match_transformers(tmp_path):
    artifact = tvm_stack.build(MODEL, BEST_VARIANT, "f32", output=tmp_path / "out")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT * 2).input_ids
    texts = [tokens[:24], tokens[7:31]]
    with tvm_stack.load(artifact) as model:
        found = run_interleaved(model.runner, texts, [(18, 0), (1, 5), (1, 1), (3, 17), (1, 1)])
    source = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for text, logits in zip(texts, found, strict=True):
        # A row's logits share an offset of up to a few hundred, whose rounding changes no probability.
        ours, theirs = (torch.tensor(x).log_softmax(-1) for x in (logits, expected_logits(source, text)))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
