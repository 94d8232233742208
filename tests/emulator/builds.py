"""One very small model for the CPU and both emulated GPUs, for tests of whole processes."""

import json

import msgspec

import tvm_stack
from tests.backends.cuda.harness import PTX_ONLY
from tests.dumps import passes_only_in
from tests.emulator.process import scratch
from tests.models import save, tiny_model
from tests.shared import made_once
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target

PROFILES = {"cuda": PTX_ONLY, "rocm": resolve_target("rocm-gfx1100")[0]}


def tiny():
    def build(folder):
        fields, profile = msgspec.to_builtins(PTX_ONLY), folder / "ptx-only.toml"
        profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
        source = save(tiny_model(num_hidden_layers=1), folder / "source")
        targets = [str(profile), PROFILES["rocm"].name, "cpu-portable"]
        with passes_only_in():
            tvm_stack.build(source, targets, "f32", output=folder / "artifact", dump=folder / "dump")

    folder = made_once("emulated", build)
    hip.register_dump(scratch(), folder / "dump")
    return folder / "artifact"
