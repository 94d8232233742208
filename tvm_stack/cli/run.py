"""tvmstack run"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import select
import sys
from typing import TYPE_CHECKING, Any

import click

from tvm_stack.cli.common import model_options, open_model
from tvm_stack.errors import RequestError
from tvm_stack.support.terminal import write_result

if TYPE_CHECKING:
    from tvm_stack.engine.model import LanguageModel, Stream
    from tvm_stack.engine.options import Options

_MOST_PIPED_BYTES = 64 * 10**6
_QUIET_SECONDS = 1


@click.command()
@model_options
@click.argument("prompt", required=False)
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's own setting, or else 0.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Default: until the model ends or the context is full."
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
def run(
    prompt: str | None,
    temperature: float | None,
    max_tokens: int | None,
    seed: int | None,
    system: str | None,
    raw: bool,
    **model_settings: Any,
) -> None:
    """Answer PROMPT, or without one, chat: each line of standard input is a turn.

    Text that is piped in goes before PROMPT.
    """
    from tvm_stack.engine.options import resolve
    from tvm_stack.engine.tensor.model import TensorModel

    options: Options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    resolve(options, {})  # refuse a bad setting before the model is built or loaded
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Give only one.")
    with open_model(**model_settings) as model:
        if isinstance(model, TensorModel):
            raise RequestError(
                f"{model.name} is a tensor model, which takes no prompt. "
                "Use `tvmstack serve`, or `tvm_stack.load(...).run` in Python."
            )
        if system is not None and not model.has_chat_template:
            raise RequestError(f"--system needs a chat template, and {model.name} has none. Leave it out.")
        history = None
        if model.has_chat_template and not raw:
            history = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            _converse(model, history, options)
        else:
            _answer(model, "\n\n".join(filter(None, [_piped_text(), prompt])), history, options)


def _piped_text() -> str:
    """Reads all of standard input unless that is a terminal, and drops its last line ends."""
    from tvm_stack.support.texts import read_stream

    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with contextlib.suppress(io.UnsupportedOperation):  # a stream in memory
        if fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:  # as nohup leaves it
            return ""
        if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
            click.echo("Waiting for the text on standard input. To give none, add `< /dev/null`.", err=True)
    return read_stream(sys.stdin.buffer, "the piped input", _MOST_PIPED_BYTES).rstrip("\r\n")


def _converse(model: LanguageModel, history: list[dict[str, str]] | None, options: Options) -> None:
    interactive = sys.stdin.isatty()
    if history is None:
        click.echo("No chat template is in use, so each line is continued on its own.", err=True)
    if interactive:
        click.echo("Ctrl-D or Ctrl-C ends the chat.", err=True)
    try:
        while True:
            if interactive:
                click.echo("> ", nl=False, err=True)
            if not (line := sys.stdin.readline()):
                break
            if not line.strip():
                continue
            try:
                _answer(model, line.rstrip("\r\n"), history, options)
            except RequestError as error:
                if not interactive:
                    raise
                click.echo(f"Error: {error}", err=True)
    except KeyboardInterrupt:
        pass
    if interactive:
        click.echo(err=True)


def _answer(model: LanguageModel, text: str, history: list[dict[str, str]] | None, options: Options) -> None:
    """Print the answer to one turn, and add both to `history`. Without a history, the text goes in raw."""
    if history is None:
        _print(model.stream(text, **options))
        return
    turn = {"role": "user", "content": text}
    answer = _print(model.stream([*history, turn], **options))
    history += [turn, {"role": "assistant", "content": answer}]


def _print(stream: Stream) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    with stream:
        try:
            for piece in stream:
                write_result(piece.encode(encoding, "replace").decode(encoding))  # it may not be UTF-8
        finally:
            print(flush=True)
    done = stream.completion
    assert done is not None
    prompt, answer = len(done.prompt_token_ids), len(done.token_ids)
    report = f"prompt: {prompt} tokens, {prompt / done.prefill_seconds:.1f} tokens/s; answer: {answer} tokens"
    if answer > 1:  # the first token came with the prompt
        report += f", {(answer - 1) / done.decode_seconds:.1f} tokens/s"
    if done.finish_reason == "length":
        report += "; cut off at the token limit"
    click.echo(report, err=True)
    return done.text
