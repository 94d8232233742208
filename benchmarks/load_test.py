"""Two OpenAI endpoints under the same load from one client, taking turns."""

import asyncio
import json
import random
import secrets
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import click
import httpx
import numpy as np

PERCENTILES = (50, 90, 99)
FIRST_ID = 100  # many tokenizers keep their special tokens below this
FAILURES = (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError)  # the last four: bad replies


@dataclass(frozen=True)
class Load:
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    rounds: int
    seconds: float
    vocabulary: int
    seed: int

    def prompts(self, label: str, count: int) -> list[list[int]]:
        """Token ids, so that the length is exact. Each label has its own, so that no prefix cache helps."""
        rng = random.Random(f"{self.seed} {label}")
        return [rng.choices(range(FIRST_ID, self.vocabulary), k=self.input_tokens) for _ in range(count)]


@dataclass(frozen=True)
class Chat:
    text: str
    schema: dict[str, Any] | None = None


Prompt = list[int] | Chat


@dataclass(frozen=True)
class Answer:
    first: float  # seconds from the request to the first token
    last: float
    tokens: int
    prompt_tokens: int | None = None  # as the server counted them, if it says
    cached_tokens: int | None = None
    first_tokens: int = 1  # that came together at `first`
    text: str = ""


@dataclass
class Turn:
    seconds: float = 0.0
    answers: list[Answer] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)


@dataclass
class Endpoint:
    url: str
    key: str | None
    model: str | None
    turns: list[Turn] = field(default_factory=list)

    def clients(self, count: int) -> list[httpx.AsyncClient]:
        """One for each worker, as a shared pool slows with its size. No proxy, which would be timed too."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        tls = httpx.create_ssl_context()
        return [
            httpx.AsyncClient(base_url=self.url, headers=headers, timeout=None, trust_env=False, verify=tls)
            for _ in range(count)
        ]


def _request(prompt: Prompt) -> tuple[str, dict[str, Any]]:
    """Its route, and the fields that belong to that."""
    if not isinstance(prompt, Chat):
        return "completions", {"prompt": prompt, "ignore_eos": True}
    fields: dict[str, Any] = {
        "messages": [{"role": "user", "content": prompt.text}],
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    if prompt.schema:
        schema = {"name": "answer", "schema": prompt.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return "chat/completions", fields


async def complete(client: httpx.AsyncClient, model: str | None, prompt: Prompt, tokens: int) -> Answer:
    route, fields = _request(prompt)
    body = {
        "model": model,
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    usage: dict[str, Any] = {}
    start, arrivals, text, first_tokens = time.perf_counter(), list[float](), "", 1
    async with client.stream("POST", route, json=body | fields) as response:
        if response.status_code != 200:
            raise ValueError(f"HTTP {response.status_code}: {(await response.aread())[:300]!r}")
        async for line in response.aiter_lines():
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            chunk = json.loads(data)
            if chunk.get("error"):
                raise ValueError(f"the stream ended in {chunk['error']}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                text += choice.get("delta", {}).get("content") or ""
                if text or "delta" not in choice:  # a chat's role may come before its prompt is read
                    first_tokens = first_tokens if arrivals else usage.get("completion_tokens", 1)
                    arrivals.append(time.perf_counter() - start)
    count = int(usage.get("completion_tokens", 0))  # a chunk may hold several tokens
    if not arrivals or not count:
        raise ValueError("the stream had no tokens, or no `usage` to count them by")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Answer(arrivals[0], arrivals[-1], count, usage.get("prompt_tokens"), cached, first_tokens, text)


async def take_turn(endpoint: Endpoint, load: Load, prompts: Sequence[Prompt]) -> Turn:
    turn, waiting = Turn(), iter(prompts)

    async def work(client: httpx.AsyncClient) -> None:
        async with client:
            for prompt in waiting:
                try:
                    turn.answers.append(await complete(client, endpoint.model, prompt, load.output_tokens))
                except FAILURES as error:
                    turn.errors[f"{type(error).__name__}: {error}"] += 1

    clients = endpoint.clients(min(load.concurrency, len(prompts)))
    start = time.perf_counter()
    with suppress(TimeoutError):
        async with asyncio.timeout(load.seconds), asyncio.TaskGroup() as group:
            for client in clients:
                group.create_task(work(client))
    turn.seconds = time.perf_counter() - start
    if unfinished := len(prompts) - len(turn.answers) - turn.errors.total():
        turn.errors[f"not finished within --seconds {load.seconds:g}"] = unfinished
    return turn


async def warm_up(endpoint: Endpoint, load: Load) -> None:
    if endpoint.model is None:
        try:
            async with asyncio.timeout(load.seconds), endpoint.clients(1)[0] as client:
                endpoint.model = (await client.get("models")).raise_for_status().json()["data"][0]["id"]
        except (TimeoutError, *FAILURES) as error:
            raise click.ClickException(
                f"{endpoint.url} lists no model ({error!r}). Give a running server's URL, with its /v1."
            ) from error
    turn = await take_turn(endpoint, load, load.prompts("warm-up", min(load.concurrency, load.requests)))
    if not turn.answers:
        raise click.ClickException(
            f"{endpoint.url} answered no warm-up request ({next(iter(turn.errors))}). "
            "It must stream /completions from token ids; check the lengths and --vocabulary."
        )


async def compare(endpoints: list[Endpoint], load: Load) -> None:
    for endpoint in endpoints:
        await warm_up(endpoint, load)
    for index in range(load.rounds):
        prompts = load.prompts(f"round {index}", load.requests)
        for endpoint in endpoints[:: -1 if index % 2 else 1]:  # so that drift falls on both alike
            click.echo(f"Round {index + 1}: {endpoint.url}", err=True)
            endpoint.turns.append(await take_turn(endpoint, load, prompts))


def percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) if seconds else None for p in PERCENTILES}


def summary(endpoint: Endpoint, load: Load) -> dict[str, Any]:
    answers = [answer for turn in endpoint.turns for answer in turn.answers]
    errors = sum((turn.errors for turn in endpoint.turns), Counter[str]())
    seconds = sum(turn.seconds for turn in endpoint.turns)
    return {
        "url": endpoint.url,
        "model": endpoint.model,
        "completed": len(answers),
        "failed": errors.total(),
        "wrong_length": sum(answer.tokens != load.output_tokens for answer in answers),
        "requests_per_s": len(answers) / seconds,
        "output_tokens_per_s": sum(answer.tokens for answer in answers) / seconds,
        "first_token_ms": percentiles([answer.first for answer in answers]),
        "per_token_ms": percentiles([(a.last - a.first) / (a.tokens - 1) for a in answers if a.tokens > 1]),
        "rounds_tokens_per_s": [
            sum(a.tokens for a in turn.answers) / turn.seconds for turn in endpoint.turns
        ],
        "errors": dict(errors),
    }


def print_table(reports: list[dict[str, Any]]) -> None:
    names = ("url", "model", "completed", "failed", "wrong_length", "requests_per_s", "output_tokens_per_s")
    rows = {name: [report[name] for report in reports] for name in names}
    for name in ("first_token_ms", "per_token_ms"):
        rows |= {f"{name} p{p}": [report[name][f"p{p}"] for report in reports] for p in PERCENTILES}
    for name, values in rows.items():
        cells = ("-" if v is None else f"{v:.2f}" if isinstance(v, float) else str(v) for v in values)
        click.echo(f"{name:20}" + "".join(f"  {cell:>30}" for cell in cells))
    for report in reports:
        for error, count in report["errors"].items():
            click.echo(f"{report['url']}: {count} times, {error}", err=True)


def base_url(_context: click.Context, _parameter: click.Parameter, text: str) -> str:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            return text
    raise click.BadParameter(f"{text!r} is not a URL. Write it as http://HOST:PORT/v1.")


@click.command(context_settings={"show_default": True})
@click.argument("url_a", callback=base_url)
@click.argument("url_b", callback=base_url)
@click.option("--model-a", help="Default: the first that the endpoint lists.")
@click.option("--model-b")
@click.option("--key-a", envvar="LOAD_TEST_KEY_A", show_envvar=True, help="An API key, sent to URL_A alone.")
@click.option("--key-b", envvar="LOAD_TEST_KEY_B", show_envvar=True)
@click.option("--concurrency", type=click.IntRange(1, 1024), default=16)
@click.option("--requests", type=click.IntRange(1, 10_000), default=64, help="For an endpoint in a round.")
@click.option("--input-tokens", type=click.IntRange(min=1), default=512)
@click.option("--output-tokens", type=click.IntRange(min=1), default=128)
@click.option("--rounds", type=click.IntRange(1, 100), default=4)
@click.option("--seconds", type=click.FloatRange(0.1, 3600), default=120.0, help="The longest turn.")
@click.option(
    "--vocabulary", type=click.IntRange(min=2 * FIRST_ID), default=10_000, help="Ids stay below it."
)
@click.option("--seed", type=int, help="Default: a new one, since a server may have cached an earlier run.")
@click.option("--json", "as_json", is_flag=True)
def main(as_json: bool, seed: int | None, **options: Any) -> None:
    """Compare the OpenAI endpoints at URL_A and URL_B, each as http://HOST:PORT/v1."""
    endpoints = [
        Endpoint(*(options.pop(f"{name}_{side}") for name in ("url", "key", "model"))) for side in "ab"
    ]
    load = Load(seed=secrets.randbits(32) if seed is None else seed, **options)
    click.echo(f"Seed {load.seed}", err=True)
    asyncio.run(compare(endpoints, load))
    reports = [summary(endpoint, load) for endpoint in endpoints]
    if as_json:
        click.echo(json.dumps({"load": asdict(load), "endpoints": reports}, indent=2))
    else:
        print_table(reports)
    if any(report["failed"] or report["wrong_length"] for report in reports):
        sys.exit("Some requests failed or had another length, so the two did not do the same work.")


if __name__ == "__main__":
    main()
