"""Tiny random checkpoints, and ways to run them on both sides."""

import subprocess
import sys

import numpy as np
import torch
import transformers

from tests.kernels.harness import VARIANTS
from tvm_stack.runtime.batch import Batch, run_logits

BEST_VARIANT = VARIANTS[0]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No width is a multiple of the quantization group, and the vocabulary is odd.
SIZES = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 172,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 700,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(kind="llama", **options):
    """Norm weights and biases are random too, so that dropping one shows. None removes an option."""
    fields = {name: value for name, value in {**SIZES, **options}.items() if value is not None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("_bias"):  # the experts' biases are one matrix
                parameter += torch.randn_like(parameter) * 0.2
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def expected_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens))[None].long(), use_cache=False).logits[0].numpy()


def run_interleaved(runner, texts, steps):
    """Each step gives the number of new tokens of each text. Returns each text's logits."""
    width = -(-max(map(len, texts)) // runner.page_size)
    table = np.random.default_rng(0).permutation(len(texts) * width).reshape(-1, width).astype(np.int32)
    logits = [[] for _ in texts]
    for counts in steps:
        places = [(s, len(logits[s]) + i) for s, count in enumerate(counts) for i in range(count)]
        sequences, positions = np.int32(places).T.copy()
        tokens = np.int32([texts[s][p] for s, p in places])
        batch = Batch(tokens, positions, sequences, table, np.arange(len(places), dtype=np.int32))
        for sequence, row in zip(sequences, run_logits(runner, batch), strict=True):
            logits[sequence].append(row)
    return [np.stack(rows) for rows in logits]


def tvmstack(*args, **options):
    command = [sys.executable, "-m", "tvm_stack", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)
