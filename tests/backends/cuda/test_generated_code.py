"""What the generated code of single kernels looks like."""

import re

from tests.backends.cuda import harness
from tests.conformance.specs import attention_op
from tvm_stack.kernels.gpu import logits, sampling
from tvm_stack.ops import HeadNorm


def test_the_sampling_kernels_fit_a_small_gpu_without_local_memory(tmp_path):
    backend = harness.backend("small")
    makers = sampling.sample, logits.edit, logits.mask, logits.score, logits.pick
    functions = {make.__name__: make(backend.templates.gpu, 4321) for make in makers}
    harness.export_functions(backend, functions, tmp_path)
    used = harness.resources(tmp_path)
    assert len(used) == 10 and all(each["local"] == 0 and each["shared"] <= 16384 for each in used.values())


def test_aligned_heads_move_as_vectors(tmp_path):
    """That mistake changes no result."""
    norm = HeadNorm(1e-6, weight=True)
    op = attention_op(4, 2, 128, rotary_dim=128, q_norm=norm, k_norm=norm)
    harness.export(harness.backend("ordinary"), {"kernel": ("write_pages", op)}, tmp_path)
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", (tmp_path / "kernels.ptx").read_text())
    scalars = [access for access in accesses if ".v" not in access]
    assert len(scalars) <= 6 < len(accesses)  # the position, the sequence and the page, for K and for V
    assert all(access.startswith("ld") for access in scalars)
