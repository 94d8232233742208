"""A model from its shapes alone: its libraries and manifest with no weights, or a random checkpoint.

`python -m benchmarks.shaped_model FOLDER` writes a random checkpoint of Qwen3.5-0.8B's shape.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers
import transformers
import tvm
from safetensors.numpy import save_file

from tvm_stack.artifact.manifest import GRAPH_FILE, Manifest, Source
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.text import TextInfo
from tvm_stack.artifact.writer import staged_folder, write_manifest
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.building.language import _describe
from tvm_stack.building.options import build_options
from tvm_stack.building.targets import Compiling, compile_libraries, make_backends
from tvm_stack.checkpoints.hub import Location
from tvm_stack.compiler.library import LanguageLibrary
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.frontend.decoder.importer import import_decoder
from tvm_stack.frontend.decoder.rotary import Rotary
from tvm_stack.frontend.decoder.source import SourceModel, quiet_transformers, weightless
from tvm_stack.frontend.decoder.to_relax import Precision
from tvm_stack.ir.calls import module_calls
from tvm_stack.support.progress import Progress
from tvm_stack.version import __version__

_NOT_CHECKED = -1.0  # the check against Transformers needs weights


def qwen3_config(
    layers: int = 36,
    hidden: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    mlp: int = 12288,
    vocabulary: int = 151936,
    context: int = 40960,
) -> Any:
    """The defaults are Qwen3-8B's."""
    return transformers.Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=False,
    )


def qwen3_5_config() -> Any:
    """Qwen3.5-0.8B's language model, in which three layers of four use the gated delta rule."""
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    }
    return transformers.Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        num_hidden_layers=24,
        hidden_size=1024,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        intermediate_size=3584,
        max_position_embeddings=262144,
        rope_parameters=rope,
        tie_word_embeddings=True,
    )


def write_random_checkpoint(config: Any, folder: Path, deviation: float = 0.02) -> None:
    """With a tokenizer of made-up words, so that it can be served. Matrices repeat one random block."""
    block = (np.random.default_rng(0).standard_normal(10_000_019, np.float32) * deviation).astype(
        ml_dtypes.bfloat16
    )
    tensors = {
        name: np.resize(np.roll(block, 7919 * index), tuple(parameter.shape))
        if parameter.ndim > 1
        else np.ones(tuple(parameter.shape), block.dtype)
        for index, (name, parameter) in enumerate(weightless(config).named_parameters())
    }
    if config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


class _Shapes(SourceModel):
    """Its parameters are meta tensors, and no checkpoint stands behind them."""

    def __init__(self, config: Any, folder: Path) -> None:
        self.location = Location(folder, Source(f"{config.model_type}-shaped", None))
        self.config, self.module = config, weightless(config)
        self.max_context = config.max_position_embeddings
        self.rotary = Rotary(self.module, self.max_context)
        self._bind_parameters({})
        self.text_parameters = {name for name, _ in self.module.named_parameters()}

    def require_tensors(self) -> None:
        pass


def build_shaped(
    config: Any,
    output: Path,
    target: str | Sequence[str] = "cuda",
    quant: str = "f16",
    kv: str | None = None,
    dump: Path | None = None,
    progress: bool = False,
    variants: str = "none",
    records: Mapping[str, Record] | None = None,
) -> Manifest:
    """Writes an artifact that lacks its weight files. Each of `manifest.weights` lists their `arrays`."""
    options, shown = build_options(target, quant, kv, dump, variants), Progress(progress)
    backends, how = make_backends(options.profiles), Compiling(options.dump, shown, options.variants, records)
    with staged_folder(output) as folder, quiet_transformers():
        with shown.stage(f"Importing {config.model_type}"):
            source = _Shapes(config, folder)
            graph = import_decoder(source, Precision(options.matrices, options.vocabulary, options.kv_dtype))
            graph = PassRunner(options.dump and options.dump / "graph").run(graph, graph_passes())
        (folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
        weights = {call.weight.name: call.weight for call in module_calls(graph) if call.weight}
        manifest = Manifest(
            tvmstack_version=__version__,
            tvm_version=tvm.__version__,
            name=source.location.name,
            source=source.location.source,
            quant=quant,
            language=_describe(graph, source, options),
            text=TextInfo(),
            check_error=_NOT_CHECKED,
            libraries=compile_libraries(LanguageLibrary, graph, backends, folder, how),
            weights=tuple(weights.values()),
            files={},
        )
        write_manifest(folder, manifest)
    return read_manifest(output)


if __name__ == "__main__":
    # Small weights keep the layers from magnifying each other's rounding, for which a build would widen them.
    write_random_checkpoint(qwen3_5_config(), Path(sys.argv[1]), deviation=0.002)
    # Another engine's converter needs a tokenizer that it knows.
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(
        sys.argv[1]
    )
