"""Latent attention on the CPU with its cache compressed, beside the same model with expanded keys and values.

The model is two random layers with DeepSeek-V2-Lite's attention, and an MLP as large as its active experts.
Times are the CPU time of one thread.
"""

import contextlib
import time
from pathlib import Path
from unittest import mock

import click
import numpy as np
import transformers

import tvm_stack
from benchmarks.shaped_model import write_random_checkpoint
from tvm_stack.frontend.decoder import importer
from tvm_stack.runtime.batch import Batch, Runner, run_logits
from tvm_stack.runtime.memory import byte_size

_LAYERS, _CHUNK, _RUNS = 2, 256, 9


def _build(folder: Path, name: str, quant: str) -> Path:
    if not (source := folder / "source").exists():
        config = transformers.DeepseekV2Config(
            num_hidden_layers=_LAYERS,
            first_k_dense_replace=_LAYERS,
            hidden_size=2048,
            intermediate_size=8 * 1408,
            num_attention_heads=16,
            num_key_value_heads=16,
            q_lora_rank=None,
            vocab_size=1024,
            max_position_embeddings=32768,
        )
        write_random_checkpoint(config, source)
    if not (output := folder / f"{name}-{quant}").exists():
        expanding = mock.patch.object(importer, "cache_latents", lambda module: module)
        with expanding if name == "expanded" else contextlib.nullcontext():
            tvm_stack.build(source, None, quant, output=output, variants="none")
    return output


def _seconds(runner: Runner, start: int, count: int) -> float:
    positions = np.arange(start, start + count, dtype=np.int32)
    table = np.arange((start + count) // runner.page_size + 1, dtype=np.int32)[None]
    batch = Batch(positions % 1000, positions, positions * 0, table, np.array([count - 1], np.int32))
    began = time.process_time()
    run_logits(runner, batch)
    return time.process_time() - began


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--quant", default="q4")
@click.option("--depth", "depths", type=int, multiple=True, default=(256, 2048, 8192))
def main(folder: Path, quant: str, depths: tuple[int, ...]) -> None:
    """FOLDER keeps the checkpoint and the two builds."""
    for name in ("expanded", "compressed"):
        with tvm_stack.load(_build(folder, name, quant), threads=1, draft="none") as model:
            runner, prefill, done = model.runner, 0.0, 0
            size = sum(map(byte_size, runner.choice.library.pools)) // runner.page_size // _LAYERS
            click.echo(f"{name}: {size} bytes for each token and layer")
            for depth in sorted(depths):
                for start in range(done, depth, _CHUNK):
                    prefill += _seconds(runner, start, min(_CHUNK, depth - start))
                done, decode = depth, np.median([_seconds(runner, depth, 1) for _ in range(_RUNS)])
                click.echo(f"  {depth} tokens: prefill {prefill:.2f} s, then {decode * 1e3:.2f} ms a token")


if __name__ == "__main__":
    main()
