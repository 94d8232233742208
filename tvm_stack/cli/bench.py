"""tvmstack bench"""

import dataclasses
import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.cli.common import model_options, open_model, refuse_flags
from tvm_stack.cli.transcribe import bench_speech
from tvm_stack.errors import ArtifactError

if TYPE_CHECKING:
    from tvm_stack.engine.tensor.model import TensorModel

_POSITIVE = click.IntRange(min=1)


@click.command()
@model_options
@click.option("--prompt-tokens", type=_POSITIVE, default=512, show_default=True, help="Tokens to prefill.")
@click.option("--decode-tokens", type=_POSITIVE, default=128, show_default=True, help="Tokens to generate.")
@click.option("--repeat", type=_POSITIVE, default=5, show_default=True, help="Timed runs, after one warm-up.")
@click.option(
    "--size", "sizes", multiple=True, metavar="NAME=N", help="A dimension of a tensor model; repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench(
    prompt_tokens: int,
    decode_tokens: int,
    repeat: int,
    sizes: tuple[str, ...],
    as_json: bool,
    **model_settings: Any,
) -> None:
    """Measure prefill and decode speed, or the time of a tensor model's run."""
    from tvm_stack.engine.bench import measure
    from tvm_stack.engine.tensor.model import TensorModel

    dimensions = parse_sizes(sizes)
    # A model often repeats itself after a random prompt, so guesses would flatter it.
    model_settings["draft"] = model_settings["draft"] or "none"
    with open_model(**model_settings) as model:
        if isinstance(model, TensorModel):
            refuse_flags(("prompt_tokens", "decode_tokens"), "a tensor model", "Use --size.")
            _bench_tensors(model, dimensions, repeat, as_json)
            return
        if model.transcribes:
            refuse_flags(("prompt_tokens", "sizes"), "a speech model", "Use --decode-tokens.")
            bench_speech(model, decode_tokens, repeat, as_json)
            return
        refuse_flags(("sizes",), "a language model", "Use --prompt-tokens and --decode-tokens.")
        result = measure(model, prompt_tokens, decode_tokens, repeat, partial(click.echo, err=True))
    if as_json:
        click.echo(json.dumps({"model": model.name, **dataclasses.asdict(result)}, indent=2))
        return
    for name, speed in (("prefill", result.prefill), ("decode", result.decode)):
        click.echo(
            f"{name:8}{speed.tokens:6} tokens {speed.tokens_per_second:10.1f} tokens/s"
            f"  (median of {repeat}, {min(speed.runs):.1f} to {max(speed.runs):.1f})"
        )


def parse_sizes(sizes: tuple[str, ...]) -> dict[str, int]:
    pairs = [re.fullmatch(r"(.+)=(\d{1,9})", size) for size in sizes]
    if not all(pairs):
        raise click.UsageError("Write --size as a dimension's name and a number, such as batch=8.")
    if len(found := {pair[1]: int(pair[2]) for pair in pairs if pair}) < len(sizes):
        raise click.UsageError("--size names a dimension twice. Give each one size.")
    return found


def stored_inputs(folder: Path, name: str, info: TensorInfo, sizes: dict[str, int]) -> dict[str, Any]:
    """The self-test's, at those sizes."""
    from tvm_stack.engine.tensor.bench import resized
    from tvm_stack.selftest.tensor_answers import read_answers

    if (inputs := read_answers(folder, "input")) is None:
        raise ArtifactError(f"{name} holds no inputs to run on. Build it with small --example-inputs.")
    return resized(info, inputs, sizes)


def _bench_tensors(model: "TensorModel", sizes: dict[str, int], repeat: int, as_json: bool) -> None:
    from tvm_stack.engine.tensor.bench import measure_run

    timing = measure_run(model, stored_inputs(model.folder, model.name, model.info, sizes), repeat)
    if as_json:
        click.echo(json.dumps({"model": model.name, **dataclasses.asdict(timing)}, indent=2))
        return
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in timing.shapes.items())
    spread = f"median of {repeat}, {min(timing.runs):.2f} to {max(timing.runs):.2f}"
    click.echo(f"{timing.milliseconds:.2f} ms a run on {shapes}  ({spread})")
