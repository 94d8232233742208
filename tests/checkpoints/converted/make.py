"""Writes the files beside this one with llama.cpp's own converter.

Usage: python -m tests.checkpoints.converted.make LLAMA_CPP_SOURCE [NAME ...]
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

from tests.checkpoints.converted.cases import CASES, original

# Where published configs differ from those that Transformers writes today. None removes a key.
NEMOTRON = {"layers_block_type": None, "layer_types": None, "num_hidden_layers": 3}
IMAGES = {
    "vision_config": {"deepstack_visual_indexes": [0]},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
}
PUBLISHED = {
    "mistral3-small": {"architectures": ["Mistral3ForConditionalGeneration"]},
    "qwen3vl": IMAGES | {"architectures": ["Qwen3VLForConditionalGeneration"]},
    "qwen3vlmoe": IMAGES | {"architectures": ["Qwen3VLMoeForConditionalGeneration"]},
    "llama4": {"architectures": ["Llama4ForConditionalGeneration"]},
    "qwen35moe": {"intermediate_size": None},
    "granite-4": {"layer_types": ["attention"] * 2},
    "granitehybrid": {"layer_types": ["mamba", "attention"]},
    "granitehybrid-moe": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": NEMOTRON
    | {"hybrid_override_pattern": "M-*"}
    | dict.fromkeys(["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"]),
    "nemotron_h_moe": NEMOTRON | {"hybrid_override_pattern": "ME*"},
}


def convert(name, folder):
    import conversion
    import gguf

    original(name).save_pretrained(folder)
    config, changes = json.loads((folder / "config.json").read_text()), PUBLISHED.get(name, {})
    config = {key: x for key, x in (config | changes).items() if changes.get(key, 1) is not None}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * 40}, "added_tokens": []}))
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = name.startswith(("qwen35", "qwen3next"))  # these have no layer that drafts
    options = {"model_name": name, "hparams": config, "eager": True}
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "a.gguf", **options)
    converter = getattr(converter, "impl", converter)

    def without_tokens():
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab = without_tokens
    converter.write()
    return (folder / "a.gguf").read_bytes()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for name in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            data = convert(name, Path(scratch))
        Path(__file__).with_name(f"{name}.gguf.xz").write_bytes(lzma.compress(data))
