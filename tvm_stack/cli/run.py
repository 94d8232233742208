"""tvmstack run"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import select
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tvm_stack.cli.common import chat_template_option, model_options, open_model, refuse_flags
from tvm_stack.cli.limits import LIMITS, limit_options, refuse_idle_limits
from tvm_stack.cli.transcribe import SPEECH_FLAGS, speech_options, transcribe
from tvm_stack.errors import RequestError
from tvm_stack.support.terminal import write_result

if TYPE_CHECKING:
    from tvm_stack.artifact.modalities import Modality
    from tvm_stack.engine.chat.attachments import Attachment
    from tvm_stack.engine.media.limits import MediaLimits
    from tvm_stack.engine.model import LanguageModel, Stream
    from tvm_stack.engine.options import Options
    from tvm_stack.engine.results import Answer
    from tvm_stack.engine.tensor.model import TensorModel

_MOST_PIPED_BYTES = 64 * 10**6
_QUIET_SECONDS = 1
_COMMANDS = {"/clear": "Start a new conversation", "/exit": "End the chat", "/help": "Show this"}
_ATTACHING = {"/image": "Put the picture FILE in the next message", "/audio": "Likewise a sound"}
_FILE = click.Path(exists=True, dir_okay=False)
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
@click.option("--image", multiple=True, type=_FILE, help="A picture for the first message. Repeatable.")
@click.option("--audio", multiple=True, type=_FILE, help="A sound for the first message. Repeatable.")
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's own setting, or else 0.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Default: until the model ends or the context is full."
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--no-history", is_flag=True, help="Do not keep what is typed in a chat for later chats.")
@limit_options
@speech_options
def run(
    prompt: str | None,
    image: tuple[str, ...],
    audio: tuple[str, ...],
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
    For an image classifier, PROMPT is a picture's file, and for a speech model a sound's.
    """
    from tvm_stack.engine.media.limits import MediaLimits
    from tvm_stack.engine.options import resolve
    from tvm_stack.engine.tensor.model import TensorModel

    options: Options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    resolve(options, {})  # refuse a bad setting before the model is built or loaded
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Give only one.")
    if raw:
        refuse_flags(["chat_template", "image", "audio"], "--raw, which uses no template")
    limits = MediaLimits(**{name: model_settings[name] for name in LIMITS})
    parts = [
        *(_part("image", path, limits) for path in image),
        *(_part("audio", path, limits) for path in audio),
    ]
    speech = {name: model_settings.pop(name) for name in SPEECH_FLAGS}
    with open_model(**model_settings) as model:
        if not isinstance(model, TensorModel) and model.transcribes:
            unused = ("max_tokens", "system", "raw", "chat_template", "image", "audio", *LIMITS)
            refuse_flags(unused, "a speech model", "Give the sound's file after the model, and no more.")
            transcribe(model, prompt, temperature, seed, **speech)
            return
        refuse_flags(SPEECH_FLAGS, f"{model.name}, which is no speech model")
        if isinstance(model, TensorModel) and model.info.classifier:
            _classify(model, [*filter(None, [prompt]), *image])
            return
        if isinstance(model, TensorModel):
            raise RequestError(
                f"{model.name} is a tensor model, which takes no prompt. "
                "Use `tvmstack serve`, or `tvm_stack.load(...).run` in Python."
            )
        if system is not None and not model.has_chat_template:
            raise RequestError(f"--system needs a chat template, and {model.name} has none. Leave it out.")
        refuse_idle_limits(model.modalities)
        if parts and not model.has_chat_template:
            raise RequestError(f"Pictures and sounds need a chat template, and {model.name} has none.")
        model._processor.readers.check_kinds(parts)
        history = None
        if model.has_chat_template and not raw:
            history = [] if system is None else [{"role": "system", "content": system}]
        if prompt is not None:
            _answer(model, "\n\n".join(filter(None, [_piped_text(), prompt])), history, options, parts)
            return
        if history is None:
            click.echo("No chat template is in use, so each text is continued on its own.", err=True)
        if sys.stdin.isatty():
            _chat(model, history, options, parts, keep=not no_history)
        else:
            _answer_lines(model, history, options, parts)


def _part(modality: Modality, path: str, limits: MediaLimits) -> Attachment:
    from tvm_stack.engine.chat.attachments import Attachment
    from tvm_stack.engine.media.files import read_file

    return Attachment(modality, read_file(path, modality, limits, modality), repr(path))


def _classify(model: TensorModel, paths: list[str]) -> None:
    refuse_flags(["audio", "temperature", "max_tokens", "seed", "system", "raw"], "an image classifier")
    refuse_idle_limits(["image"])
    if not paths:
        raise RequestError(f"{model.name} is an image classifier. Give a picture's file after its name.")
    for path in paths:
        lines = [f"{score:.4f}  {label}\n" for label, score in model.classify(path)]
        write_result("".join([f"{path}\n", *lines] if len(paths) > 1 else lines))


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


def _answer_lines(
    model: LanguageModel, history: list[dict[str, Any]] | None, options: Options, parts: list[Attachment]
) -> None:
    """Piped lines are never commands, so that a file's text reaches the model as it is."""
    with contextlib.suppress(KeyboardInterrupt):
        for line in filter(str.strip, sys.stdin):
            _answer(model, line.rstrip("\r\n"), history, options, parts)
    if parts:
        raise RequestError("Nothing was asked about the files. Give PROMPT.")


def _chat(
    model: LanguageModel,
    history: list[dict[str, Any]] | None,
    options: Options,
    parts: list[Attachment],
    keep: bool,
) -> None:
    from tvm_stack.cli.line_editor import typed_messages

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # or it would only stop an answer, as Ctrl-C does
    opening = None if history is None else list(history)
    click.echo("/help lists the commands. Ctrl-D ends the chat.", err=True)
    commands = _COMMANDS | {name: use for name, use in _ATTACHING.items() if name[1:] in model.modalities}
    for text in filter(str.strip, typed_messages(commands, keep)):
        command = text.strip()
        if command == "/exit":
            return
        if command == "/clear":
            history = None if opening is None else list(opening)
            parts.clear()
            click.echo("The conversation is cleared.", err=True)
        elif command == "/help":
            click.echo("\n".join(f"{name:11}{use}" for name, use in (commands | _KEYS).items()), err=True)
        elif (name := command.split()[0]) in commands.keys() & _ATTACHING:
            _attach(model, name, command.removeprefix(name).strip(), parts)
        elif re.fullmatch(r"/[a-z?]+", command):
            click.echo(f"There is no command {command}. /help lists them.", err=True)
        else:
            try:
                _answer(model, text, history, options, parts)
            except KeyboardInterrupt:
                click.echo("Stopped. The model will not see this turn.", err=True)
            except RequestError as error:
                advice = " /clear makes room." if history != opening and _fits(model, opening, text) else ""
                dropped = " The files were dropped too." if parts else ""
                click.echo(f"Error: {error}{advice}{dropped}", err=True)
                parts.clear()


def _attach(model: LanguageModel, command: str, path: str, parts: list[Attachment]) -> None:
    """A terminal quotes the name of a file that is dropped on it."""
    with contextlib.suppress(ValueError, OSError):
        if not Path(path).is_file():
            (path,) = shlex.split(path)
    try:
        parts.append(
            _part("image" if command == "/image" else "audio", path, model._processor.readers.limits)
        )
        click.echo("It will go with the next message.", err=True)
    except RequestError as error:
        click.echo(f"Error: {error}" if path else f"Give a file after {command}.", err=True)


def _fits(model: LanguageModel, opening: list[dict[str, Any]] | None, text: str) -> bool:
    """Whether the text would be taken as the first turn."""
    try:
        model.stream([*(opening or ()), {"role": "user", "content": text}]).close()  # nothing runs yet
    except RequestError:
        return False
    return True


def _answer(
    model: LanguageModel,
    text: str,
    history: list[dict[str, Any]] | None,
    options: Options,
    parts: list[Attachment],
) -> None:
    """Print the answer to one turn, and add both to `history`. Without a history, the text goes in raw.

    The `parts` move into the turn.
    """
    if history is None:
        _print(model.stream(text, **options))
        return
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
    answer = _print(model.stream([*history, turn], **options))
    history += [turn, answer.message]
    parts.clear()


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
