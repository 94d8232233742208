"""Run ONNX's backend node tests through `build` and `load`: python -m benchmarks.onnx_node_tests [PATTERN]

Each result is added to a file, and a later run with `--resume` repeats only the tests that failed.
"""

import collections
import json
import multiprocessing
import re
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

import tvm_stack
from tvm_stack.frontend.onnx import import_onnx
from tvm_stack.frontend.onnx.refusals import OnnxRefusal

OUTCOMES = {
    "passed": "pass as they are",
    "bound": "pass once inputs that decide a shape or a branch are stored in the model",
    "refused": "are refused at import, by name",
    "unchecked": "are refused later, by the build's check or by the run",
    "wrong": "give a wrong answer",
    "crashed": "crash",
}
_GOOD = ("passed", "bound", "refused")
_TIMEOUT = 600  # seconds


def collect() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def _array(data: Any) -> NDArray[Any]:
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _save(case: Any, path: Path) -> set[str]:
    """Stores the inputs that the importer needs as constants, and returns their names."""
    model, bound = onnx.ModelProto(), set[str]()
    model.CopyFrom(case.model)
    given = dict(zip((entry.name for entry in model.graph.input), case.data_sets[0][0], strict=False))
    while True:
        onnx.save(model, path)
        try:
            import_onnx(path)
        except OnnxRefusal as refusal:
            if not refusal.inputs:
                raise
            bound |= refusal.inputs
            model.graph.initializer.extend(
                numpy_helper.from_array(_array(given[n]), n) for n in refusal.inputs
            )
        else:
            return bound


def _difference(case: Any, found: NDArray[Any], expected: NDArray[Any]) -> str:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{list(found.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if "float" not in expected.dtype.name:
        return "" if np.array_equal(found, expected) else f"{found.ravel()} instead of {expected.ravel()}"
    last_bit = float(np.finfo(expected.dtype).eps)  # a test's own answer is rounded at each step
    ours, theirs = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    close = np.isclose(ours, theirs, case.rtol, max(case.atol, 2 * last_bit * largest), equal_nan=True)
    return "" if close.all() else f"{ours[~close][:4]} instead of {theirs[~close][:4]}"


def run_case(case: Any, target: str, folder: Path) -> tuple[str, str]:
    """One of OUTCOMES, and the reason."""
    try:
        bound = _save(case, folder / "model.onnx")
    except OnnxRefusal as refusal:
        return "refused", str(refusal).splitlines()[1].strip()
    try:
        artifact = tvm_stack.build(folder / "model.onnx", target, output=folder / "artifact")
        with tvm_stack.load(artifact, threads=1) as model:
            for inputs, outputs in case.data_sets:
                named = zip(case.model.graph.input, inputs, strict=False)
                results = model.run({entry.name: _array(x) for entry, x in named if entry.name not in bound})
                for entry, expected in zip(case.model.graph.output, outputs, strict=True):
                    if difference := _difference(case, results[entry.name], _array(expected)):
                        return "wrong", f"{entry.name}: {difference}"
    except tvm_stack.TvmStackError as error:
        return "unchecked", str(error)
    return ("bound", ", ".join(sorted(bound))) if bound else ("passed", "")


def _report(case: Any, target: str, folder: Path, pipe: Connection) -> None:
    try:
        outcome = run_case(case, target, folder)
    except Exception:
        outcome = "crashed", traceback.format_exc()[-1500:]
    pipe.send((*outcome, time.process_time()))


def _isolated(case: Any, target: str) -> tuple[str, str, float]:
    """In a fork, which has the imports and can crash alone. Also gives its CPU seconds."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = context.Process(target=_report, args=(case, target, Path(folder), sender))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(_TIMEOUT) else ("crashed", "timed out", 0.0)
        except EOFError:
            child.join()
            return "crashed", f"exit code {child.exitcode}", 0.0
        finally:
            child.kill()
            child.join()


def _warm_up() -> None:
    """Imports, once, what every build would. It starts no threads, which a fork would lose."""
    import onnxruntime  # noqa: F401

    import tvm_stack.building.tensor.driver
    import tvm_stack.engine.tensor.model
    import tvm_stack.runtime.tensor.loader  # noqa: F401


@click.command()
@click.argument("pattern", default="")
@click.option("--target", default="cpu-portable", show_default=True)
@click.option("--results", type=Path, default="artifacts/onnx-node-tests.jsonl", show_default=True)
@click.option(
    "--resume", is_flag=True, help="Keep the results of tests that passed or were refused at import."
)
def main(pattern: str, target: str, results: Path, resume: bool) -> None:
    """Run the tests whose names match PATTERN. Exits with 1 if any is wrong or crashes."""
    cases = [case for case in collect() if re.search(pattern, case.name)]
    lines = results.read_text().splitlines() if resume and results.exists() else []
    known = {record["name"]: record["outcome"] for record in map(json.loads, lines)}
    _warm_up()
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a", buffering=1) as log:
        for case in cases:
            if known.get(case.name) in _GOOD:
                continue
            outcome, reason, seconds = _isolated(case, target)
            known[case.name] = outcome
            record = {"name": case.name, "outcome": outcome, "reason": reason, "seconds": round(seconds, 2)}
            log.write(json.dumps(record) + "\n")
            if outcome not in _GOOD:
                click.echo(f"{case.name} {outcome}: {' '.join(reason.split())[-300:]}", err=True)
    counts = collections.Counter(known[case.name] for case in cases)
    click.echo(f"Of {len(cases)} node tests of onnx {onnx.__version__}, on {target}:")
    for outcome, words in OUTCOMES.items():
        click.echo(f"{counts[outcome]:6} {words}")
    sys.exit(1 if counts["wrong"] or counts["crashed"] else 0)


if __name__ == "__main__":
    main()
