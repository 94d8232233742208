"""What ranks cost for each token, and how far their logprobs are from one device's.

python -m benchmarks.tensor_parallel WHOLE SPLIT... [--rounds 5]
"""

import argparse
import os
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import tvm_stack
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.runtime.memory import byte_size
from tvm_stack.support.texts import reference_text

PROMPT, ANSWER = 512, 32  # tokens


def weight_bytes(manifest: Manifest) -> int:
    return sum(byte_size(array) for weight in manifest.weights for array in weight.arrays.values())


def milliseconds(model: Any, rng: np.random.Generator) -> tuple[float, float]:
    """For each token of decode and of prefill. Random prompts miss the prefix cache."""
    vocabulary, options = model.runner.vocab_size, {"temperature": 0, "ignore_eos": True}
    decode = model.complete(rng.integers(vocabulary, size=8).tolist(), max_tokens=ANSWER + 1, **options)
    prefill = model.complete(rng.integers(vocabulary, size=PROMPT).tolist(), max_tokens=1, **options)
    return 1e3 * decode.decode_seconds / ANSWER, 1e3 * prefill.prefill_seconds / PROMPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", type=Path, nargs="+", help="for one device, and then split")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("TVM_USE_RUNTIME_LIB", "1")

    with ExitStack() as stack:
        models = [
            stack.enter_context(
                tvm_stack.load(path, options.device, threads=options.threads, max_context=1024, draft="none")
            )
            for path in options.artifacts
        ]
        tokens = models[0].tokenize(reference_text("objects"))[:PROMPT]
        reference = models[0].logprobs(tokens)
        gaps = [float(np.abs(model.logprobs(tokens) - reference).max()) for model in models]
        rng = np.random.default_rng(0)
        rounds = np.array([[milliseconds(model, rng) for model in models] for _ in range(options.rounds)])

    print(
        "| Ranks | Largest rank's weights | Largest logprob gap | Decode, ms a token | Prefill, ms a token |"
    )
    print("|---|---|---|---|---|")
    for index, path in enumerate(options.artifacts):
        whole = read_manifest(path)
        parts = whole.parts
        times = [
            f"{statistics.median(own):.1f} ({statistics.median(own / first):.2f}x)"
            for own, first in zip(rounds[:, index].T, rounds[:, 0].T, strict=True)
        ]
        share = max(map(weight_bytes, parts)) / weight_bytes(whole)
        print(f"| {len(parts)} | {share:.1%} | {gaps[index]:.1e} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
