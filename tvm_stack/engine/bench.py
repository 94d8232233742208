"""Prefill and decode speed through the whole engine, measured as llama-bench measures them."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_stack.engine.model import LanguageModel
from tvm_stack.errors import RequestError


@dataclass(frozen=True)
class Speed:
    tokens: int  # in each run
    tokens_per_second: float  # the median of the runs
    runs: list[float]  # tokens/s


@dataclass(frozen=True)
class BenchResult:
    prefill: Speed
    decode: Speed


def time_prefill(model: LanguageModel, tokens: int, random: np.random.Generator) -> float:
    """Tokens/s of one run, from submitting a random prompt to its first generated token."""
    return tokens / _seconds(model, tokens, 1, random)


def time_decode(model: LanguageModel, tokens: int, random: np.random.Generator) -> float:
    """Tokens/s of one run of greedy one-token steps, from a one-token prompt."""
    return tokens / _seconds(model, 1, tokens, random)


def measure(
    model: LanguageModel,
    prompt_tokens: int = 512,
    decode_tokens: int = 128,
    repeat: int = 5,
    progress: Callable[[str], None] = lambda line: None,
) -> BenchResult:
    """Medians of `repeat` runs after a warm-up. Counts shrink to fit the context, and the result says so."""
    if min(prompt_tokens, decode_tokens, repeat) < 1:
        raise RequestError(
            f"prompt_tokens, decode_tokens and repeat are {prompt_tokens}, {decode_tokens} and {repeat}; "
            "each must be at least 1."
        )
    random = np.random.default_rng(0)
    room = model.runner.max_context - 1
    speeds = []
    for name, run, asked in (
        ("prefill", time_prefill, prompt_tokens),
        ("decode", time_decode, decode_tokens),
    ):
        tokens = min(asked, room)
        if tokens < asked:
            progress(f"{name}: the context has room for {tokens} of the {asked} tokens")
        run(model, tokens, random)  # touches the weights and the pages, and starts the workers
        runs = []
        for index in range(repeat):
            runs.append(run(model, tokens, random))
            progress(f"{name} {index + 1}/{repeat}: {runs[-1]:.1f} tokens/s")
        speeds.append(Speed(tokens, statistics.median(runs), runs))
    return BenchResult(*speeds)


def _seconds(model: LanguageModel, prompt_tokens: int, new_tokens: int, random: np.random.Generator) -> float:
    if prompt_tokens + new_tokens > model.runner.max_context:
        raise RequestError(
            f"The run needs {prompt_tokens + new_tokens} tokens of context, and the model has "
            f"{model.runner.max_context}. Measure fewer tokens."
        )
    prompt = random.integers(model.runner.vocab_size, size=prompt_tokens).tolist()
    start = time.perf_counter()
    model.complete(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True, checkpoint_settings=False)
    return time.perf_counter() - start
