"""Tiny models for one GPU and the CPU, and ways to reach that GPU."""

import functools
import json

import msgspec

import tvm_stack
from tests.backends.cuda.harness import HOPPER, PTX_ONLY
from tests.backends.vulkan import building, lavapipe
from tests.dumps import passes_only_in
from tests.emulator.process import emulate, scratch
from tests.models import BEST_VARIANT, save, tiny_model
from tests.shared import made_once
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target

# The widths suit the matrix units, so that activations cross as 16-bit floats.
_SIZES = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "initializer_range": 0.05}
_MODELS = {
    "dense": ("llama", {"intermediate_size": 256, "attention_bias": True}),
    "experts": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    "sandwich": ("gemma3_text", {"intermediate_size": 256, "tie_word_embeddings": False}),
    "biased": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 128}),
}


@functools.cache
def source(name):
    kind, options = _MODELS[name]
    return tiny_model(kind, **_SIZES, **options)


def profile_of(target):
    return {"cuda": PTX_ONLY, "cuda-sm90": HOPPER}.get(target) or resolve_target(target)[0]


def built(name, quant, target):
    return built_from(lambda folder: save(source(name), folder), name, quant, target)


def built_from(checkpoint, name, quant, target):
    """`checkpoint` gives the source's folder, and may write to the one that it is given."""

    def build(folder):
        gpu = target
        if target == "cuda":
            fields, gpu = msgspec.to_builtins(PTX_ONLY), folder / "ptx-only.toml"
            gpu.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
        places = {"output": folder / "artifact", "dump": folder / "dump"}
        with passes_only_in(), building.with_tools():
            tvm_stack.build(checkpoint(folder / "source"), [str(gpu), BEST_VARIANT], quant, **places)

    folder = made_once(f"offload-{name}-{quant}-{target}", build)
    if target.startswith("rocm"):
        hip.register_dump(scratch(), folder / "dump")
    return folder / "artifact"


def on(target, function, *arguments, **options):
    """Calls function(kind of device, ...) in that GPU's process."""
    call = functools.partial(function, target.partition("-")[0], *arguments, **options)
    return lavapipe.on_lavapipe(call) if target.startswith("vulkan") else emulate(profile_of(target), call)
