"""The tools that a Vulkan build needs, its refusals, and what real drivers need of its SPIR-V."""

import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from tvm import tirx

import tvm_stack
from tests.backends.cuda import harness
from tests.backends.vulkan import building, lavapipe, tools
from tvm_stack.backends.vulkan.glslang import Glslang
from tvm_stack.building.options import build_options
from tvm_stack.building.targets import make_backends
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.ops import Linear, Matrix, Norm

BASELINE, SUBGROUP, MATRIX = (building.profile(f"vulkan-{x}") for x in ("baseline", "subgroup", "matrix"))
# As Debian 12's answers. It has only the older name.
OLD_GLSLANG = f"""#!/bin/sh
[ "$1" = --version ] && echo "Glslang Version: 11:12.0.0" && exit
for source; do :; done
if grep -q GL_KHR_cooperative_matrix "$source"; then
    echo "ERROR: $source:11: '#extension' : extension not supported: GL_KHR_cooperative_matrix"; exit 2
fi
exec {tools.PREFIX}/bin/glslang "$@"
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """PATH keeps the C++ compiler. Returns a function that puts a script there as glslangValidator."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("c++", "as", "ld", "grep"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("VULKAN_SDK", str(tools.PREFIX))

    def write(script):
        (folder / "glslangValidator").write_text(script)
        (folder / "glslangValidator").chmod(0o755)

    return write


def backends(*targets):
    options = build_options(targets, "q8", None, None)
    return [profile.name for profile in make_backends(options.profiles, options.optional)]


def test_without_glslang_the_build_stops_at_once_and_gives_the_command(llama, install, tmp_path, capsys):
    with pytest.raises(BuildError, match=r"needs glslang.*apt-get install glslang-tools"):
        tvm_stack.build(llama[1], "vulkan", output=tmp_path / "artifact", progress=True)
    assert "Importing" not in capsys.readouterr().err


def test_an_old_glslang_costs_the_family_one_variant_and_fails_that_one_by_name(install):
    install(OLD_GLSLANG)
    with pytest.warns(UserWarning, match=r"vulkan-matrix is left out. glslang 12.0.0 .*conda install"):
        assert backends("vulkan") == ["vulkan-dot", "vulkan-subgroup", "vulkan-baseline"]
    with pytest.raises(BuildError, match=r"too old for vulkan-matrix: .*GL_KHR_cooperative_matrix"):
        backends("vulkan", "vulkan-matrix")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("#!/bin/sh\necho 'no libSPIRV.so' >&2; exit 127", "does not run: no libSPIRV.so"),
        ('#!/bin/sh\n[ "$1" = --version ] || exit 139', "ended with status 139"),
        (OLD_GLSLANG.replace("GL_KHR_cooperative_matrix", "GL_EXT_spirv"), "too old for vulkan-matrix"),
    ],
    ids=["broken", "crashing", "ancient"],
)
def test_a_glslang_that_compiles_no_variant_is_an_error(install, script, message):
    install(script.replace("12.0.0", "10.0.0"))
    with pytest.raises(BuildError, match=message):
        backends("cpu", "vulkan")


def test_a_shader_is_compiled_once_for_each_glslang(install, tmp_path):
    calls, sources = tmp_path / "calls", {"empty": "#version 460\nvoid main() {}\n"}
    results = []
    for version in ("1.0", "1.0", "2.0"):
        install(OLD_GLSLANG.replace("12.0.0", version).replace("for source", f"echo >> {calls}; for source"))
        results.append((Glslang().compile(sources)["empty"][:4], len(calls.read_text())))
    assert results == [(b"\x03\x02\x23\x07", count) for count in (1, 1, 2)]


def export(profile, function, folder):
    backend = building.backend(profile)
    with building.with_tools(unrolled=True):
        library = harness.export_functions(backend, {"kernel": function}, folder)
    return backend.runtime(), library, building.check_shaders(folder, backend.requirements)


def kernel(profile, body, inputs=1, dtype="float32"):
    """out[i] = body(x[i] of each input), on 128 threads."""
    b = GpuBuilder(building.backend(profile).templates.gpu)
    arrays = [b.param(f"x{i}", (128,), dtype) for i in range(inputs + 1)]
    for _ in b.launch([1], 128):
        arrays[-1][b.thread] = body(b, *(array[b.thread] for array in arrays[:-1]))
    return b.finish()


@pytest.mark.parametrize("inputs", [13, 14])
def test_as_many_arguments_as_can_be_pushed_and_one_more(tmp_path, inputs):
    function = kernel(BASELINE, lambda _, *xs: sum(x * (i + 1) for i, x in enumerate(xs)), inputs, "int32")
    runtime, library, _ = export(BASELINE, function, tmp_path)
    xs = np.random.default_rng(0).integers(-1000, 1000, (inputs + 1, 128), np.int32)
    result = lavapipe.on_lavapipe(lavapipe.run_kernel, runtime, library, list(xs))
    np.testing.assert_array_equal(result, np.arange(1, inputs + 1) @ xs[:-1])


@pytest.mark.parametrize(
    ("body", "dtype", "what"),
    [
        (lambda _, x: x + x, "float64", "the type float64"),
        (lambda _, x: tirx.asinh(x), "float32", "the function asinh"),
        (lambda _, x: x * tirx.const(2**40, "int64"), "int64", "the 64-bit integer 1099511627776"),
    ],
)
def test_what_glsl_lacks_is_named(tmp_path, body, dtype, what):
    with pytest.raises(BuildError, match=f"The kernel kernel_kernel uses {what}, .*--target cpu"):
        export(BASELINE, kernel(BASELINE, body, dtype=dtype), tmp_path)


def test_a_block_smaller_than_a_subgroup_may_be_is_refused(tmp_path):
    profile = replace(SUBGROUP, max_threads_per_block=32)
    with pytest.raises(BuildError, match="blocks of 32 threads, and needs whole subgroups"):
        export(profile, building.backend(profile).templates.kernel(Norm(576, 1e-5)), tmp_path)


@pytest.mark.parametrize("profile", [BASELINE, MATRIX], ids=lambda profile: profile.name)
def test_what_lavapipe_would_forgive(tmp_path, profile):
    templates, matrix = building.backend(profile).templates, Matrix(256, 4096, FORMATS["q4"])
    function = templates.kernel(Linear(matrix, x_dtype=templates.input_dtype(matrix)))
    for text in export(profile, function, tmp_path)[2].values():
        assert "SignedZeroInfNanPreserve 32" in text and re.search(r"OpLoopMerge .* Unroll", text)
        on_f16 = {mode in text for mode in ("SignedZeroInfNanPreserve 16", "RoundingModeRTE 16")}
        assert on_f16 == {"OpCooperativeMatrixMulAdd" in text}
        exact = set(re.findall(r"OpDecorate (%\d+) NoContraction", text))
        differences = set(re.findall(r"(%\d+) = OpFSub", text))
        assert differences and differences <= exact
        assert not set(re.findall(r"(%\d+) = OpFAdd", text)) & exact  # sums may still be fused
        # Weights and activations come 16 bytes at a time, and only the scales in twos.
        assert set(re.findall(r"OpLoad .* Aligned\S* (\d+)", text)) == {"16", "2"}
        assert ("BuiltIn SubgroupId" in text) == (profile is MATRIX) != ("BuiltIn LocalInvocationId" in text)
