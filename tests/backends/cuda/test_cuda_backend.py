import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
import tvm_ffi
from msgspec.structs import replace

from tests.backends.cuda.harness import PROFILES, SHIPPED, TURING, backend, export, resources
from tests.conformance.specs import attention_op
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.cuda import nvrtc
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.errors import BuildError
from tvm_stack.formats import CHOICES, FORMATS
from tvm_stack.ops import Embed, Linear, Matrix, Norm, Quantize, formula
from tvm_stack.ops.formula import Formula, apply
from tvm_stack.runtime.cuda.driver import nvidia_file

CHIPS = (80, 86, 89, 90, 100, 120)
FIRST, SECOND = Formula("input", value=0), Formula("input", value=1)
GATED = apply("multiply", formula.silu(FIRST), SECOND)
NORM = {"norm": ("norm", Norm(576, 1e-5, weight=True))}


def cuobjdump(*args):
    return subprocess.run(
        [nvidia_file("bin/cuobjdump"), *args], check=True, capture_output=True, text=True
    ).stdout


def embedded_fatbin(library):
    data = library.read_bytes()
    tag = (6).to_bytes(8, "little") + b"fatbin"
    start = data.index(bytes.fromhex("50ed55ba01001000"), data.index(tag))  # the fatbin's magic and version
    return data[start : start + int.from_bytes(data[start - 8 : start], "little")]


def test_a_build_with_no_toolkit_embeds_cubins_and_ptx_and_no_source(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("c++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    script = (
        "from tvm_stack.runtime.loader import import_tvm; import_tvm();"
        "import sys, pathlib; from tests.backends.cuda.harness import SHIPPED, CudaBackend, export;"
        "from tvm_stack.ops import Norm;"
        "export(CudaBackend(SHIPPED), {'norm': ('norm', Norm(576, 1e-5))}, pathlib.Path(sys.argv[1]));"
        "print(pathlib.Path('/proc/self/maps').read_text())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        env={"PATH": str(tools)},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    loaded = {Path(path).parent for path in re.findall(r"/\S*/libnv(?:rtc|fatbin)\S*", done.stdout)}
    assert loaded == {nvidia_file("lib/libnvrtc.so.*").parent.resolve()}

    library, image = tmp_path / "library.so", tmp_path / "kernels.fatbin"
    image.write_bytes(embedded_fatbin(library))
    assert re.findall(r"sm_(\d+)\.cubin", cuobjdump("-lelf", image)) == list(map(str, CHIPS))
    assert re.findall(r"sm_(\d+)\.ptx", cuobjdump("-lptx", image)) == ["80"]
    assert image.read_bytes().count(b"\x7fELF") == len(CHIPS) and b".entry norm_kernel" in image.read_bytes()
    assert "__global__" in (tmp_path / "kernels.cu").read_text() and b"__global__" not in library.read_bytes()
    assert ".entry norm_kernel" in (tmp_path / "kernels.ptx").read_text()
    assert "registers" in (tmp_path / "ptxas-sm_90.log").read_text()


def test_requirements():
    requires = CudaBackend(SHIPPED).requirements
    assert (requires.device, requires.cubins, requires.ptx) == ("cuda", CHIPS, 80)
    assert CudaBackend(TURING).requirements.cubins == (75,)
    assert requires.cuda_version // 1000 == 13


@pytest.mark.parametrize(
    ("name", "chip"), [("cuda-orin", 87), *((f"cuda-sm{chip}", chip) for chip in CHIPS if chip != 90)]
)
def test_a_narrow_profile_is_the_wide_one_for_one_chip(name, chip):
    (profile,) = resolve_target(name)
    assert CudaBackend(profile).requirements.cubins == (chip,)
    own = {"cubins": (chip,), "ptx": chip, "max_step_tokens": 8192 if chip in (80, 100) else 2048}
    assert profile == replace(SHIPPED, name=name, description=profile.description, variants_skip=(), **own)


def test_ordinary_shapes_use_vector_loads_and_no_local_memory(tmp_path):
    specs = {
        **NORM,
        "write_pages": ("write_pages", attention_op(32, 8, 128, rotary_dim=128)),
        "attention_64": ("attention", attention_op(9, 3, 64)),
        "attention_128": ("attention", attention_op(32, 8, 128, "float32")),
        "attention_256": ("attention", attention_op(8, 4, 256)),
        "gated": ("linear", Linear(Matrix(24576, 4096, FORMATS["q4"], paired=True), activation=GATED)),
    }
    for name, form in CHOICES.items():
        specs[f"embed_{name}"] = "embed", Embed(Matrix(49153, 576, form))
        specs[f"linear_{name}"] = "linear", Linear(Matrix(960, 576, form), bias=True, residual=True)
    export(backend("ordinary"), specs, tmp_path)
    used = resources(tmp_path)
    assert {name.partition("_kernel")[0] for name in used} == set(specs)
    assert {name: kernel["local"] for name, kernel in used.items() if kernel["local"]} == {}
    for code in (tmp_path / "kernels.ptx").read_text().split(".entry ")[1:]:
        if re.match(r"linear|gated|norm|attention_\d+_kernel_", code):  # attention's first only lists work
            assert re.search(r"ld\.global(\.nc)?\.v4|cp\.async\.cg", code), code[:40]


def test_every_format_and_kv_type_compiles_for_turing(tmp_path):
    """It lacks instructions that all the other chips have, those for bf16 among them."""
    specs = {f"linear_{name}": ("linear", Linear(Matrix(96, 64, form))) for name, form in CHOICES.items()}
    for kv in ("float16", "int8"):
        specs |= {f"{op}_{kv}": (op, attention_op(4, 2, 64, kv)) for op in ("attention", "write_pages")}
    export(CudaBackend(*resolve_target("cuda-sm75")), specs, tmp_path)
    compiled = re.findall(
        r"function '(\w+?)_kernel\w*' for 'sm_75'", (tmp_path / "ptxas-sm_75.log").read_text()
    )
    assert set(compiled) == set(specs)


def test_awkward_shapes_compile_within_16_kib_of_shared_memory(tmp_path):
    relu = apply("maximum", formula.gelu(formula.gelu_tanh(FIRST)), 0.0)
    specs = {
        "norm": ("norm", Norm(4545, 1e-5, centered=True, weight=True, bias=True)),
        "write_pages": ("write_pages", attention_op(2, 2, 17, "float32", rotary_dim=6)),
        "wide": ("attention", attention_op(8, 1, 256, window=64)),
        "write_int8": ("write_pages", attention_op(4, 2, 64, "int8", rotary_dim=64)),
        "read_int8": ("attention", attention_op(4, 2, 64, "int8")),
        "narrow": ("attention", attention_op(14, 2, 10)),
        "gated": ("linear", Linear(Matrix(86, 4545, FORMATS["q4"], paired=True), activation=GATED)),
        "odd_f16": ("linear", Linear(Matrix(77, 172, FORMATS["f16"]), activation=relu)),
        "odd_bf16": ("embed", Embed(Matrix(77, 170, FORMATS["bf16"]))),
    }
    export(backend("small"), specs, tmp_path)
    assert 8192 < max(kernel["shared"] for kernel in resources(tmp_path).values()) <= 16384
    blocks = re.findall(r"\.maxntid (\d+)", (tmp_path / "kernels.ptx").read_text())
    assert max(map(int, blocks)) <= PROFILES["small"].max_threads_per_block


def test_ptx_alone_for_a_chip_without_a_cubin(tmp_path):
    image = tmp_path / "kernels.fatbin"
    image.write_bytes(
        embedded_fatbin(export(CudaBackend(replace(TURING, cubins=(86,), ptx=75)), NORM, tmp_path))
    )
    assert re.findall(r"sm_\d+\.\w+", cuobjdump("-lelf", image) + cuobjdump("-lptx", image)) == [
        "sm_86.cubin",
        "sm_75.ptx",
    ]


def test_tvm_does_not_compile_the_source_itself_where_its_cuda_runtime_has_loaded(tmp_path):
    factory, calls = "ffi.Module.create.cuda", []
    real = tvm.get_global_func(factory, allow_missing=True)
    tvm.register_global_func(factory, lambda *args: calls.append(args), override=True)
    try:
        assert embedded_fatbin(export(backend("ordinary"), NORM, tmp_path))
    finally:
        tvm.register_global_func(factory, real, override=True) if real else tvm_ffi.remove_global_func(
            factory
        )
    assert not calls and "TVM_COMPILE_FORCE_FALLBACK" not in os.environ


@pytest.mark.parametrize(
    ("missing", "package"),
    [("libnvrtc", "nvidia-cuda-nvrtc"), ("fatbin", "nvidia-nvfatbin"), ("cccl", "nvidia-cuda-cccl")],
)
def test_a_missing_package_is_named(monkeypatch, missing, package):
    monkeypatch.setattr(nvrtc, "nvidia_file", lambda name: None if missing in name else nvidia_file(name))
    with pytest.raises(BuildError, match=f"pip install '{package}==13"):
        CudaBackend(SHIPPED)


def test_a_compile_error_is_quoted():
    with pytest.raises(BuildError, match=r"sm_80.*nonsense"):
        nvrtc.Toolchain().compile("__global__ void kernel() { nonsense(); }", [80], 80)


def test_a_chip_that_nvrtc_lacks_is_refused():
    with pytest.raises(BuildError, match=r"sm_61.*80, 86"):
        CudaBackend(replace(SHIPPED, cubins=(61, 80)))


@pytest.mark.parametrize(
    ("change", "words"), [({"ptx": 75}, "tensor-core kernels on sm_75"), ({"subgroup_size": 64}, "is 32")]
)
def test_what_no_chip_of_the_profile_can_do_is_refused(change, words):
    with pytest.raises(BuildError, match=words):
        CudaBackend(replace(SHIPPED, **change))


def test_a_schedule_without_tensor_tiles_serves_only_the_portable_kernels(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(Path(SHIPPED.schedule).read_text().partition("[split]")[0].replace("loads = 4", ""))
    assert CudaBackend(replace(TURING, schedule=str(path))).templates.gpu.schedule.tensor is None
    with pytest.raises(BuildError, match=r"mine\.toml has no \[tensor\] table"):
        CudaBackend(replace(SHIPPED, schedule=str(path)))


def test_too_little_shared_memory_is_refused():
    templates = CudaBackend(replace(SHIPPED, shared_memory_bytes=2048)).templates
    with pytest.raises(BuildError, match="allows 2048 bytes of shared memory"):
        templates.kernel(attention_op(8, 1, 256))


def test_a_bad_schedule_is_refused(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(Path(SHIPPED.schedule).read_text().replace("depth = 32", "depth = 24"))
    with pytest.raises(BuildError, match=r"mine\.toml.*depth"):
        CudaBackend(replace(SHIPPED, schedule=str(path)))


def test_quantized_activations_are_refused():
    with pytest.raises(BuildError, match="take floats"):
        backend("ordinary").templates.kernel(Quantize(64))
