"""The inner loops of the variants' GEMMs, in the machine code for Qwen3-8B's gate and up projections."""

import re
import subprocess

import pytest
from msgspec.structs import replace

from tests.backends.cuda.harness import SHIPPED, export_functions
from tests.backends.cuda.test_cuda_backend import embedded_fatbin
from tests.backends.test_split_gemm import of_variant
from tests.conformance.rotation import has_turn
from tests.conformance.test_matmul import GATED
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix
from tvm_stack.runtime.cuda.driver import nvidia_file

MATRIX = Matrix(24576, 4096, FORMATS["q4"], paired=True)
OP = Linear(MATRIX, activation=GATED, x_dtype="float16", out_dtype="float16", rounds_to="int8")
CHIPS = [chip for i, chip in enumerate(SHIPPED.cubins) if has_turn(i, 0, len(SHIPPED.cubins))]


def inner_loops(library, folder):
    """The opcodes of each kernel's shortest loop that has a matrix instruction, by the kernel's name."""
    (folder / "image.fatbin").write_bytes(embedded_fatbin(library))
    subprocess.run([nvidia_file("bin/cuobjdump"), "-xelf", "all", "image.fatbin"], cwd=folder, check=True)
    text = subprocess.check_output([nvidia_file("bin/nvdisasm"), "-c", *folder.glob("*.cubin")], text=True)
    found = {}
    for name, body in re.findall(r"^\.text\.(\w+):\n(.*?)(?=^//-|\Z)", text, re.S | re.M):
        opcodes, labels, loops = [], {}, []
        for label, opcode, rest in re.findall(
            r"^(?:(\.L\w+):|\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)(.*);)", body, re.M
        ):
            labels[label], opcodes = len(opcodes), [*opcodes, opcode] if opcode else opcodes
            if opcode == "BRA" and (target := re.search(r"\.L\w+", rest)[0]) in labels:
                loops.append(opcodes[labels[target] :])
        if loops := [loop for loop in loops if {"HMMA", "IMMA"} & set(loop)]:
            found[name] = min(loops, key=len)
    return found


@pytest.mark.parametrize("chip", CHIPS)
def test_q4_takes_at_most_ten_instructions_for_each_product_and_nothing_spills(chip, tmp_path):
    backend = CudaBackend(replace(SHIPPED, cubins=(chip,), ptx=chip))
    functions = {
        name: of_variant(backend.templates, variant).kernel(OP)
        for name, variant in {"lean": "many-blocks", "deep": "deep"}.items()
    }
    loops = inner_loops(export_functions(backend, functions, tmp_path), tmp_path).values()
    floats = [len(loop) / loop.count("HMMA") for loop in loops if "HMMA" in loop]
    assert len(floats) == 4 and max(floats) <= 10
    # An IMMA does the work of two HMMAs. Its sums are scaled without a conversion, which is slow.
    integers = [loop for loop in loops if "IMMA" in loop]
    assert len(integers) == 2 and not any(opcode.startswith(("I2F", "F2I")) for x in integers for opcode in x)
    assert set(re.findall(r"(\d+) bytes stack frame", (tmp_path / f"ptxas-sm_{chip}.log").read_text())) == {
        "0"
    }
