"""A language model and a reranker on one CPU: each one's speed while the other idles, and while it is busy.

`together` is one `load` of both, as `tvmstack serve A B` makes. `apart` loads each by itself, with threads
of its own, as two servers would have.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import click

import tvm_stack
from benchmarks.rerank import QUERY, passages
from tvm_stack.engine.tensor.loop import Pace
from tvm_stack.server.kserve.inference import STEP_SECONDS
from tvm_stack.support.host import usable_cores

_PROMPT = "The history of the printing press begins"


def stream(model: Any, seconds: float) -> dict[str, float]:
    times = [time.perf_counter()]
    with model.stream(_PROMPT, temperature=0, ignore_eos=True, max_tokens=1000) as pieces:
        for _ in pieces:
            times.append(time.perf_counter())
            if times[-1] > times[0] + seconds:
                break
    gaps = [later - earlier for earlier, later in pairwise(times[1:])]
    return {"tokens/s": len(gaps) / sum(gaps), "longest gap, ms": 1000 * max(gaps)}


def rank(model: Any, seconds: float) -> dict[str, float]:
    documents, began, count = passages(16, 15, 120), time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds:
        count += len(model.rerank(QUERY, documents))
    return {"pairs/s": count / spent}


@click.command()
@click.argument("language")
@click.argument("reranker")
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--seconds", type=click.FloatRange(min=0.2), default=1.0, help="Of each measurement.")
def main(language: str, reranker: str, threads: int, rounds: int, seconds: float) -> None:
    """LANGUAGE and RERANKER are artifacts."""
    options: dict[str, Any] = {"device": "cpu", "threads": threads, "draft": "none"}
    found: dict[tuple[str, str, str], list[float]] = {}
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        ways = {
            "apart": [tvm_stack.load(each, **options) for each in (language, reranker)],
            "together": tvm_stack.load([language, reranker], **options),
        }
        for writer, ranker in ways.values():
            stack.enter_context(ranker)._engine.pace = Pace(STEP_SECONDS)  # as a server has
            stream(stack.enter_context(writer), 0.2)
            rank(ranker, 0.2)
        # A model counts as idle only after some seconds, so each case has all its rounds in a row.
        for case, works in (("alone", [stream]), ("alone", [rank]), ("both busy", [stream, rank])):
            time.sleep(2 * (works == [rank]))
            for way, models in [*ways.items()] * rounds:
                jobs = [pool.submit(work, models[work is rank], seconds) for work in works]
                for name, value in (pair for job in jobs for pair in job.result().items()):
                    found.setdefault((case, name, way), []).append(value)
    for (case, name, way), values in sorted(found.items()):
        each = ", ".join(f"{value:.1f}" for value in values)
        click.echo(f"{case}, {way}: {statistics.median(values):.1f} {name} ({each})")


if __name__ == "__main__":
    main()
