"""MiniLM and ResNet-50 on the CPU: their error against the source, and their speed beside ONNX Runtime.

python -m benchmarks.tensor_models [--threads N] [--rounds N]
"""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import tvm_stack
from tvm_stack.machine import best_cpu_profile
from tvm_stack.support.host import usable_cores

MINILM_ONNX, MINILM, RESNET = (
    "Xenova/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "microsoft/resnet-50",
)
_RUNS = 3  # of one side in a row, of which the first, on cold caches, is not timed
_PAUSE = 0.15  # seconds, for the other side's threads to stop spinning


@dataclass(frozen=True)
class Case:
    model: str
    quant: str
    inputs: dict[str, Any]
    output: str
    expected: Any
    onnx_file: Path


def cases(folder: Path) -> list[Case]:
    rng = np.random.default_rng(0)
    lengths = np.array([128, 128, 100, 77, 128, 31, 128, 9])
    text = {
        "input_ids": rng.integers(1000, 30000, (8, 128)),
        "attention_mask": (np.arange(128) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((8, 128), np.int64),
    }
    minilm_file = Path(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"))
    (by_onnx_runtime,) = onnxruntime.InferenceSession(minilm_file).run(None, text)
    image = rng.standard_normal((1, 3, 224, 224), np.float32)
    resnet = transformers.AutoModelForImageClassification.from_pretrained(RESNET).eval()
    with torch.no_grad():
        encoder = transformers.AutoModel.from_pretrained(MINILM).eval()
        states = encoder(**{name: torch.from_numpy(x) for name, x in text.items()}).last_hidden_state.numpy()
        logits = resnet(torch.from_numpy(image)).logits.numpy()
    if not (resnet_file := folder / "resnet-50.onnx").is_file():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                resnet, (torch.from_numpy(image),), resnet_file, input_names=["pixel_values"], dynamo=False
            )
    return [
        case
        for quant in ("f32", "q8")
        for case in (
            Case(MINILM_ONNX, quant, text, "last_hidden_state", by_onnx_runtime, minilm_file),
            Case(MINILM, quant, text, "last_hidden_state", states, minilm_file),
            Case(RESNET, quant, {"pixel_values": image}, "logits", logits, resnet_file),
        )
    ]


def _milliseconds(run: Callable[[], object]) -> float:
    time.sleep(_PAUSE)
    run()
    start = time.perf_counter()
    for _ in range(_RUNS - 1):
        run()
    return (time.perf_counter() - start) * 1000 / (_RUNS - 1)


def measure(case: Case, artifact: Path, threads: int, rounds: int) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(case.onnx_file, options)
    with tvm_stack.load(artifact, "cpu", threads=threads) as model:
        error = np.abs(model.run(case.inputs)[case.output] - case.expected).max()
        sides = [lambda: model.run(case.inputs), lambda: session.run(None, case.inputs)]
        times: list[list[float]] = [[], []]
        for turn in range(rounds):
            for side in (turn % 2, 1 - turn % 2):
                times[side].append(_milliseconds(sides[side]))
    ratios = sorted(theirs / ours for ours, theirs in zip(*times, strict=True))
    ours, theirs = map(statistics.median, times)
    return (
        f"| {case.model} | {case.quant} | {error:.1e} | {ours:.0f} | {theirs:.0f} | "
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |"
    )


@click.command()
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=9)
@click.option(
    "--folder", type=click.Path(path_type=Path), default="artifacts/tensor-models", show_default=True
)
@click.option("--reuse", is_flag=True, help="Keep the artifacts of an earlier run.")
def main(threads: int, rounds: int, folder: Path, reuse: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    target = best_cpu_profile().name
    built = {folder / f"{case.model.replace('/', '-')}-{case.quant}": case for case in cases(folder)}
    for artifact, case in built.items():
        if not (reuse and artifact.is_dir()):
            tvm_stack.build(case.model, target, case.quant, output=artifact, progress=True)
    click.echo(f"{target}, {threads} threads, ONNX Runtime {onnxruntime.__version__} at f32\n")
    click.echo("| Model | Weights | Largest error | Ours, ms | ONNX Runtime, ms | Our speed over its |")
    click.echo("|---" * 6 + "|")
    for artifact, case in built.items():
        click.echo(measure(case, artifact, threads, rounds))


if __name__ == "__main__":
    main()
