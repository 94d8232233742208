"""Where RoPE follows the length of the text, a request gets the same answer in any traffic as alone."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.fakes import KNOWN, VOCAB, FakeGpu, hashed_logits, make_model
from tests.engine.test_prefix_cache import computed_tokens
from tests.engine.test_scheduling import run_together
from tests.engine.test_state_machine import Guesser
from tests.engine.windowed import WindowedRunner
from tvm_stack.artifact.manifest import LengthRule

CONTEXT = 32
PHI3 = LengthRule(12, gradual=False, recomputes=True)


def rotated(rule, token, length):
    """Stands for a token's keys in a text of that length."""
    turns = 0 if length <= rule.threshold else length if rule.gradual else 1
    return (token + 7 * turns) % VOCAB


def generate(rule, prompt, count):
    """As Transformers does it, with a cache."""
    tokens, cache = list(prompt), []
    for _ in range(count):
        if rule.recomputes and len(cache) <= rule.threshold < len(tokens):
            cache = []
        cache += [rotated(rule, token, len(tokens)) for token in tokens[len(cache) :]]
        tokens.append(int(hashed_logits(cache)[:KNOWN].argmax()))
    return tokens[len(prompt) :]


class Rotating(WindowedRunner):
    def submit(self, batch, draws=None):
        pairs = zip(batch.tokens.tolist(), batch.lengths.tolist(), strict=True)
        super().submit(replace(batch, tokens=np.int32([rotated(self.length_rule, *each) for each in pairs])))


class RotatingGpu(FakeGpu, Rotating):
    pass


class Oracle(Guesser):
    """Guesses three tokens right, whatever that costs."""

    def __init__(self, rule):
        self.rule, self.waits = rule, False

    def propose(self, requests, room):
        known = [len(r.text_offsets) + len(r.pending) + len(r.guesses) for r in requests]
        ahead = [generate(self.rule, r.prompt, n + 3)[-3:] for r, n in zip(requests, known, strict=True)]
        return [g[: min(room // len(requests), r.room - 1)] for g, r in zip(ahead, requests, strict=True)]


def model_of(folder, rule, pages, kind=Rotating, step=8):
    runner = kind(pages, max_context=CONTEXT, max_step_tokens=step)
    runner.length_rule = rule
    return make_model(folder, runner)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("gradual", [False, True])
@pytest.mark.parametrize("way", ["plain", "overlap", "speculation", "speculation and overlap"])
def test_any_traffic(tmp_path, way, gradual, recomputes):
    preemptions = cached = accepted = overlapped = 0
    for seed in range(6):
        rng = random.Random(seed)
        rule = LengthRule(rng.choice([11, 12]), gradual, recomputes)
        pages = [{0: 12}, {0: 99}, {0: 14, 6: 8}][seed % 3]
        kind = RotatingGpu if "overlap" in way else Rotating
        with model_of(tmp_path, rule, pages, kind, rng.choice([5, 8, 16])) as model:
            if "speculation" in way:
                model._engine._speculator = Oracle(rule)
            texts = [[1] * 20]
            for _ in range(3):  # later prompts go on from earlier answers, whose keys may not suit them
                prompts = [rng.choice(texts)[: rng.randint(5, 20)] for _ in range(5)]
                jobs = [(prompt, {"max_tokens": rng.randint(1, 12)}) for prompt in prompts]
                for (prompt, options), done in zip(jobs, run_together(model, jobs), strict=True):
                    assert done.token_ids == generate(rule, prompt, options["max_tokens"])
                    texts.append(prompt + done.token_ids)
                    cached += done.cached_tokens
            stats = model._engine.stats()
        preemptions, accepted = preemptions + stats.preemptions, accepted + stats.accepted_tokens
        overlapped += getattr(model.runner, "overlapped", 0)
    assert preemptions and cached
    assert (bool(accepted), bool(overlapped)) == ("speculation" in way, "overlap" in way)


def test_a_prefix_is_shared_on_each_side_of_the_threshold_but_not_across_it(tmp_path):
    with model_of(tmp_path, PHI3, {0: 99}) as model:
        found = [model.complete([1] * size, max_tokens=1).cached_tokens for size in (9, 13, 12, 20)]
    assert found == [0, 0, 8, 12]


def test_an_answer_that_crosses_is_computed_again_once_and_serves_the_next_turn(tmp_path):
    with model_of(tmp_path, PHI3, {0: 99}) as model:
        answer = model.complete([1] * 9, max_tokens=12).token_ids
        assert computed_tokens(model) == 12 + 20 and not model._engine.stats().preemptions
        assert model.complete([1] * 9 + answer, max_tokens=1).cached_tokens == 20
