"""CUDA source for Hopper's instructions. A product names each of its sums, so each width has its own text."""

import re
from pathlib import Path

_INTRINSICS = Path(__file__).with_name("hopper.cuh")
_PRODUCT = re.compile(r"tvmstack_wgmma_(b?f16|e4m3)_(\d+)(_transposed)?\b")


def with_intrinsics(source: str) -> str:
    products = (_product(kind, int(n), flag) for kind, n, flag in sorted(set(_PRODUCT.findall(source))))
    # The swizzle is a function of the address, and repeats every 1,024 bytes.
    aligned = source.replace("extern __shared__ __align__(64)", "extern __shared__ __align__(1024)")
    return _INTRINSICS.read_text() + "".join(products) + aligned


def _product(kind: str, width: int, transposed: str) -> str:
    count = width // 2
    depth, flag = (32, "") if kind == "e4m3" else (16, f", {int(bool(transposed))}")  # FP8 has no transpose
    sums, left = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + 4)))
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    inputs = ", ".join(f'"r"(left[{i}])' for i in range(4))
    return f"""
TVMSTACK void tvmstack_wgmma_{kind}_{width}{transposed}(
    float* sums, const unsigned* left, unsigned long long right, int adds) {{
  asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{count + 5}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{kind}.{kind} "
               "{{{sums}}}, {{{left}}}, %{count + 4}, adds, 1, 1{flag};}}"
               : {outputs} : {inputs}, "l"(right), "r"(adds) : "memory");
}}
"""
