"""Requests that start together on a real artifact. It imports little, since devices' processes run it."""

from queue import SimpleQueue

import tvm_stack


def complete_together(artifact, device, prompts, rounds, **settings):
    """For each round's options, the completion of each prompt."""
    results = []
    with tvm_stack.load(artifact, device, max_batch=len(prompts), batch_wait=10_000, **settings) as model:
        for options in rounds:
            queues = [SimpleQueue() for _ in prompts]
            for prompt, queue in zip(prompts, queues, strict=True):
                model._engine.submit(model._processor.completion(prompt, options), queue.put)
            results.append([queue.get(timeout=300).completion for queue in queues])
    return results
