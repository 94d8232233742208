"""Two models that take turns on a GPU, in the process that has it."""

from concurrent.futures import ThreadPoolExecutor

import tvm_stack

BUDGET = 40_000_000
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def answers(artifact, device, prompts):
    """Each prompt's tokens from each model, asked for at once, and the bytes that the two have planned."""
    one, other = models = tvm_stack.load([artifact] * 2, device, memory=BUDGET, max_batch=2, max_context=64)
    with one, other, ThreadPoolExecutor(2 * len(prompts)) as pool:
        jobs = [[pool.submit(model.complete, prompt, **GREEDY) for prompt in prompts] for model in models]
        tokens = [[list(job.result().token_ids) for job in own] for own in jobs]
        assert one._engine.turn.is_shared
        return tokens, sum(model.runner.plan.total_bytes for model in models)
