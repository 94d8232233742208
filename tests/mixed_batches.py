"""One check of the engine on any GPU: mixed batches, a shared prefix and wrong guesses."""

import itertools
from collections import Counter

import numpy as np

from tests.emulator import engine
from tests.models import expected_logits


def check_mixed_batches(model, answer, tolerance, cached=32):
    """`answer(first, together)` runs `engine.answer` on the device. `model` is Transformers'."""
    rng, vocabulary = np.random.default_rng(0), model.config.get_text_config().vocab_size
    first, tail, short, long = (rng.integers(4, vocabulary, size).tolist() for size in (37, 5, 2, 75))
    completions, alone, mixed = answer(first, [first[:34] + tail, short, long])

    for done in completions:
        logits = expected_logits(model, done.prompt_token_ids + done.token_ids[:-1])[-len(done.token_ids) :]
        expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
        assert len(done.logprobs) == engine.OPTIONS["max_tokens"]
        for entry, row in zip(done.logprobs, expected, strict=True):
            np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=tolerance)
            assert row[entry.token_id] >= row.max() - tolerance

    assert completions[1].cached_tokens >= cached
    assert any(after[0] <= before[-1] for (_, before), (_, after) in itertools.pairwise(alone))  # a rollback
    shares = [sorted(Counter(sequences).values()) for sequences, _ in mixed]
    assert any(share[0] <= 4 < share[-1] for share in shares)  # a short run beside a long one
