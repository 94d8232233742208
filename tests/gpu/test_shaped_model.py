"""benchmarks/gpu_kernels.py: the kernels for Qwen3-8B's shapes, read off Hopper's binaries."""

import re

from click.testing import CliRunner

from benchmarks.gpu_kernels import main


def test_no_local_memory_and_at_most_ten_launches_a_layer():
    done = CliRunner().invoke(main, ["--target", "cuda-sm90", "--layers", "2"], catch_exceptions=False)
    rows = [line.split() for line in done.stdout.splitlines() if " sm_90 " in line]
    for part in ("151936x4096", "6144x4096", "24576x4096", "write_pages", "attention", "cos", "sin"):
        assert any(part in row[0] for row in rows)
    assert [row[0] for row in rows if row[5:7] != ["0", "0"]] == []  # local memory and spills
    for row in rows:  # a linear layer's first two kernels are GEMVs, and attention's third is the merge
        if re.fullmatch(r"linear\w+_kernel_[2-9]|attention\d*_kernel(_1)?", row[0]):
            assert row[-1] == "yes", row
    assert sum(row[-1] == "yes" for row in rows) >= 5 * 3 + 2
    assert int(re.search(r"at most (\d+) a layer", done.stdout)[1]) <= 10
