"""tvmstack run and bench, for a speech model."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from tvm_stack.engine.speech.transcript import TIMED_FORMATS, Format, Segment
from tvm_stack.support.terminal import write_result

if TYPE_CHECKING:
    from tvm_stack.engine.model import LanguageModel

SPEECH_FLAGS = ("language", "translate", "initial_prompt", "output_format")

_Command = TypeVar("_Command", bound=Callable[..., Any])


def speech_options(command: _Command) -> _Command:
    for option in (
        click.option(
            "--output-format", type=click.Choice(get_args(Format)), help="Of a transcript. Default: text."
        ),
        click.option("--initial-prompt", help="Text that is taken to come before the speech, such as names."),
        click.option("--translate", is_flag=True, help="Write the speech in English."),
        click.option("--language", help="The one spoken, such as de. Default: it is detected."),
    ):
        command = option(command)
    return command


def transcribe(
    model: LanguageModel,
    file: str | None,
    temperature: float | None,
    seed: int | None,
    language: str | None,
    translate: bool,
    initial_prompt: str | None,
    output_format: Format | None,
) -> None:
    """Plain text is printed as it comes."""
    form, printed = output_format or "text", False

    def show(segment: Segment) -> None:
        nonlocal printed
        _write(segment.text if printed else segment.text.lstrip())
        printed = True

    if file in (None, "-") and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError(f"{model.name} is a speech model. Name a sound file, or pipe one in.")
    began = time.perf_counter()
    try:
        transcript = model.transcribe(
            sys.stdin.buffer if file is None or file == "-" else file,
            show if form == "text" else None,
            language=language,
            task="translate" if translate else None,
            prompt=initial_prompt,
            timestamps=form in TIMED_FORMATS or None,
            temperature=temperature,
            seed=seed,
        )
    finally:
        _write("\n" if printed else "")
    seconds = time.perf_counter() - began
    _write("" if form == "text" else transcript.formatted(form))
    heard = f"language: {transcript.language}" if transcript.segments else "no speech was found"
    speed = f"{transcript.duration / seconds:.1f} times real time"
    click.echo(f"{transcript.duration:.1f} s of sound in {seconds:.1f} s, {speed}; {heard}", err=True)


def bench_speech(model: LanguageModel, tokens: int, repeat: int, as_json: bool) -> None:
    from tvm_stack.engine.speech.bench import measure_speech

    assert model._speech
    speed = measure_speech(model._speech, model._engine, tokens, repeat, partial(click.echo, err=True))
    if as_json:
        click.echo(json.dumps({"model": model.name, **dataclasses.asdict(speed)}, indent=2))
        return
    click.echo(f"encode  {speed.window_seconds:6g} s      {speed.encode_milliseconds:10.1f} ms")
    click.echo(f"decode  {speed.decode.tokens:6} tokens {speed.decode.tokens_per_second:10.1f} tokens/s")
    click.echo(f"That is {speed.real_time_factor:.1f} times real time (medians of {repeat}).")


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    write_result(text.encode(encoding, "replace").decode(encoding))
