"""An encoder-decoder's greedy answers on the CPU, in turns with Transformers at f32.

python -m benchmarks.encoder_decoders ARTIFACT... [--threads N] [--rounds N]

The artifacts are builds of one model. Each side writes a fixed number of tokens for sources that it has
not seen, so that no cache helps.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

import tvm_stack
from tvm_stack.artifact.origins import with_paths
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.checkpoints.hub import locate
from tvm_stack.engine.model import LanguageModel
from tvm_stack.support.host import usable_cores

# The requests at once, and each one's tokens of source and of answer.
WORKLOADS = {"a sentence": (1, 24, 24), "a summary": (1, 480, 48), "8 sentences": (8, 24, 24)}
PEER = "Transformers f32"
_PAUSE = 0.05  # seconds, for the other side's threads to stop spinning

Side = Callable[[list[list[int]], int], object]


def ours(model: LanguageModel, sources: list[list[int]], tokens: int) -> object:
    with ThreadPoolExecutor(len(sources)) as pool:
        return list(pool.map(partial(model.complete, max_tokens=tokens, ignore_eos=True), sources))


def theirs(model: Any, sources: list[list[int]], tokens: int) -> object:
    with torch.inference_mode():
        return model.generate(
            torch.tensor(sources), min_new_tokens=tokens, max_new_tokens=tokens, num_beams=1
        )


@click.command()
@click.argument("artifacts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(artifacts: tuple[Path, ...], threads: int, rounds: int) -> None:
    manifest, random = with_paths(read_manifest(artifacts[0])), np.random.default_rng(0)
    folder = locate(manifest.source.model, manifest.source.revision).folder
    torch.set_num_threads(threads)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    with ExitStack() as stack:
        sides: dict[str, Side] = {PEER: partial(theirs, peer)}
        for path in artifacts:
            model = stack.enter_context(tvm_stack.load(path, "cpu", threads=threads, draft="none"))
            sides[f"tvmstack {read_manifest(path).quant}"] = partial(ours, model)
        for side in sides.values():
            side([[5] * 8], 4)
        for name, (count, length, tokens) in WORKLOADS.items():
            seconds = {label: list[float]() for label in sides}
            for turn in range(rounds):
                sources = random.integers(10, manifest.model.vocab_size // 2, (count, length)).tolist()
                for label in list(sides)[:: -1 if turn % 2 else 1]:
                    time.sleep(_PAUSE)
                    began = time.perf_counter()
                    sides[label](sources, tokens)
                    seconds[label].append(time.perf_counter() - began)
            click.echo(f"{name}: {length} tokens in, {tokens} out")
            for label, times in seconds.items():
                ratios = np.divide(seconds[PEER], times)
                spread = f"{np.median(ratios):.2f} times as fast ({ratios.min():.2f} to {ratios.max():.2f})"
                click.echo(f"  {label:18}{1000 * statistics.median(times):6.0f} ms  {spread}")


if __name__ == "__main__":
    main()
