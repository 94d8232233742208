"""What a draft head's guess costs, and how often it must be right to pay."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from tvm_stack.artifact.reader import open_artifact
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.runtime.batch import Batch, run_logits
from tvm_stack.runtime.loader import load_runners
from tvm_stack.runtime.options import LoadOptions

_CONTEXT = 128  # tokens


@click.command(help=__doc__)
@click.argument("artifact", type=Path)
@click.option("--threads", type=int)
@click.option("--rounds", default=30)
def main(artifact: Path, threads: int | None, rounds: int) -> None:
    options = LoadOptions("cpu", threads, max_context=2 * _CONTEXT)
    (runner,) = load_runners([(artifact, open_artifact(artifact))], options, Autotuner(options))
    if not (head := runner.draft_head):
        raise click.ClickException(f"{artifact} has no draft head.")
    table = np.arange(2 * _CONTEXT // runner.page_size, dtype=np.int32)
    tables, first = np.tile(table, (len(runner.groups), 1, 1)), np.zeros(1, np.int32)

    def step(start: int, count: int) -> Batch:
        rows = np.arange(count, dtype=np.int32)
        return Batch(rows + 100, rows + start, rows * 0, tables, rows)

    for start in range(0, _CONTEXT, 32):
        run_logits(runner, prompt := step(start, 32))
        head.follow(prompt, head.model_states())
    one, two = step(_CONTEXT, 1), step(_CONTEXT, 2)
    works: dict[str, Callable[[], object]] = {
        "a plain step": lambda: run_logits(runner, one),
        "the head's keys": lambda: head.follow(one, head.model_states()),
        "a guess": lambda: next(head.predict(first, short=True))[0].argmax(),
        "a step with one guess": lambda: run_logits(runner, two),
        "a guess among all tokens": lambda: next(head.predict(first, short=False))[0].argmax(),
    }
    seconds = defaultdict[str, list[float]](list)
    for name, work in list(works.items()) * rounds:
        began = time.perf_counter()
        work()
        seconds[name].append(time.perf_counter() - began)
    plain, following, short, verifying, whole = map(statistics.median, seconds.values())
    for name, times in seconds.items():
        click.echo(f"{name}: {statistics.median(times) * 1000:.2f} ms")
    rates = [(verifying + following + guess) / plain - 1 for guess in (short, whole)]
    click.echo(f"A first guess pays if it is right in {rates[0]:.0%} of steps, or {rates[1]:.0%} among all.")


if __name__ == "__main__":
    main()
