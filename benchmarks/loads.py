"""Clients that ask a server for as much as its limits allow, and for ten times that."""

import asyncio
import json
import math
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tvm_stack.server.openai.protocol import MAX_N, MAX_SEQUENCES
from tvm_stack.server.openai.tokens import MAX_TOKENIZE_BYTES
from tvm_stack.server.parsing import MAX_BODY_BYTES, MAX_OBJECTS, MAX_VALUES

HOST = "127.0.0.1"
WORDS = "the a river city old small red walks sings under over night garden stone quickly and".split()

_LAST_CHUNK = b"\r\n0\r\n\r\n"
_PAUSE_SECONDS = 0.5  # before a client asks again

# Whether a client reads its answer, leaves it unread, leaves after a second, or holds back its last byte.
Manner = Literal["reads", "unread", "hangs up", "stalls"]


class Load(NamedTuple):
    name: str
    path: str
    body: bytes
    clients: int = 4
    manner: Manner = "reads"
    headers: str = ""  # further lines, each with its line end


def language_loads(context: int, scale: int) -> list[Load]:
    """At a `scale` of 1 each is within the stated limits. It multiplies a request's size or its clients."""
    chance = random.Random(scale)
    completions, chat, most = "/v1/completions", "/v1/chat/completions", (MAX_BODY_BYTES - 2**12) * scale

    def load(name: str, path: str, clients: int = 4, manner: Manner = "reads", /, **fields: object) -> Load:
        body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        return Load(name, path, body, clients, manner)

    def text(size: int) -> str:
        return (" ".join(chance.choices(WORDS, k=5000)) * (size // 20_000 + 1))[:size]

    def ids(count: int) -> list[int]:
        return chance.choices(range(10, 100), k=count)

    def schema(value: object) -> object:
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}

    def chained(count: int) -> object:
        def nested(inner: object, depth: int) -> object:
            return nested({"items": inner}, depth - 1) if depth else inner

        links = {str(index): nested({"$ref": f"#/$defs/{index + 1}"}, 22) for index in range(count)}
        return schema({"$defs": links | {str(count): {"type": "string"}}, "$ref": "#/$defs/0"})

    def wide(count: int) -> object:
        properties = {str(index): {"type": "null"} for index in range(count)}
        return schema({"type": "object", "properties": properties, "additionalProperties": False})

    full, sequences, endless = context - 1, MAX_SEQUENCES * scale, {"ignore_eos": True, "max_tokens": context}
    prompts = [ids(min(full, MAX_VALUES // MAX_SEQUENCES - 8)) for _ in range(MAX_SEQUENCES)] * scale
    scored = {"echo": True, "logprobs": 20, "max_tokens": 0}
    return [
        load("Chained references", completions, prompt="a", response_format=chained(80 * scale)),
        load("Wide schemas", completions, 8, prompt=["a"] * 32, response_format=wide(1000 * scale)),
        load(
            "The same, hanging up", completions, 8, "hangs up", prompt="a", response_format=wide(2500 * scale)
        ),
        load("Biases", completions, prompt=["a"] * sequences, logit_bias=dict.fromkeys(range(4096), 1)),
        load("Stop strings", completions, prompt="a", n=MAX_N, stop=["a" * 1024] * 64 * scale, **endless),
        load("Huge prompts", completions, 60, prompt=text(most)),
        load("Huge prompts of spaces", completions, prompt=" " * most),
        load("Huge chats", chat, messages=[{"role": "user", "content": f"\U0001f642<{text(most)}"}]),
        load("Many messages", chat, messages=[{"role": "user", "content": "<"}] * full * scale),
        load("Many values", completions, prompt="a", x=[[]] * (MAX_OBJECTS - 8) * scale),
        load("Many token ids", completions, prompt=ids(MAX_VALUES - 8) * scale),
        load("Many long prompts", completions, prompt=prompts, max_tokens=1),
        load("Many long texts", completions, prompt=[text(4 * full) for _ in range(MAX_SEQUENCES)] * scale),
        load("Full contexts", completions, 200 * scale, prompt=ids(full), max_tokens=1),
        load("Long answers", completions, prompt="a", n=MAX_N * scale, logprobs=20, **endless),
        load("A full batch", completions, 200 * scale, prompt="a", stream=True, **endless),
        load(
            "Scored prompts, unread", completions, 12, "unread", prompt=ids(full // 4), n=24 * scale, **scored
        ),
        load(
            "Echoes, unread",
            completions,
            60 * scale,
            "unread",
            prompt=ids(full),
            echo=True,
            n=MAX_N,
            max_tokens=0,
        ),
        load("Stalled uploads", completions, 60 * scale, "stalls", prompt=text(most // scale)),
        load("Small stalled uploads", completions, 400 * scale, "stalls", prompt=text(8000)),
        load(
            "Tokenizing", "/tokenize", 20, content="1" * (MAX_TOKENIZE_BYTES - 64) * scale, with_pieces=True
        ),
        load(
            "Detokenizing, unread",
            "/detokenize",
            20 * scale,
            "unread",
            tokens=ids(MAX_TOKENIZE_BYTES // 3 - 8),
        ),
    ]


async def apply(loads: Sequence[Load], port: int, key: str, seconds: float) -> Counter[str]:
    """Every client asks again and again for so long. Counts the statuses that they were given."""
    statuses: Counter[str] = Counter()
    end = time.monotonic() + seconds

    async def client(load: Load) -> None:
        while True:
            try:
                await _ask(load, port, key, statuses)
            except OSError:
                statuses["cut off"] += 1
            await asyncio.sleep(_PAUSE_SECONDS)

    tasks = [asyncio.create_task(client(load)) for load in loads for _ in range(load.clients)]
    done, running = await asyncio.wait(tasks, timeout=end - time.monotonic())
    for task in running:
        task.cancel()
    for task in done:
        task.result()  # a client never ends, so this raises its error
    return statuses


async def _ask(load: Load, port: int, key: str, statuses: Counter[str]) -> None:
    head = (
        f"POST {load.path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Length: {len(load.body)}\r\n{load.headers}\r\n"
    )
    reader, writer = await asyncio.open_connection(HOST, port)

    async def upload() -> None:
        writer.write(head.encode())
        body = memoryview(load.body)[: -1 if load.manner == "stalls" else None]
        for start in range(0, len(body), 2**18):
            writer.write(body[start : start + 2**18])
            await writer.drain()
            await asyncio.sleep(0)

    uploading = asyncio.create_task(upload())
    try:
        async with asyncio.timeout(1 if load.manner == "hangs up" else None):
            answer = await reader.readuntil(b"\r\n\r\n")
            status, length = answer[9:12].decode(), re.search(rb"content-length: (\d+)", answer)
            statuses[status] += 1
            if status == "200" and load.manner == "unread":
                await asyncio.Event().wait()
            left, tail = int(length[1]) if length else math.inf, b""
            while left and tail != _LAST_CHUNK and (data := await reader.read(2**16)):
                left, tail = left - len(data), (tail + data)[-len(_LAST_CHUNK) :]
    except TimeoutError:
        statuses["hung up"] += 1
    except asyncio.IncompleteReadError:
        statuses["cut off"] += 1
    finally:
        uploading.cancel()
        await asyncio.gather(uploading, return_exceptions=True)
        writer.transport.abort()
