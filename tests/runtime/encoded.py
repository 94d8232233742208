"""Requests with media on a real artifact. It imports little, since devices' processes run it."""

from queue import SimpleQueue

import tvm_stack
from tests.engine.fakes import wait_until
from tvm_stack.engine.input_processor import Task
from tvm_stack.engine.media.item import Media, digest_of

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "checkpoint_settings": False}


def media_of(modality, inputs, *fields):
    return Media(modality, digest_of(inputs), lambda: inputs, *fields)


def answered(device, artifact, asked, **settings):
    """Each of `asked` is a prompt, and the arguments of `media_of` for each of its items.

    All run at once with logprobs, towers stopping for steps. Then they run again without, from the cache.
    """
    with tvm_stack.load(artifact, device, max_batch=4, max_pause=1, **settings) as model:
        engine, processor, rounds = model._engine, model._processor, []
        for options in ({"logprobs": 0}, {}):
            queues = [SimpleQueue() for _ in asked]
            for (prompt, items), queue in zip(asked, queues, strict=True):
                task = Task(prompt, "prompt", True, frozenset(), media=[media_of(*each) for each in items])
                engine.submit(processor.request(task, processor.plan(GREEDY | options, task)), queue.put)
            events = [queue.get(timeout=300) for queue in queues]
            assert not any(isinstance(event, Exception) for event in events), events
            rounds.append([event.completion for event in events])
        wait_until(lambda: not engine._has_steps())
        assert [each.token_ids for each in rounds[0]] == [each.token_ids for each in rounds[1]]
        scores = [[score.logprob for score in each.logprobs] for each in rounds[0]]
        return [each.token_ids for each in rounds[0]], scores, engine.stats(), model.runner.summary
