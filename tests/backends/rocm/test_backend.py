"""The ROCm backend's refusals, its linker, its maths, and what it leaves in a library."""

import importlib.util
import math
import re

import msgspec
import numpy as np
import pytest
import tvm
from msgspec.structs import replace
from tvm import tirx

from tests.backends.cuda import harness
from tests.backends.rocm.builds import PROFILES, backend
from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.backends.rocm import toolchain as rocm_toolchain
from tvm_stack.backends.rocm.backend import RocmBackend
from tvm_stack.backends.rocm.chips import chip_named
from tvm_stack.backends.rocm.linker import find_linker
from tvm_stack.backends.rocm.math import expand_math
from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Builder
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.ops import Norm

NORM = {"norm": ("norm", Norm(4096, 1e-6))}


def test_a_library_holds_the_code_object_and_no_text_and_builds_quietly(tmp_path, capfd):
    library = harness.export(RocmBackend(PROFILES["gfx90a"]), NORM, tmp_path).read_bytes()
    assert (tmp_path / "kernels.hsaco").read_bytes() in library
    assert b"amdgpu_kernel" not in library and b"s_endpgm" not in library
    assert capfd.readouterr().err == ""


def test_a_second_build_takes_its_own_chips_code_from_the_cache(tmp_path, monkeypatch):
    def build(chip):
        harness.export(backend(chip), NORM, tmp_path)
        return (tmp_path / "kernels.hsaco").read_bytes()

    first = [build(chip) for chip in ("gfx1100", "gfx1201")]
    monkeypatch.setattr(rocm_toolchain, "build_with", lambda *_: pytest.fail("compiled again"))
    assert build("gfx1100") == first[0] != first[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chip": "gfx803"}, "asks for gfx803.*Choose `chip` from .*gfx1100"),
        ({"chip": "gfx1170"}, "asks for gfx1170"),
        ({"subgroup_size": 64}, "`subgroup_size` of 64, and gfx1100's is 32"),
        ({"matrix_unit": "wmma12"}, '`matrix_unit` of wmma12, and gfx1100\'s is "wmma11"'),
        ({"shared_memory_bytes": 131072}, "`shared_memory_bytes` of 131072, and gfx1100's is 65536"),
        ({"max_threads_per_block": 2048}, "`max_threads_per_block` of 2048"),
    ],
)
def test_a_profile_that_its_chip_contradicts_is_refused(change, message):
    with pytest.raises(BuildError, match=message):
        RocmBackend(replace(PROFILES["gfx1100"], **change))


def test_a_missing_or_old_linker_is_named_before_any_work(tmp_path, monkeypatch):
    def install(name, version):
        (tmp_path / name).write_text(
            f"#!/bin/sh\necho 'Debian LLD {version} (compatible with GNU linkers)'\n"
        )
        (tmp_path / name).chmod(0o755)

    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=r"none was found\. Install it with `pip install ziglang`"):
        RocmBackend(PROFILES["gfx90a"])
    install("ld.lld", "14.0.6")
    with pytest.raises(BuildError, match=r"ld\.lld is LLD 14\.0\.6\. Install"):
        find_linker()
    install("ld.lld-19", "19.1.7")
    assert find_linker().command == (str(tmp_path / "ld.lld-19"),)


@pytest.mark.parametrize(
    ("name", "dtype"), [("tan", "float32"), ("asin", "float16"), ("exp", "float64"), ("erf", "float64")]
)
def test_an_op_that_needs_a_maths_library_is_refused(name, dtype, tmp_path):
    b = GpuBuilder(backend("gfx90a").templates.gpu)
    x, out = b.param("x", (64,), dtype), b.param("out", (64,), dtype)
    for _ in b.launch([1], 64):
        out[b.thread] = getattr(tirx, name)(x[b.thread])
    with pytest.raises(BuildError, match=rf"The op odd_kernel calls \S*{name}.*--target cpu"):
        harness.export_functions(backend("gfx90a"), {"odd": b.finish()}, tmp_path)


def on_cpu(function, *arrays):
    """The TIR that a GPU would get for an elementwise function."""
    b = Builder()
    *inputs, out = (b.param(f"x{i}", arrays[0].shape) for i in range(len(arrays) + 1))
    for i in b.loop(len(arrays[0])):
        out[i] = function(*(array[i] for array in inputs))
    expanded = expand_math(b.finish()).with_attr("global_symbol", "main")
    assert not re.search(r"(tanh|erf|pow)\(", expanded.script())
    result = tvm.runtime.tensor(np.zeros_like(arrays[0]))
    tirx.build(expanded, "llvm")(*map(tvm.runtime.tensor, arrays), result)
    return result.numpy()


@pytest.mark.parametrize(("name", "exact"), [("tanh", np.tanh), ("erf", np.vectorize(math.erf))])
def test_tanh_and_erf_are_accurate_at_every_size(name, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 5000), np.linspace(0, 10, 50000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(on_cpu(getattr(tirx, name), x), exact(x.astype(np.float64)), rtol=4e-7)


def test_pow_takes_negative_bases():
    bases, powers = [-7.5, -1, -0.3, 0, 0.3, 1, 7.5, 1e4, np.nan], [-3, -2, -0.5, 0, 0.5, 1, 2, 3, 4.25]
    x, y = (grid.ravel() for grid in np.meshgrid(np.float32(bases), np.float32(powers)))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(on_cpu(tirx.pow, x, y), x.astype(np.float64) ** y, rtol=3e-6)
    np.testing.assert_allclose(on_cpu(lambda x: tirx.pow(x, 3.0), x), x.astype(np.float64) ** 3, rtol=2e-7)


@pytest.mark.parametrize(
    ("chip", "threads", "registers", "shared", "waves"),
    [
        ("gfx90a", 256, 64, 0, 8 / 8),
        ("gfx90a", 256, 129, 0, 3 / 8),
        ("gfx942", 256, 64, 32768, 2 / 8),
        ("gfx1030", 128, 65, 0, 12 / 16),
        ("gfx1100", 128, 96, 0, 16 / 16),
        ("gfx1100", 128, 120, 0, 12 / 16),
        ("gfx1201", 256, 32, 65536, 4 / 16),
    ],
)
def test_occupancy_is_bound_by_registers_and_lds(chip, threads, registers, shared, waves):
    assert chip_named(chip).occupancy(threads, registers, shared) == waves


def test_a_manifest_names_a_chip_by_number_or_by_name():
    for chip in (80, "gfx90a"):
        usage = KernelUsage("norm", chip, 256, 40, 0, 0, 0, False, 1.0)
        assert msgspec.json.decode(msgspec.json.encode(usage), type=KernelUsage) == usage
