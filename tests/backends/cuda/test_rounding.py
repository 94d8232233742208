"""ptxas must round where the PTX does, since the PTX is what the emulator checks."""

import re
import subprocess

from tests.backends.cuda import harness
from tests.conformance.specs import attention_op
from tvm_stack.backends.cuda.nvrtc import Toolchain

SOURCE = """
extern "C" __global__ void kernel(float* x) {
  float value;
  asm("mul.f32 %0, %1, %2;" : "=f"(value) : "f"(x[0]), "f"(x[1]));
  asm("add.f32 %0, %0, %1;" : "+f"(value) : "f"(x[2]));
  x[3] = value;
  x[4] = x[5] * x[6] + x[7];
  atomicAdd(x + 8, value);
}
"""


def test_a_cubin_fuses_only_what_its_ptx_does(tmp_path):
    def instructions(parts):
        (tmp_path / "cubin").write_bytes(parts["CUBIN"])
        return subprocess.check_output(["readelf", "-x", ".text.kernel", tmp_path / "cubin"])

    toolchain = Toolchain()
    rounded = instructions(toolchain._compile(SOURCE.replace(".f32", ".rn.f32"), "sm_90"))
    assert instructions(toolchain._compile(SOURCE, "sm_90")) == rounded
    assert instructions(toolchain._run(SOURCE, "sm_90", ["-arch=sm_90"])) != rounded  # left to itself


def test_the_ptx_for_a_driver_states_each_rounding(tmp_path):
    code = Toolchain().compile(SOURCE, [], 80)
    found = re.findall(r"\S*(?:mul|add|fma)\S*f32", code.ptx)
    assert sorted(found) == ["add.rn.f32", "atom.global.add.f32", "fma.rn.f32", "mul.rn.f32"]
    assert b"mul.rn.f32" in code.fatbin and b"mul.f32" not in code.fatbin
    harness.export(harness.ptx_backend(), {"kernel": ("attention", attention_op(4, 2, 64))}, tmp_path)
    found = re.findall(r"\b(?:add|sub|mul)\.\S*f(?:16|32)\S*", (tmp_path / "kernels.ptx").read_text())
    assert found and all(".rn." in each for each in found)
