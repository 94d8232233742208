"""What FP8 weights, activations and KV pages each lose, beside the source at f32. It needs no GPU.

    python -m benchmarks.fp8 --text FILE

No CPU kernel rounds activations to FP8. So the rows run in Transformers, with the roundings that our kernels
are tested against, and sum in f32. The last row is an artifact, which checks that way of measuring.
"""

import contextlib
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

import tvm_stack
from benchmarks.quality import WINDOW, score, summarize
from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.errors import TvmStackError
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.ops.attention import round_heads
from tvm_stack.ops.narrow import narrowed, round_to_e4m3
from tvm_stack.support.texts import read_text

ROWS: dict[str, dict[str, Any]] = {
    "q8 weights": {"matrices": "q8", "vocabulary": "q8"},
    "FP8 weights": {"matrices": "fp8", "vocabulary": "q8"},
    "FP8 weights, also for the vocabulary": {"matrices": "fp8", "vocabulary": "fp8"},
    "FP8 weights and activations": {"matrices": "fp8", "vocabulary": "q8", "activations": True},
    "q8 KV": {"kv": "q8"},
    "FP8 KV": {"kv": "fp8"},
    "FP8 weights, activations and KV": {
        "matrices": "fp8",
        "vocabulary": "q8",
        "activations": True,
        "kv": "fp8",
    },
}
BUILT = "An artifact with FP8 weights and KV"


@functools.cache
def _rounded(weight: torch.Tensor, name: str) -> torch.Tensor:
    values, form = weight.detach().numpy(), FORMATS[name]
    return torch.from_numpy(dequantize(quantize(values, form), form, values.shape[1]))


def _round_input(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(round_to_e4m3(narrowed(inputs[0].numpy(), "float16")))


@dataclass(frozen=True)
class Rounded:
    """A model with some of its numbers rounded."""

    source: Any
    matrices: str = "f32"
    vocabulary: str = "f32"
    activations: bool = False  # of all matmuls but the head's
    kv: str | None = None

    def logprobs(self, tokens: list[int]) -> Any:
        model, cache = self.source, transformers.DynamicCache()
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        layers = [
            each for each in model.modules() if isinstance(each, torch.nn.Linear) and each not in tables
        ]
        forms = {each.weight: self.matrices for each in layers} | {x.weight: self.vocabulary for x in tables}
        weights = {
            name: _rounded(weight, forms[weight])
            for name, weight in model.named_parameters()
            if forms.get(weight, "f32") != "f32"
        }
        if self.kv:
            dtype, update = KV_DTYPES[self.kv], cache.update

            def store(keys: torch.Tensor, values: torch.Tensor, *rest: Any, **named: Any) -> Any:
                sides = (torch.from_numpy(round_heads(x.numpy(), dtype)) for x in (keys, values))
                return update(*sides, *rest, **named)

            vars(cache)["update"] = store
        with contextlib.ExitStack() as stack, torch.no_grad():
            for layer in layers if self.activations else ():
                stack.enter_context(layer.register_forward_pre_hook(_round_input))
            out = torch.func.functional_call(model, weights, torch.tensor([tokens]), {"cache": cache})
        return out.logits[0].log_softmax(dim=1).numpy()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--text", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=True)
@click.option("--tokens", type=click.IntRange(min=2 * WINDOW), default=4096)
@click.option("--only", type=click.Choice([*ROWS, BUILT]), multiple=True, help="Measure just these rows.")
@click.option("--target", default="cpu")
def main(model: str, text: Path, tokens: int, only: tuple[str, ...], target: str) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(model)(read_text(text), verbose=False).input_ids
    if len(ids) < tokens:
        raise click.UsageError(f"{text} has {len(ids)} tokens, and --tokens asks for {tokens}.")
    windows = np.reshape(ids[: tokens - tokens % WINDOW], (-1, WINDOW))
    source = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    models: dict[str, Any] = {name: Rounded(source, **ROWS[name]) for name in only or ROWS if name != BUILT}
    with contextlib.ExitStack() as stack:
        if BUILT in (only or [BUILT]):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "artifact")
            tvm_stack.build(model, target, "fp8", kv="fp8", variants="none", output=folder, progress=True)
            models[BUILT] = stack.enter_context(tvm_stack.load(folder, max_context=WINDOW, max_batch=1))
        scores = score(source, models, windows.tolist())
    click.echo(f"| On {windows[:, 1:].size} tokens | Perplexity | Loss, % | KL, nats |\n{'|---' * 4}|")
    for name, found in scores.items():
        perplexity, loss, loss_error, kl, kl_error = summarize(found, scores["f32"])
        click.echo(
            f"| {name} | {perplexity:.2f} | {100 * loss:.1f} ± {100 * loss_error:.1f} "
            f"| {kl:.4f} ± {kl_error:.4f} |"
        )


if __name__ == "__main__":
    try:
        main()
    except TvmStackError as error:
        raise SystemExit(f"Error: {error}") from error
