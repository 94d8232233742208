"""The perplexity of a GGUF file in llama.cpp, and of the artifact that was built from that file.

Both score the second half of each chunk of 512 tokens, as llama-perplexity does.
"""

import math
import re
from pathlib import Path

import click
import numpy as np

import tvm_stack
from benchmarks.comparison.servers import output_of
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.checkpoints.gguf.file import open_gguf
from tvm_stack.quant.budget import weight_bytes
from tvm_stack.support.texts import read_text

_CHUNK = 512
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("gguf", type=_FILE)
@click.option("--program", type=_FILE, required=True, help="llama-perplexity.")
@click.option("--text", type=_FILE, required=True)
@click.option("--chunks", type=click.IntRange(min=2), default=4)
@click.option("--threads", type=click.IntRange(min=1), default=1)
def main(artifact: Path, gguf: Path, program: Path, text: Path, chunks: int, threads: int) -> None:
    adds_first, losses = open_gguf(gguf).metadata.get("tokenizer.ggml.add_bos_token"), []
    with tvm_stack.load(artifact, threads=threads, max_context=_CHUNK, max_batch=1) as model:
        tokens = model.tokenize(read_text(text))
        if len(tokens) < chunks * _CHUNK:
            raise click.UsageError(f"{text} has {len(tokens)} tokens, too few for {chunks} chunks.")
        for chunk in np.reshape(tokens[: chunks * _CHUNK], (chunks, _CHUNK)):
            chunk[0] = tokens[0] if adds_first else chunk[0]
            scored = np.arange(_CHUNK // 2, _CHUNK - 1)
            losses += list(-model.logprobs(chunk[:-1].tolist())[scored, chunk[scored + 1]])
    options = "--ctx-size", _CHUNK, "--chunks", chunks, "--threads", threads, "--no-escape"
    log = output_of(program, "--model", gguf, "--file", text, *options)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", log)):
        raise click.ClickException(f"{program} gave no perplexity:\n{log[-1000:]}")
    ours, theirs, manifest = math.exp(np.mean(losses)), float(found[1]), read_manifest(artifact)
    size = weight_bytes(manifest.weights) / gguf.stat().st_size
    click.echo(f"Weights: {size:.3f} times the file, with {len(manifest.requantized)} tensors requantized.")
    click.echo(f"Perplexity: {ours:.4f}, and llama.cpp's {theirs:.4f} ({100 * (ours / theirs - 1):+.2f}%).")


if __name__ == "__main__":
    main()
