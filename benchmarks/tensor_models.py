"""Tensor models on the CPU: their error and speed beside ONNX Runtime and OpenVINO at a like precision.

python -m benchmarks.tensor_models [WORKLOAD...] [--quant q8] [--threads N] [--rounds N]

It needs the `all` and `benchmarks` extras. Whatever it builds stays in --folder. A later run only
compiles the kernels again, or with --reuse not even that.
"""

import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from huggingface_hub import hf_hub_download

import tvm_stack
from benchmarks import tensor_peers as peers
from benchmarks.comparison.results import Results, TensorSeries
from benchmarks.comparison.tables import markdown
from benchmarks.comparison.works import OURS
from benchmarks.tensor_peers import Inputs, Run
from tvm_stack.machine import best_cpu_profile
from tvm_stack.support.host import usable_cores
from tvm_stack.support.staging import staged_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
QUANTS = ("f32", "q8")
_IMAGE = (1, 3, 224, 224)
_PAUSE = 0.1  # seconds, for the other side's threads to stop spinning
_TURN = 0.15  # the least seconds for which one side is timed


class Workload(NamedTuple):
    title: str
    model: str
    shape: tuple[int, ...]  # (texts, tokens), or that of images
    onnx: str = ""  # a repository with its published ONNX file; otherwise torch exports one

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 4

    def inputs(self, seed: int = 0) -> Inputs:
        rng = np.random.default_rng(seed)
        if self.is_image:
            return {"pixel_values": rng.standard_normal(self.shape, np.float32)}
        ids = rng.integers(1000, 30000, self.shape)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


WORKLOADS = {
    "minilm-1x16": Workload("MiniLM", MINILM, (1, 16), _MINILM_ONNX),
    "minilm-8x128": Workload("MiniLM", MINILM, (8, 128), _MINILM_ONNX),
    "resnet-50": Workload("ResNet-50", "microsoft/resnet-50", _IMAGE),
    "resnet-18": Workload("ResNet-18", "microsoft/resnet-18", _IMAGE),
    "vit-base": Workload("ViT-Base", "google/vit-base-patch16-224", _IMAGE),
    "e5-base": Workload("E5-base", "intfloat/e5-base-v2", (2, 64)),
}
HEADLINE = ("minilm-1x16", "minilm-8x128", "resnet-50")


def compare(
    folder: Path,
    threads: int,
    rounds: int,
    reuse: bool,
    workloads: Sequence[str] = HEADLINE,
    quants: Sequence[str] = QUANTS,
) -> Iterator[TensorSeries]:
    """Builds what `folder` lacks, and times each case. Unless `reuse`, old kernels are compiled again."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = [(WORKLOADS[name], quant) for name in workloads for quant in quants]
    target = best_cpu_profile().name
    for artifact, (model, quant) in {
        _artifact(folder, x, quant): (x.model, quant) for x, quant in cases
    }.items():
        if not artifact.is_dir():
            tvm_stack.build(model, target, quant, output=artifact, variants="none", progress=True)
        elif not reuse:
            tvm_stack.build(artifact, target, progress=True)
    for workload, quant in cases:
        _write_peer_files(workload, quant, _Files(folder, workload))
    for workload, quant in cases if rounds else ():
        yield _measure(workload, quant, folder, threads, rounds)


def _artifact(folder: Path, workload: Workload, quant: str) -> Path:
    return folder / f"{Path(workload.model).name}-{quant}"


class _Files:
    def __init__(self, folder: Path, workload: Workload) -> None:
        stem = folder / Path(workload.model).name
        self.onnx, self.int8 = Path(f"{stem}.onnx"), Path(f"{stem}-int8.onnx")
        self.fused = self.onnx if workload.is_image else Path(f"{stem}-fused.onnx")
        self.expected = Path(f"{stem}-{'x'.join(map(str, workload.shape))}.npy")


def _write_peer_files(workload: Workload, quant: str, files: _Files) -> None:
    if workload.onnx and not files.onnx.is_file():
        with staged_file(files.onnx) as path:
            shutil.copyfile(hf_hub_download(workload.onnx, "onnx/model.onnx"), path)
    if not files.expected.is_file() or not files.onnx.is_file():
        _export(workload, files)
    if not files.fused.is_file():
        with staged_file(files.fused) as path:
            peers.fuse(files.onnx, path)
    if quant == "q8" and not files.int8.is_file():
        calibration = map(workload.inputs, range(1, 5)) if workload.is_image else None
        with staged_file(files.int8) as path:
            peers.quantize(files.fused, path, calibration)


def _export(workload: Workload, files: _Files) -> None:
    """Writes any missing ONNX file, and the output that PyTorch gives."""
    import torch
    import transformers

    kind: Any = transformers.AutoModelForImageClassification if workload.is_image else transformers.AutoModel
    model = kind.from_pretrained(workload.model, attn_implementation="eager").eval()
    inputs = {name: torch.from_numpy(x) for name, x in workload.inputs().items()}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(inputs, values, strict=True)))[0]

    first, values = FirstOutput().eval(), tuple(inputs.values())
    axes = {name: {} if workload.is_image else {0: "texts", 1: "tokens"} for name in inputs}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if not files.onnx.is_file():
            with staged_file(files.onnx) as path:
                torch.onnx.export(first, values, path, input_names=[*inputs], dynamic_axes=axes, dynamo=False)
        np.save(files.expected, first(*values).numpy())


def _measure(workload: Workload, quant: str, folder: Path, threads: int, rounds: int) -> TensorSeries:
    """An error is the RMS difference from PyTorch at f32, over the RMS of that output."""
    files = _Files(folder, workload)
    inputs, expected = workload.inputs(), np.load(files.expected)
    with tvm_stack.load(_artifact(folder, workload, quant), "cpu", threads=threads) as model:
        sides: dict[str, Run] = {OURS: lambda inputs: model.run(inputs)[model.outputs[0].name]}
        if quant == "f32":
            sides["ONNX Runtime f32"] = peers.onnx_runtime(files.fused, threads)
            sides["OpenVINO f32"] = peers.openvino(files.onnx, threads, "f32", inputs)
        else:
            sides["ONNX Runtime int8"] = peers.onnx_runtime(files.int8, threads)
            if peers.openvino_has_bf16():
                sides["OpenVINO bf16"] = peers.openvino(files.onnx, threads, "bf16", inputs)
        size = np.linalg.norm(expected)
        errors = {side: float(np.linalg.norm(run(inputs) - expected) / size) for side, run in sides.items()}
        times = in_turns({side: partial(run, inputs) for side, run in sides.items()}, rounds)
    size_of_text = "" if workload.is_image else ", {} x {}".format(*workload.shape)
    return TensorSeries(workload.title + size_of_text, quant, times, errors)


def in_turns(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each side's milliseconds in each round."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            times[side].append(_milliseconds(sides[side]))
    return times


def _milliseconds(run: Callable[[], object]) -> float:
    """The median of a turn's calls, after one that wakes the threads and fills the caches."""
    time.sleep(_PAUSE)
    run()
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or stamps[-1] - stamps[0] < _TURN:
        run()
        stamps.append(time.perf_counter())
    return float(np.median(np.diff(stamps))) * 1000


def setting() -> dict[str, str]:
    note = "" if peers.openvino_has_bf16() else ". This processor has no bf16, so q8 meets only int8"
    return {"Tensor peers": peers.versions() + note}


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--quant", "quants", type=click.Choice(QUANTS), multiple=True, default=QUANTS)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=0), default=7, help="With 0, it only builds.")
@click.option(
    "--folder", type=click.Path(path_type=Path), default="artifacts/tensor-models", show_default=True
)
@click.option("--reuse", is_flag=True, help="Keep the kernels of an earlier run's artifacts too.")
def main(
    workloads: Sequence[str], quants: Sequence[str], threads: int, rounds: int, folder: Path, reuse: bool
) -> None:
    described = {"Device": f"{best_cpu_profile().name}, {threads} threads"} | setting()
    series = compare(folder, threads, rounds, reuse, workloads or HEADLINE, quants)
    click.echo(markdown(Results(described, tensors=list(series))))


if __name__ == "__main__":
    main()
