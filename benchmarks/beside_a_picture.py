"""How long a stream waits for its tokens while another request's picture is encoded."""

import itertools
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import tvm_stack
from tvm_stack.engine.model import LanguageModel

GREEDY: Any = {"temperature": 0, "ignore_eos": True}
_salts = map(str, itertools.count())  # so that nothing is cached


def first_token(model: LanguageModel, picture: Path, question: str, salt: str) -> float:
    """In seconds."""
    content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    start = time.perf_counter()
    model.complete([{"role": "user", "content": content}], max_tokens=1, cache_salt=salt, **GREEDY)
    return time.perf_counter() - start


def gaps(model: LanguageModel, picture: Path | None) -> str:
    """Those of one stream, for a second alone, or else until the picture's first token."""
    times: list[float] = []
    stream = model._processor.completion("Once upon a time", GREEDY)
    model._engine.submit(stream, lambda _: times.append(time.perf_counter()), streaming=True)
    time.sleep(0.3)
    start, ending = len(times) - 1, ""
    if picture:
        ending = (
            f"; the picture's first token after {first_token(model, picture, 'What?', next(_salts)):.2f} s"
        )
    else:
        time.sleep(1)
    model._engine.cancel(stream)
    median, high, most = np.percentile(1000 * np.diff(times[start:]), [50, 95, 100])
    return f"gaps of {median:.0f} ms, 95% within {high:.0f}, at most {most:.0f}{ending}"


@click.command(help=__doc__)
@click.argument("artifact")
@click.argument("picture", type=click.Path(exists=True, path_type=Path))
@click.option("--max-pause", type=float, help="As for `tvmstack serve`.")
def main(artifact: str, picture: Path, max_pause: float | None) -> None:
    with tvm_stack.load(artifact, max_pause=max_pause, draft="none") as model:
        assert isinstance(model, LanguageModel)
        salt = next(_salts)
        for name, question in (("The picture alone", "What is this?"), ("A second question", "Where is it?")):
            click.echo(f"{name}: its first token after {first_token(model, picture, question, salt):.2f} s")
        click.echo(f"A stream alone: {gaps(model, None)}")
        click.echo(f"Beside the picture: {gaps(model, picture)}")


if __name__ == "__main__":
    main()
