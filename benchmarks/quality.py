"""Size, perplexity and KL divergence of our formats and llama.cpp's, beside the source at f32.

    python -m benchmarks.quality PEER --text FILE [--text FILE]... [--calibrate FILE]

PEER is a folder with any of NAME-Q8_0.gguf, NAME-Q4_K_M.gguf and NAME-Q4_0.gguf. They are imported with their
values unchanged, so all rows run on the same kernels, and differ only in their weights.
"""

import contextlib
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click
import msgspec
import torch
import transformers

import tvm_stack
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.engine.text.tokenizer import load_tokenizer
from tvm_stack.errors import TvmStackError
from tvm_stack.quant.budget import folder_bytes, weight_bytes
from tvm_stack.quant.recipe import CALIBRATION_TOKENS
from tvm_stack.quant.samples import token_sequences
from tvm_stack.support.texts import read_text

WINDOW = 512
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Row(msgspec.Struct):
    """Each error is the standard error of the mean over windows."""

    text: str
    tokens: int  # that were predicted
    name: str
    weight_bytes: int
    file_bytes: int | None  # the GGUF file, or the whole artifact
    perplexity: float
    loss: float  # the perplexity over the source's, less one
    loss_error: float
    kl: float
    kl_error: float


def build_all(recipes: dict[str, dict[str, Any]], target: str, folder: Path) -> dict[str, Path]:
    artifacts = {name: folder / name.replace(" ", "-").replace(",", "") for name in recipes}
    for name, recipe in recipes.items():
        if artifacts[name].exists():
            click.echo(f"Using {artifacts[name]} as it is.", err=True)
        else:
            tvm_stack.build(targets=target, output=artifacts[name], progress=True, **recipe)
        if read_manifest(artifacts[name]).requantized:
            raise click.ClickException(f"{recipe['model']} cannot be imported with its values unchanged.")
    return artifacts


def score(
    source: Any, models: dict[str, Any], windows: list[list[int]]
) -> dict[str, list[tuple[float, float]]]:
    """For each window, the mean negative logprob and the mean KL divergence."""
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in ("f32", *models)}
    for number, window in enumerate(windows, 1):
        click.echo(f"Window {number} of {len(windows)} ...", err=True)
        with torch.no_grad():
            exact = source(torch.tensor([window[:-1]]), use_cache=False).logits[0].log_softmax(dim=1)
        shares, targets = exact.exp(), torch.tensor(window[1:])
        for name, found in scores.items():
            ours = torch.from_numpy(models[name].logprobs(window[:-1])) if name in models else exact
            kl = (exact - ours).mul_(shares).sum(dim=1).mean()
            found.append((float(torch.nn.functional.nll_loss(ours, targets)), float(kl)))
    return scores


def summarize(scores: list[tuple[float, float]], exact: list[tuple[float, float]]) -> list[float]:
    """The last five fields of a Row."""
    gaps, kls = [a[0] - b[0] for a, b in zip(scores, exact, strict=True)], [kl for _, kl in scores]
    ratio, root = math.exp(statistics.fmean(gaps)), math.sqrt(len(scores))
    perplexity = math.exp(statistics.fmean(loss for loss, _ in scores))
    spreads = [statistics.stdev(each) / root for each in (gaps, kls)]
    return [perplexity, ratio - 1, ratio * spreads[0], statistics.fmean(kls), spreads[1]]


def print_table(rows: list[Row]) -> None:
    click.echo("| Text | Weights | Their size, MB | In all, MB | Perplexity | Loss, % | KL, nats |")
    click.echo("|---" * 7 + "|")
    for row in rows:
        whole = f"{row.file_bytes / 1e6:.1f}" if row.file_bytes else ""
        click.echo(
            f"| {row.text}, {row.tokens} tokens | {row.name} | {row.weight_bytes / 1e6:.1f} | {whole} "
            f"| {row.perplexity:.2f} | {100 * row.loss:.1f} ± {100 * row.loss_error:.1f} "
            f"| {row.kl:.4f} ± {row.kl_error:.4f} |"
        )


@click.command(help=__doc__)
@click.argument("peer", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--calibrate", type=_FILE, help="Adds a row for a build that is calibrated on this text.")
@click.option("--calibration-tokens", default=CALIBRATION_TOKENS, show_default=True)
@click.option("--text", "texts", type=_FILE, multiple=True, required=True, help="A text to measure on.")
@click.option("--tokens", type=click.IntRange(min=2 * WINDOW), default=8192, show_default=True)
@click.option("--size", "sizes", multiple=True, help="Adds a row for an uncalibrated build of this --size.")
@click.option("--only", multiple=True, help="Measure just the rows of these names.")
@click.option("--target", default="cpu", show_default=True)
@click.option("--threads", type=click.IntRange(min=1))
@click.option("--artifacts", type=click.Path(path_type=Path), help="Keep the builds here, and reuse them.")
@click.option("--json", "as_json", is_flag=True)
def main(peer: Path, model: str, calibrate: Path | None, texts: tuple[Path, ...], **options: Any) -> None:
    contents = {path: read_text(path) for path in texts}
    if calibrate and read_text(calibrate) in contents.values():
        raise click.UsageError(
            "A --text is the calibration text. Measure on text that nothing was fitted to."
        )
    paths = {name: peer / f"{Path(model).name}-{name}.gguf" for name in ("Q8_0", "Q4_K_M", "Q4_0")}
    if not (files := {name: path for name, path in paths.items() if path.is_file()}):
        click.echo(f"There is no {paths['Q4_0']} to compare with. llama-quantize makes one.", err=True)
    q4 = {"model": model, "quant": "q4"}
    asked = q4 | {"calibration_tokens": options["calibration_tokens"]}
    recipes: dict[str, dict[str, Any]] = {
        **{name: {"model": file} for name, file in files.items()},
        "q8": {"model": model, "quant": "q8"},
        "uncalibrated": q4 | {"calibrate": False},
        "q4": q4,
        "self-calibrated": asked | {"calibrate": True},
        **({"calibrated": asked | {"calibrate": calibrate}} if calibrate else {}),
        **{size: {"model": model, "size": size, "calibrate": False} for size in options["sizes"]},
    }
    if unknown := set(options["only"]) - set(recipes):
        raise click.UsageError(f"There is no row {unknown.pop()}. Choose from {', '.join(recipes)}.")
    recipes = {name: recipes[name] for name in options["only"] or recipes}
    rows = []
    with contextlib.ExitStack() as stack:
        folder = options["artifacts"] or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        artifacts = build_all(recipes, options["target"], folder / Path(model).name)
        source = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        sizes: dict[str, tuple[int, int | None]] = {"f32": (4 * source.num_parameters(), None)}
        models = {}
        for name, path in artifacts.items():
            whole = files[name].stat().st_size if name in files else folder_bytes(path)
            sizes[name] = weight_bytes((manifest := read_manifest(path)).weights), whole
            tokenizer = load_tokenizer(manifest.text, path, manifest.model.vocab_size)
            loaded = tvm_stack.load(path, threads=options["threads"], max_context=WINDOW, max_batch=1)
            models[name] = stack.enter_context(loaded)
        for path, text in contents.items():
            if len(windows := token_sequences(tokenizer, text, options["tokens"], WINDOW)) < 2:
                raise click.UsageError(f"{path} is too short: a spread needs over {WINDOW} tokens.")
            scores = score(source, models, windows.tolist())
            for name, found in scores.items():
                figures = summarize(found, scores["f32"])
                rows.append(Row(path.name, windows[:, 1:].size, name, *sizes[name], *figures))
    if options["as_json"]:
        click.echo(msgspec.json.encode(rows))
    else:
        print_table(rows)


if __name__ == "__main__":
    try:
        main()
    except TvmStackError as error:
        raise SystemExit(f"Error: {error}") from error
