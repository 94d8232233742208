"""The inner loops of the variants' GEMMs, in the machine code for Qwen3-8B's gate and up projections."""

import pytest
from msgspec.structs import replace

from tests.backends.cuda.harness import export_functions
from tests.backends.rocm.assembly import bare_barriers, inner_loop, products
from tests.backends.rocm.builds import backend, gated_linear
from tests.backends.test_split_gemm import of_variant
from tests.conformance.rotation import has_turn
from tvm_stack.backends.rocm.chips import chip_named
from tvm_stack.backends.rocm.usage import kernel_bodies, kernel_usage

# A variant, and the most instructions for each product in its first tiles: of 16, 64 and 128 tokens.
# On RDNA, unpacking a product's 256 weights takes 14, and with 16 tokens no other product shares them.
CASES = [
    ("gfx1100", "many-blocks", [38, 10, 7]),
    ("gfx1100", "deep", [27]),
    ("gfx1201", "many-blocks", [22, 10, 6]),
    ("gfx942", "many-blocks", [11, 6, 5]),
    ("gfx942", "deep", [10]),
]


@pytest.mark.parametrize(
    ("chip", "variant", "bounds"), [case for i, case in enumerate(CASES) if has_turn(i, 0, len(CASES))]
)
def test_q4_keeps_to_its_instructions_for_each_product_and_nothing_spills(chip, variant, bounds, tmp_path):
    templates = of_variant(backend(chip).templates, variant)
    tensor = replace(templates.schedule.tensor, gemm=templates.schedule.tensor.gemm[: len(bounds)])
    templates = templates.with_schedule(replace(templates.schedule, tensor=tensor))
    export_functions(backend(chip), {"linear": templates.kernel(gated_linear(chip, "q4"))}, tmp_path)
    text = (tmp_path / "kernels.s").read_text()
    bodies = [body for _, body in sorted(kernel_bodies(text).items())]
    counts = [len(loop) / products(loop) for loop in filter(None, map(inner_loop, bodies))]
    assert all(count <= most for count, most in zip(counts, bounds, strict=True)), counts
    assert not any(map(bare_barriers, bodies))
    assert not any(each.spill_bytes or each.local_bytes for each in kernel_usage(chip_named(chip), text))
