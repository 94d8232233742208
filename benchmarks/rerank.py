"""A reranker on the CPU beside sentence-transformers' CrossEncoder, from texts to scores, in turns."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import click
import numpy as np

import tvm_stack
from tvm_stack.support.host import usable_cores
from tvm_stack.support.texts import reference_text

QUERY = "When is a name in a function local, and when is it global?"
# Documents in a request, and the fewest and most words in each.
WORKLOADS = {"1 short": (1, 12, 12), "32 passages": (32, 15, 120)}
_PAUSE = 0.05  # seconds, for the other side's threads to stop spinning
_TURN = 0.1  # the least seconds for which one side is timed


def passages(count: int, fewest: int, most: int) -> list[str]:
    """Pieces of Python's language reference."""
    words, rng = reference_text("naming").split(), random.Random(0)
    starts = (rng.randrange(len(words) - most) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(fewest, most)]) for start in starts]


def _seconds(run: Callable[[], object]) -> float:
    time.sleep(_PAUSE)
    began, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < _TURN:
        run()
        count += 1
    return spent / count


def _scores(model: Any, documents: Sequence[str]) -> list[float]:
    return [each.score for each in sorted(model.rerank(QUERY, documents))]


@click.command()
@click.argument("source")
@click.argument("artifacts", nargs=-1, required=True)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(source: str, artifacts: tuple[str, ...], threads: int, rounds: int) -> None:
    """SOURCE is a Hugging Face id or folder, and ARTIFACTS are builds of it."""
    import torch
    from sentence_transformers import CrossEncoder

    torch.set_num_threads(threads)
    peer = CrossEncoder(source, device="cpu")
    with ExitStack() as stack:
        models = [stack.enter_context(tvm_stack.load(each, "cpu", threads=threads)) for each in artifacts]
        for name, sizes in WORKLOADS.items():
            documents = passages(*sizes)
            pairs = [(QUERY, each) for each in documents]
            # It sorts by length, so batches smaller than its default of 32 have less padding.
            sides: dict[str, Callable[[], Any]] = {
                f"CrossEncoder, batches of {size}": partial(peer.predict, pairs, batch_size=size)
                for size in ((32, 8) if len(pairs) > 8 else (32,))
            }
            sides |= {
                path: partial(_scores, model, documents)
                for path, model in zip(artifacts, models, strict=True)
            }
            scores = [np.array(run()) for run in sides.values()]
            times = zip(*([_seconds(run) for run in sides.values()] for _ in range(rounds)), strict=True)
            medians = list(map(statistics.median, times))
            for side, found, seconds in zip(sides, scores, medians, strict=True):
                click.echo(
                    f"{name}: {side}: {1000 * seconds:.1f} ms, {medians[0] / seconds:.2f} times the first's "
                    f"speed, scores within {np.abs(found - scores[0]).max():.1e} of its"
                )


if __name__ == "__main__":
    main()
