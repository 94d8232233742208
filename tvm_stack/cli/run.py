"""tvmstack run"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import select
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from tvm_stack.cli.common import chat_template_option, model_options, open_model, refuse_flags
from tvm_stack.errors import RequestError
from tvm_stack.support.terminal import write_result

if TYPE_CHECKING:
    from tvm_stack.engine.model import LanguageModel, Stream
    from tvm_stack.engine.options import Options
    from tvm_stack.engine.results import Answer

_MOST_PIPED_BYTES = 64 * 10**6
_QUIET_SECONDS = 1
_COMMANDS = {"/clear": "Start a new conversation", "/exit": "End the chat", "/help": "Show this"}
_KEYS = {
    "Enter": "Send; pasted lines stay one message",
    "Alt+Enter": "Start a new line",
    "Up, Ctrl-R": "Bring back an earlier message, or search for one",
    "Ctrl-C": "Stop the answer, or drop what is typed; on an empty line, end the chat",
}


@click.command()
@model_options
@chat_template_option
@click.argument("prompt", required=False)
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's own setting, or else 0.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Default: until the model ends or the context is full."
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--no-history", is_flag=True, help="Do not keep what is typed in a chat for later chats.")
def run(
    prompt: str | None,
    temperature: float | None,
    max_tokens: int | None,
    seed: int | None,
    system: str | None,
    raw: bool,
    no_history: bool,
    **model_settings: Any,
) -> None:
    """Answer PROMPT, or without one, chat.

    Text that is piped in goes before PROMPT. Without PROMPT, each piped line is a turn.
    """
    from tvm_stack.engine.options import resolve
    from tvm_stack.engine.tensor.model import TensorModel

    options: Options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    resolve(options, {})  # refuse a bad setting before the model is built or loaded
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Give only one.")
    if raw:
        refuse_flags(["chat_template"], "--raw, which uses no template")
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
        if prompt is not None:
            _answer(model, "\n\n".join(filter(None, [_piped_text(), prompt])), history, options)
            return
        if history is None:
            click.echo("No chat template is in use, so each text is continued on its own.", err=True)
        if sys.stdin.isatty():
            _chat(model, history, options, keep=not no_history)
        else:
            _answer_lines(model, history, options)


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


def _answer_lines(model: LanguageModel, history: list[dict[str, Any]] | None, options: Options) -> None:
    """Piped lines are never commands, so that a file's text reaches the model as it is."""
    with contextlib.suppress(KeyboardInterrupt):
        for line in filter(str.strip, sys.stdin):
            _answer(model, line.rstrip("\r\n"), history, options)


def _chat(model: LanguageModel, history: list[dict[str, Any]] | None, options: Options, keep: bool) -> None:
    from tvm_stack.cli.line_editor import typed_messages

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # or it would only stop an answer, as Ctrl-C does
    opening = None if history is None else list(history)
    click.echo("/help lists the commands. Ctrl-D ends the chat.", err=True)
    for text in filter(str.strip, typed_messages(_COMMANDS, keep)):
        command = text.strip()
        if command == "/exit":
            return
        if command == "/clear":
            history = None if opening is None else list(opening)
            click.echo("The conversation is cleared.", err=True)
        elif command == "/help":
            click.echo("\n".join(f"{name:11}{use}" for name, use in (_COMMANDS | _KEYS).items()), err=True)
        elif re.fullmatch(r"/[a-z?]+", command):
            click.echo(f"There is no command {command}. /help lists them.", err=True)
        else:
            try:
                _answer(model, text, history, options)
            except KeyboardInterrupt:
                click.echo("Stopped. The model will not see this turn.", err=True)
            except RequestError as error:
                advice = " /clear makes room." if history != opening and _fits(model, opening, text) else ""
                click.echo(f"Error: {error}{advice}", err=True)


def _fits(model: LanguageModel, opening: list[dict[str, Any]] | None, text: str) -> bool:
    """Whether the text would be taken as the first turn."""
    try:
        model.stream([*(opening or ()), {"role": "user", "content": text}]).close()  # nothing runs yet
    except RequestError:
        return False
    return True


def _answer(model: LanguageModel, text: str, history: list[dict[str, Any]] | None, options: Options) -> None:
    """Print the answer to one turn, and add both to `history`. Without a history, the text goes in raw."""
    if history is None:
        _print(model.stream(text, **options))
        return
    turn = {"role": "user", "content": text}
    answer = _print(model.stream([*history, turn], **options))
    history += [turn, answer.message]


def _print(stream: Stream) -> Answer:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    from tvm_stack.engine.chat.output_parser import Content, Reasoning

    reasons = False
    encoding = sys.stdout.encoding or "utf-8"
    with stream:
        try:
            for piece in stream.pieces():
                if isinstance(piece, Reasoning):
                    click.echo(("" if reasons else "[reasoning] ") + piece.text, nl=False, err=True)
                elif isinstance(piece, Content):
                    click.echo("\n[answer]\n" if reasons else "", nl=False, err=True)
                    write_result(
                        piece.text.encode(encoding, "replace").decode(encoding)
                    )  # it may not be UTF-8
                reasons = isinstance(piece, Reasoning)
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
    return done.answer
