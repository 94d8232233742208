"""Requests with media on a real artifact. It imports little, since devices' processes run it."""

import itertools
from queue import SimpleQueue
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import tvm_stack
from tests.engine.fakes import always_guess
from tvm_stack.engine.input_processor import is_chat
from tvm_stack.engine.loop import Stats

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "checkpoint_settings": False}


class Found(NamedTuple):
    tokens: list[list[int]]
    logprobs: list[list[float]]
    stats: Stats
    summary: str
    judged: bool  # a step went behind guesses that the device had yet to judge


class Oracle:
    """Guesses from the answers that it has been told, and gets every fourth token wrong."""

    runs_model = False

    def __init__(self):
        self.answers = {}

    def chances(self, request):
        return itertools.repeat(1.0, 15 * (request in self.answers))

    def draft(self, requests, lengths):
        texts = [[t ^ (i % 4 == 2) for i, t in enumerate(self.answers[r])] for r in requests]
        return [
            x[len(r.tokens) - len(r.prompt) :][:n] for x, r, n in zip(texts, requests, lengths, strict=True)
        ]

    def forget(self, request):
        pass


def answered(device, artifact, prompts, **settings):
    """All run at once, and towers stop for steps. Then they run from the cache, at last with guesses."""
    oracle, rounds = Oracle(), []
    with (
        pytest.MonkeyPatch.context() as patches,
        mock.patch("tvm_stack.loading._drafters", return_value=[oracle]),
        tvm_stack.load(artifact, device, max_batch=12, max_pause=1, **settings) as model,
        mock.patch.object(model.runner, "submit", wraps=model.runner.submit) as submit,
    ):
        always_guess(patches)
        for options in (scored := GREEDY | {"logprobs": 0}, GREEDY, scored):
            requests = [model._request(prompt, options, is_chat(prompt))[0] for prompt in prompts]
            if len(rounds) == 2:
                oracle.answers = {r: done.token_ids for r, done in zip(requests, rounds[0], strict=True)}
            queues = [SimpleQueue() for _ in prompts]
            for request, queue in zip(requests, queues, strict=True):
                model._engine.submit(request, queue.put)
            events = [queue.get(timeout=300) for queue in queues]
            assert not any(isinstance(event, Exception) for event in events), events
            rounds.append([event.completion for event in events])
        first, second, third = ([each.token_ids for each in done] for done in rounds)
        scores, guessed = ([[x.logprob for x in each.logprobs] for each in done] for done in rounds[::2])
        assert first == second == third
        np.testing.assert_allclose(guessed, scores, atol=1e-4)
        stats = model._engine.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
        judged = any(len(call.args[0].guesses) for call in submit.call_args_list)
        return Found(first, scores, stats, model.runner.summary, judged)
