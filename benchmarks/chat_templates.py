"""Runs each chat template in a folder through a real build and server, with a model that recites.

    python -m benchmarks.chat_templates FOLDER

The model is a tiny GPT-2 whose position embeddings spell its answers. What it recites is what Transformers
renders for the wanted turn, so the script does not depend on the markup that tvmstack derives. The exception
is a template that never writes calls or reasoning: those are written in the derived markup.
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import openai
import torch
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tvm_stack
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.history import PARTS
from tvm_stack.engine.chat.markup import TAG, common_start
from tvm_stack.engine.chat.template import ChatSettings, ChatTemplate, Spellings

Json = dict[str, Any]

BOS, EOS = "<s>", "</s>"
CONTEXT, WIDTH, VOCABULARY = 16384, 64, 384
THOUGHT, ANSWER = "The user asks.\n\nSo I reply.", "It is 7 °C <b>now</b>."
ARGUMENTS = {"city": "Köln 1", "days": 3, "exact": True, "note": "12", "stops": [{"at": "A", "wait": 1.5}]}
_STOP = {"type": "object", "properties": {"at": {"type": "string"}, "wait": {"type": "number"}}}
_TYPES = {"city": "string", "days": "integer", "exact": "boolean", "note": "string", "stops": "array"}
_PROPERTIES = {key: {"type": kind, "description": f"The {key}."} for key, kind in _TYPES.items()}
SCHEMA = {
    "type": "object",
    "properties": _PROPERTIES | {"stops": _PROPERTIES["stops"] | {"items": _STOP}},
    "required": ["city"],
}
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}}
]
THINKS: Json = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
_SETTINGS = ChatSettings(chat_template_kwargs=THINKS)
# Tokenizers hold these as special tokens, which an answer's text would otherwise lose.
_SPECIAL = re.compile(r".*[|\uff5c].*|\[.*|</?(think|tool_call)>")
_NEVER_WRITTEN = ["<|tool_call_start|>", "<|tool_call_end|>"]  # for a template that names no tag of its own


@dataclass
class Case:
    name: str
    turn: Json  # what the answer should be
    request: Json = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)  # after the user's question
    messages: list[Json] = field(default_factory=list)
    prompt: list[int] | None = None  # Transformers' ids, where the template writes all that the request has


def _turn(content: str = "", *arguments: Json) -> Json:
    calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


class Script:
    """A checkpoint for one template, and the requests that it has answers for."""

    def __init__(self, source: str) -> None:
        self._tokenizer = tokenizer = _byte_tokenizer(source)
        question = [{"role": "user", "content": "Rain?"}]
        thought = {"reasoning_content": THOUGHT, "reasoning": THOUGHT}
        answer, call = (
            self._render([*question, turn | thought], TOOLS, False)
            or self._render([*question, turn], None, False)
            for turn in (_turn(ANSWER), _turn("", ARGUMENTS))
        )
        # A folder of templates has no tokenizers, so the end tokens are taken to be what ends a turn.
        last = _last_word(answer.rpartition(ANSWER)[2])
        ends = {last, _last_word(call.rpartition("1.5")[2]) if last and "1.5" in call else ""}
        self._ends = {
            EOS,
            *(end for end in ends if end not in answer.partition(THOUGHT)[2].partition(ANSWER)[0]),
        }
        tags = {tag for tag in TAG.findall(answer + call) if _SPECIAL.fullmatch(tag)}
        tokenizer.add_special_tokens({"extra_special_tokens": sorted({*tags, *self._ends, *_NEVER_WRITTEN})})
        spellings = Spellings(frozenset(self._ends), tokenizer.get_added_vocab())
        text = TextInfo(special_tokens={"bos_token": BOS, "eos_token": EOS})
        self.template = ChatTemplate(source, text, spellings, CONTEXT)
        self.format = self.template.format
        self._recited: dict[int, int] = {}  # the token that follows each position
        # Some templates are only for requests with tools, and fail on others in Transformers too.
        self.cases = [
            case for case in self._cases() if case.request.get("tools") or self._render(question, None, True)
        ]
        for case in self.cases:
            self._place(case)

    def save(self, folder: Path) -> None:
        ends = self._tokenizer.convert_tokens_to_ids(sorted(self._ends))
        sizes = {"n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY}
        config = transformers.GPT2Config(
            **sizes, bos_token_id=None, eos_token_id=ends, tie_word_embeddings=False
        )
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
        codes = torch.nn.functional.layer_norm(torch.randn(VOCABULARY, WIDTH), (WIDTH,))
        model.lm_head.weight.copy_(codes)
        model.transformer.wpe.weight.copy_(codes[[self._recited.get(at, ends[0]) for at in range(CONTEXT)]])
        model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def _cases(self) -> list[Case]:
        calls = self.format.markup.calls
        several = bool(calls) and calls[0].between is not None
        thought = {"reasoning_content": THOUGHT} if self.format.markup.reasoning else {}
        calling = _turn("", ARGUMENTS, *([{"city": "Oslo"}] if several else [])) | thought
        result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "7"}
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
        return [
            Case("answer", _turn(ANSWER) | thought),
            Case(
                "format",
                _turn(json.dumps(ARGUMENTS, ensure_ascii=False)) | thought,
                {"response_format": form},
            ),
            Case("calls", calling, {"tools": TOOLS}),
            Case(
                "required", calling, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": True}
            ),
            Case("strict", calling, {"tools": strict}),
            Case(
                "result", _turn(ANSWER) | thought, {"tools": strict}, [_turn("", ARGUMENTS) | thought, result]
            ),
        ]

    def _place(self, case: Case) -> None:
        """Pads the question, so that the answer gets positions that no other has."""
        tools, habits, padding = case.request.get("tools"), self.format.habits, 0
        while True:
            case.messages = [{"role": "user", "content": "Rain" + "?" * (1 + padding)}, *case.history]
            chat = self.template.check(case.messages, tools, _SETTINGS)
            prompt = self.template.render(chat) if self.format.markup.calls or not tools else ""
            length = len(self._encode(prompt))
            if not prompt or length > (taken := max(self._recited, default=0) + 1):
                break
            padding += taken - length + 1
        plain = habits.ids != "named" and not (habits.arguments_as_text or habits.null_content)
        if (not tools or habits.lists_tools) and (not case.history or (habits.writes_calls and plain)):
            case.prompt = self._encode(self._render(case.messages, tools, True))
        if prompt:
            written = self._encode(self._written(case, prompt))
            self._recited |= dict(enumerate([*written, self._tokenizer.eos_token_id], length - 1))

    def _written(self, case: Case, prompt: str) -> str:
        markup, turn = self.format.markup, case.turn
        question = [{"role": "user", "content": "Rain?"}]
        tools = case.request.get("tools") if self.format.habits.lists_tools else None
        start, whole = (
            self._render(messages, tools, not more).rpartition("Rain?")[2]
            for more in ([], [turn])
            for messages in [[*question, *more]]
        )
        text = whole[len(common_start(start, whole)) :]
        text = text[: min((at for end in self._ends if (at := text.find(end)) >= 0), default=None)]
        if "tool_calls" in turn and not self.format.habits.writes_calls:
            text = markup.calls[0].write(
                [("weather", c["function"]["arguments"]) for c in turn["tool_calls"]]
            )
        if markup.reasoning and THOUGHT not in text:
            opening = "" if prompt.rstrip().endswith(markup.reasoning.open.strip()) else markup.reasoning.open
            text = (
                opening
                + THOUGHT
                + markup.reasoning.close
                + text.rpartition(markup.reasoning.close.strip())[2]
            )
        if markup.reasoning and prompt.rstrip().endswith(markup.reasoning.close.strip()):
            raise ValueError("the prompt closes the reasoning")
        return text

    def _render(self, messages: list[Json], tools: list[Json] | None, prompts: bool) -> str:
        """By Transformers. Nothing if the template refuses."""
        habits = self.format.habits if hasattr(self, "format") else None
        given = [_for_template(message, habits) if habits else message for message in messages]
        with suppress(Exception):
            options = {"tokenize": False, "add_generation_prompt": prompts}
            return str(self._tokenizer.apply_chat_template(given, tools, **options, **THINKS))
        return ""

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _for_template(message: Json, habits: Any) -> Json:
    """A message as the template's own documents would have a caller of Transformers give it."""
    message = json.loads(json.dumps(message))
    if thought := message.get("reasoning_content"):
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
        message |= {"content": parts} if habits.reasoning_key == PARTS else {habits.reasoning_key: thought}
    for index, call in enumerate(message.get("tool_calls", ())):
        if habits.arguments_as_text:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if habits.ids == "named":
            call["id"] = f"functions.weather:{index}"
    return dict(message)


def _last_word(text: str) -> str:
    """The last tag, or else the last run of characters. An EOS on a line of its own does not count."""
    text = text.removesuffix(f"\n{EOS}")
    return ["", *(TAG.findall(text) or text.split())][-1]


def _byte_tokenizer(source: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token=BOS, eos_token=EOS
    )


@contextmanager
def served(artifact: Path, *flags: str) -> Iterator[tuple[str, list[str]]]:
    """The server's address, and what it said before that."""
    options = ["--port=0", "--threads=1", "--memory=200MB", "--no-autotune", "--disable-access-log", *flags]
    command = [sys.executable, "-m", "tvm_stack", "serve", str(artifact), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said: list[str] = []
            for line in process.stderr or ():
                if line.startswith("Serving "):
                    yield line.split()[-1], said
                    return
                said.append(line.strip())
            raise RuntimeError(" ".join(said))
        finally:
            process.terminate()


def faults(url: str, case: Case) -> Iterator[str]:
    messages = json.loads(json.dumps(case.messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    request = {"model": "m", "messages": messages, "temperature": 0, **case.request}
    extra = {"chat_template_kwargs": THINKS}
    wanted = _parts(case.turn)
    with openai.DefaultHttpxClient(trust_env=False) as http:
        chat = openai.OpenAI(base_url=url, api_key="-", http_client=http, max_retries=0).chat.completions
        try:
            whole, state = chat.create(**request, extra_body=extra).choices[0], ChatCompletionStreamState()
            for chunk in chat.create(**request, extra_body=extra, stream=True):
                state.handle_chunk(chunk)
        except openai.APIError as error:
            yield f"{case.name}: {error.message:.200}"
            return
        body = {"messages": messages, "tools": case.request.get("tools"), **extra}
        if case.prompt not in (
            None,
            http.post(url.removesuffix("v1") + "tokenize", json=body).json()["tokens"],
        ):
            yield f"{case.name}: the prompt is not Transformers'"
    for way, choice in (("whole", whole), ("streamed", state.current_completion_snapshot.choices[0])):
        found = _parts(choice.message.model_dump())
        if found != wanted or choice.finish_reason != ("tool_calls" if wanted[2] else "stop"):
            yield f"{case.name}, {way}: {found!r:.300}"


def _parts(message: Json) -> tuple[str, str, list[tuple[str, str]]]:
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        with suppress(ValueError):
            arguments = json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments)
        calls.append((call["function"]["name"], arguments))
    return message.get("reasoning_content") or "", (message["content"] or "").strip(), calls


def check(source: str, folder: Path, *flags: str) -> tuple[list[str], list[str]]:
    """What the server said of the format, and the faults."""
    script = Script(source)
    script.save(folder / "model")
    tvm_stack.build(folder / "model", "cpu-portable", "f32", output=folder / "artifact", variants="none")
    with served(folder / "artifact", *flags) as (url, said):
        return [line for line in said if line.startswith(("Tool calls", "Reasoning", "Warning"))], [
            fault for case in script.cases for fault in faults(url, case)
        ]


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(paths: tuple[Path, ...]) -> None:
    """PATHS are templates, or folders of *.jinja."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    files = [file for path in paths for file in (sorted(path.glob("*.jinja")) if path.is_dir() else [path])]
    passed = 0
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                said, found = check(file.read_text(encoding="utf-8"), Path(folder))
            except (tvm_stack.TvmStackError, ValueError) as error:
                said, found = [], [str(error)]
        passed += not found
        click.echo("\n    ".join([f"{'FAIL' if found else 'pass'}  {file.stem}", *said, *found]))
    click.echo(f"{passed} of {len(files)} passed")
    sys.exit(passed != len(files))


if __name__ == "__main__":
    main()
