"""What each interface and feature costs beside the model, in the CPU time of the engine and the server.

A stand-in recites a text in place of the model, with the tokenizer and the chat template of ARTIFACT. Each of
its steps sleeps, so that a stream wakes its reader for every token. CASES chooses some of them.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import click
import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.comparison.servers import serving
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.runtime.batch import Batch, PageGroup, Runner
from tvm_stack.server.app import App
from tvm_stack.server.listen import Server, bind
from tvm_stack.server.process import set_up_process
from tvm_stack.server.settings import ServerSettings
from tvm_stack.support.texts import reference_text

TEXT = reference_text("objects")
_TOKENS = 128  # of an answer
_STEP_SECONDS = 0.001


class Reciter:
    """A runner whose likeliest token is that of TEXT at the next position."""

    max_context, max_step_tokens, max_batch, page_size, num_pages = 32_768, 512, 64, 16, 20_000
    max_step_pairs = length_rule = slots = towers = None
    on_gpu = samples = has_ranks = False
    groups = (PageGroup(0, num_pages, num_pages),)

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.script = vocab_size, list[int]()
        self._logits = 3 * np.random.default_rng(0).standard_normal(vocab_size, np.float32)

    def submit(self, batch: Batch, draws: object = None) -> None:
        self._positions = batch.positions[batch.wanted].tolist()
        time.sleep(_STEP_SECONDS)

    def results(self) -> Iterator[NDArray[np.float32]]:
        for position in self._positions:
            logits = self._logits.copy()
            logits[self.script[(position + 1) % len(self.script)]] = 18
            yield logits

    def _nothing(self, *_: object) -> None:
        pass

    allow = reset = watch = close = _nothing


def reciting(artifact: Path) -> LanguageModel:
    manifest = read_manifest(artifact)
    runner = Reciter(manifest.model.vocab_size)
    model = LanguageModel(cast(Runner, runner), manifest.text, artifact, manifest.name, EngineSettings())
    runner.script = model.tokenize(TEXT)
    return model


def chat(turns: int, characters: int) -> list[dict[str, str]]:
    text = TEXT * (2 + characters // len(TEXT))
    return [
        {"role": "assistant" if turn % 2 else "user", "content": text[turn : turn + characters]}
        for turn in range(turns)
    ]


def requests() -> dict[str, tuple[str, dict[str, Any]]]:
    """Each case's path and body. A long input has about 16,000 tokens."""
    short, long, talk = chat(1, 80), chat(1, 72_000), chat(201, 340)
    fields = {f"field_{index}": {"type": "string"} for index in range(8)}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": f"f{i}", "parameters": schema}} for i in range(20)]
    features: dict[str, dict[str, Any]] = {
        "sampled": {"temperature": 1},
        "top-p": {"temperature": 1, "top_p": 0.9},
        "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
        "long-penalties": {"repetition_penalty": 1.1, "messages": long},
        "logprobs": {"logprobs": True},
        "top-logprobs": {"logprobs": True, "top_logprobs": 20},
        "stops": {"stop": [f"the word {index}" for index in range(64)]},
        "schema": {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        },
        "tools": {"tools": tools},
        "required-tools": {"tools": tools, "tool_choice": "required"},
        "choices": {"n": 16},
        "long-choices": {"n": 16, "messages": long},
        "long": {"messages": long},
        "talk": {"messages": talk},
    }
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "completion": ("completions", {"prompt": short[0]["content"]}),
        "chat": ("chat/completions", {"messages": short}),
        "responses": ("responses", {"input": short}),
        "messages": ("messages", {"messages": short}),
        "responses-talk": ("responses", {"input": talk}),
        "messages-talk": ("messages", {"messages": talk}),
        "echo": ("completions", {"prompt": TEXT[:4000], "echo": True, "logprobs": 1}),
        "tokenize": ("../tokenize", {"prompt": long[0]["content"]}),
        "count": ("messages/count_tokens", {"messages": talk}),
    }
    return cases | {name: ("chat/completions", {"messages": short} | each) for name, each in features.items()}


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def cost(clock: Callable[[], float], ask: Callable[[int], object], rounds: int) -> str:
    """As a table's cells: for an answer of one token, and for each further token."""

    def seconds(tokens: int) -> float:
        start = clock()
        ask(tokens)
        return clock() - start

    seconds(1)  # which fills the prefix cache
    first, whole = (statistics.median(seconds(tokens) for _ in range(rounds)) for tokens in (1, 1 + _TOKENS))
    return f"{1e3 * first:.1f} | {1e6 * (whole - first) / _TOKENS:.0f}"


def post(client: httpx.Client, path: str, body: dict[str, Any], tokens: int) -> None:
    limit = "max_output_tokens" if path == "responses" else "max_tokens"
    reply = client.post(path, content=json.dumps({"model": "m", "temperature": 0, limit: tokens} | body))
    if not reply.is_success:
        raise click.ClickException(f"{path} gave {reply.text[:300]}")


@click.command(help=__doc__)
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("cases", nargs=-1, type=click.Choice(["python", *requests()]))
@click.option("--rounds", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option("--host", hidden=True)
@click.option("--port", type=int, hidden=True)
def main(artifact: Path, cases: Sequence[str], rounds: int, host: str | None, port: int) -> None:
    if host:
        with reciting(artifact) as model, bind(host, port) as listener:
            app = App(model, ServerSettings(), None)
            set_up_process()
            Server(app, listener).run([listener])
        return
    click.echo("| Case | Request, ms | Token, µs | Streamed: request, ms | Token, µs |\n" + "|---" * 5 + "|")
    if not cases or "python" in cases:
        with reciting(artifact) as model:
            asks: list[Callable[[int], object]] = [
                lambda tokens: model.chat(chat(1, 80), max_tokens=tokens),
                lambda tokens: list(model.stream(chat(1, 80), max_tokens=tokens)),
            ]
            click.echo(f"| python | {' | '.join(cost(time.process_time, ask, rounds) for ask in asks)} |")
    with (
        serving([sys.executable, "-m", "benchmarks.interfaces", artifact]) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        client.headers["content-type"] = "application/json"
        for name, (path, body) in requests().items():
            if not cases or name in cases:
                asks = [partial(post, client, path, body | {"stream": stream}) for stream in (False, True)]
                cells = (cost(partial(cpu_seconds, server.pid), ask, rounds) for ask in asks)
                click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
