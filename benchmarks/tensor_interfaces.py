"""What each interface adds to a sentence encoder's steps, and what leaving out the padding saves.

python -m benchmarks.tensor_interfaces ARTIFACT TEXT [--threads N] [--rounds N]

TEXT has a paragraph on each line.
"""

import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np

import tvm_stack
from benchmarks.comparison.servers import TVMSTACK, serving
from benchmarks.tensor_models import WORKLOADS, in_turns
from benchmarks.tensor_peers import Inputs
from tvm_stack.server.kserve.protocol import JSON_LENGTH, tensor_metadata
from tvm_stack.support.host import usable_cores

Sides = dict[str, Callable[[], object]]


def text_requests(file: Path) -> dict[str, list[str]]:
    paragraphs = [line.strip() for line in file.read_text("utf-8").splitlines() if line.strip()]
    sentences = [sentence for line in paragraphs for sentence in line.split(". ") if sentence.strip()]
    sample = random.Random(0).sample
    return {
        "1 sentence": sample(sentences, 1),
        "8 sentences": sample(sentences, 8),
        "64 sentences": sample(sentences, 64),
        "16 paragraphs": sample(paragraphs, 16),
    }


def _post(client: httpx.Client, path: str, body: object, data: bytes = b"") -> Callable[[], object]:
    text = json.dumps(body).encode()
    headers = {JSON_LENGTH: str(len(text))} if data else {"content-type": "application/json"}
    return lambda: client.post(path, content=text + data, headers=headers).raise_for_status()


def _embedding(model: Any, padding: Any, client: httpx.Client, texts: list[str]) -> Sides:
    body = {"input": texts, "truncate": True}
    return {
        "Python": partial(model.embed, texts, truncate=True),
        "padded": partial(padding.embed, texts, truncate=True),
        "JSON": _post(client, "/v1/embeddings", body),
        "base64": _post(client, "/v1/embeddings", body | {"encoding_format": "base64"}),
    }


def _inference(model: Any, client: httpx.Client, inputs: Inputs) -> Sides:
    arrays, path = [inputs[spec.name] for spec in model.inputs], "/v2/models/model/infer"
    heads = [
        (tensor_metadata(spec) | {"shape": x.shape}, x) for spec, x in zip(model.inputs, arrays, strict=True)
    ]
    plain = {"inputs": [head | {"data": x.ravel().tolist()} for head, x in heads]}
    sized = [head | {"parameters": {"binary_data_size": x.nbytes}} for head, x in heads]
    binary = {"inputs": sized, "parameters": {"binary_data_output": True}}
    return {
        "Python": partial(model.run, {spec.name: inputs[spec.name] for spec in model.inputs}),
        "JSON": _post(client, path, plain),
        "binary": _post(client, path, binary, b"".join(x.tobytes() for x in arrays)),
    }


@click.command()
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(artifact: Path, text: Path, threads: int, rounds: int) -> None:
    load: Any = partial(tvm_stack.load, artifact, "cpu", threads=threads)
    command = [*TVMSTACK, "serve", artifact, "--device", "cpu", "--threads", threads]
    with (
        load() as model,
        load() as padding,
        serving([*command, "--served-model-name", "model"]) as server,
        httpx.Client(base_url=server.url.removesuffix("/v1"), trust_env=False, timeout=None) as client,
    ):
        padding._engine._step.packs = False  # texts of like length share a step, as on a GPU
        cases = {name: _embedding(model, padding, client, x) for name, x in text_requests(text).items()}
        for name in ("minilm-1x16", "minilm-8x128"):
            cases[f"{WORKLOADS[name].shape} tokens"] = _inference(model, client, WORKLOADS[name].inputs())
        for name, sides in cases.items():
            medians = (f"{side} {np.median(times):.1f}" for side, times in in_turns(sides, rounds).items())
            click.echo(f"{name}, in ms: {', '.join(medians)}")


if __name__ == "__main__":
    main()
