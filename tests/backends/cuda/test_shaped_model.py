"""benchmarks/gpu_kernels.py: the kernels for Qwen3-8B's shapes, read off the binaries."""

import re

import pytest
from click.testing import CliRunner

from benchmarks.gpu_kernels import main
from tests.backends.cuda.harness import norm_kernels

# Those that multiply on tensor cores. Attention's first two kernels write pages and list its work, and its
# last merges. Without warpgroups, a linear layer's first two kernels are GEMVs. Its last may be a norm.
MULTIPLYING = {
    "sm_89": r"linear\w+_kernel_[2-9]|attention\d*_kernel_[23]",
    "sm_90": r"linear\w+_kernel(_\d)?|attention\d*_kernel_[23]",
}


@pytest.mark.parametrize("chip", MULTIPLYING)
def test_no_local_memory_and_at_most_ten_launches_a_layer(chip):
    target = f"cuda-{chip.replace('_', '')}"
    done = CliRunner().invoke(main, ["--target", target, "--layers", "2"], catch_exceptions=False)
    rows = [line.split() for line in done.stdout.splitlines() if f" {chip} " in line]
    for part in ("151936x4096", "6144x4096", "24576x4096", "attention", "cos", "sin"):
        assert any(part in row[0] for row in rows)
    assert [row[0] for row in rows if row[5:7] != ["0", "0"]] == []  # local memory and spills
    norms = norm_kernels(row[0] for row in rows)
    multiplying = [row for row in rows if re.fullmatch(MULTIPLYING[chip], row[0]) and row[0] not in norms]
    assert len(multiplying) >= 5 * 3 + 2 and all(row[-1] == "yes" for row in multiplying)
    assert int(re.search(r"at most (\d+) a layer", done.stdout)[1]) <= 10
