"""Try every causal-LM type that Transformers registers, as a tiny random checkpoint.

Each is built at f32 and run on two interleaved, chunked sequences that go past every window.
"""

import contextlib
import gc
import json
import multiprocessing
import re
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tvm_stack
from benchmarks.tiny_models import VOCABULARY, tiny_config, tiny_model
from tvm_stack.compiler.build import _describe
from tvm_stack.compiler.check import check_graph
from tvm_stack.compiler.options import build_options
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.hub import locate
from tvm_stack.frontend.huggingface import import_decoder
from tvm_stack.frontend.source import SourceModel
from tvm_stack.frontend.to_relax import Precision
from tvm_stack.profiles import resolve_target
from tvm_stack.runtime.batch import Batch, Runner, run_logits
from tvm_stack.runtime.host import cpu_flags

MATCHES, CHECKED, REFUSED, UNUSABLE, WRONG, CRASHED = (
    *("matches", "passes the graph check", "refused", "not made by Transformers", "WRONG", "CRASHED"),
)
TOLERANCE = 1e-3  # of the logits' spread, for each logit
STEPS = [(23, 0), (1, 5), (0, 1), (1, 1), (1, 36), (17, 1), (1, 0), (1, 1)]  # new tokens of each sequence
_LENGTH = sum(counts[0] for counts in STEPS)
_MOST_PARAMETERS = 60_000_000  # more means that a field was not shrunk
_SECONDS = 900  # for one type
_TABLE = re.compile(r"(<!-- table -->\n).*(<!-- end of table -->)", re.DOTALL)


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    seconds: float = 0.0  # of CPU time, without the linker's


def try_type(kind: str, target: str, quick: bool = False) -> Result:
    texts = np.random.default_rng(0).integers(VOCABULARY, size=(2, _LENGTH), dtype=np.int32)
    texts[0, 5:9] = range(4)  # the usual ids of padding and the like
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, kind)
        try:
            expected = _save_and_run(kind, folder, texts)
        except Exception as error:  # the model's own code
            return Result(UNUSABLE, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        try:
            if quick:
                return Result(CHECKED, f"{_check_only(folder, target):.0e}")
            artifact = tvm_stack.build(folder, target, "f32", output=Path(scratch, "artifact"))
        except (UnsupportedModelError, SourceError) as error:
            return Result(REFUSED, _reason(str(error), folder, kind))
        with tvm_stack.load(artifact, threads=1, memory="200MB") as model:
            found = _run_interleaved(model.runner, texts)
    if found.shape != expected.shape:
        return Result(WRONG, f"logits of the shape {found.shape}, not {expected.shape}")
    error_found = np.abs(found - expected).max() / expected.std()
    return Result(MATCHES if error_found <= TOLERANCE else WRONG, f"{error_found:.0e}")


def _save_and_run(kind: str, folder: Path, texts: NDArray[np.int32]) -> NDArray[np.float32]:
    config = tiny_config(kind)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = tiny_model(config)
    model.save_pretrained(folder)
    if (
        model.config.model_type != config.model_type
    ):  # only the text part was made, but the type is the whole's
        config.save_pretrained(folder)
    with torch.no_grad():
        rows = [
            model(input_ids=torch.from_numpy(text)[None].long(), use_cache=False).logits[0] for text in texts
        ]
    logits = torch.stack(rows).numpy()
    if not np.isfinite(logits).all() or logits.std(axis=1).max() < 1e-6:
        raise ValueError("its logits are constant or not finite")
    return logits


def _import(folder: Path, target: str) -> tuple[Any, SourceModel, Any]:
    options, source = build_options(target, "f32", None, None), SourceModel(locate(str(folder)))
    graph = import_decoder(source, Precision(options.matrices, options.vocabulary, options.kv_dtype))
    graph = PassRunner(None).run(graph, graph_passes())
    return graph, source, _describe(graph, source, options)


def _check_only(folder: Path, target: str) -> float:
    return check_graph(*_import(folder, target))


def _reason(message: str, folder: Path, kind: str) -> str:
    message = re.sub(rf"^Cannot build {re.escape(str(folder))} \([\w-]+\): ", "", message)
    return message.replace(str(folder), kind).rstrip(".")


def _run_interleaved(runner: Runner, texts: NDArray[np.int32]) -> NDArray[np.float32]:
    pages = -(-_LENGTH // runner.page_size)
    table = np.random.default_rng(0).permutation(2 * pages).reshape(2, pages).astype(np.int32)
    logits: list[list[NDArray[np.float32]]] = [[], []]
    for counts in STEPS:
        places = [(s, len(logits[s]) + i) for s, count in enumerate(counts) for i in range(count)]
        sequences, positions = np.array(places, np.int32).T.copy()
        wanted = np.arange(len(places), dtype=np.int32)
        batch = Batch(texts[sequences, positions], positions, sequences, table, wanted)
        for sequence, row in zip(sequences, run_logits(runner, batch), strict=True):
            logits[sequence].append(row)
    return np.array(logits)


def _in_child(kind: str, target: str, quick: bool) -> Result:
    """A fork, so that the imports are paid for once and a crash costs one type."""

    def work(pipe: Connection) -> None:
        try:
            result = try_type(kind, target, quick)
        except Exception as error:
            result = Result(CRASHED, f"{type(error).__name__}: {first_line(error)}")
        pipe.send((result.outcome, result.detail, round(time.process_time(), 1)))

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=work, args=(writer,))
    child.start()
    writer.close()
    result = Result(CRASHED, f"its process died, or took over {_SECONDS} s")
    with contextlib.suppress(EOFError):
        result = Result(*reader.recv()) if reader.poll(_SECONDS) else result
    child.kill()
    child.join()
    return result


def _warm_up(target: str) -> None:
    """The first trace imports much of torch. Nothing here may start a thread, which a fork would lose."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(tiny_config("llama", num_hidden_layers=1)).save_pretrained(folder)
        _import(Path(folder), target)
    gc.freeze()


def table(results: dict[str, Result]) -> str:
    counts = Counter(result.outcome for result in results.values())
    lines = [
        f"Of the {len(results)} types in Transformers {transformers.__version__}, {counts[MATCHES]} match, "
        f"{counts[REFUSED]} are refused, {counts[WRONG]} answer wrongly and {counts[CRASHED]} crash. "
        f"Transformers itself could not make or run {counts[UNUSABLE]} from the shrunk default config.",
        "",
        "| Type | Result | Largest error over the logits' spread, or the reason |",
        "|---|---|---|",
    ]
    for kind, (outcome, detail, _) in sorted(results.items()):
        lines.append(f"| `{kind}` | {outcome} | {detail.replace('|', '/')} |")
    return "\n".join(lines) + "\n"


@click.command(help=__doc__)
@click.argument(
    "kinds", nargs=-1, type=click.Choice(list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)), metavar="[TYPE]..."
)
@click.option("--quick", is_flag=True, help="Stop after the build's graph check, and compile no kernels.")
@click.option(
    "--results",
    "kept",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON file that keeps the results. Its types are skipped, unless they failed or are named.",
)
@click.option(
    "--docs",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Replace the table in this page, such as docs/models.md.",
)
def main(kinds: tuple[str, ...], quick: bool, kept: Path | None, docs: Path | None) -> None:
    stored = json.loads(kept.read_text()) if kept and kept.exists() else {}
    results = {kind: Result(*fields) for kind, fields in stored.items()}
    settled = {MATCHES, REFUSED, UNUSABLE, *[CHECKED] * quick}
    todo = kinds or [
        kind
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if kind not in results or results[kind].outcome not in settled
    ]
    target = next(p.name for p in resolve_target("cpu") if set(getattr(p, "requires", ())) <= cpu_flags())
    _warm_up(target)
    for kind in todo:
        result = results[kind] = _in_child(kind, target, quick)
        click.echo(f"{kind}: {result.outcome} ({result.seconds} s): {result.detail}", err=True)
        if kept:
            kept.write_text(json.dumps(results, indent=1))
    if docs:
        page = docs.read_text(encoding="utf-8")
        docs.write_text(_TABLE.sub(lambda m: m[1] + table(results) + m[2], page), encoding="utf-8")
    else:
        click.echo(table(results), nl=False)
    if any(result.outcome in (WRONG, CRASHED) for result in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
