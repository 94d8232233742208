"""The machine code for every shipped chip, on Qwen3-8B's shapes and on other formats and head sizes."""

import re
import struct

import pytest
from click.testing import CliRunner

from benchmarks.gpu_kernels import main
from tests.backends.cuda import harness
from tests.backends.rocm.assembly import bare_barriers, barrier_count, instructions
from tests.backends.rocm.builds import PROFILES, backend, gated_linear
from tests.conformance.rotation import has_turn
from tests.conformance.specs import attention_op
from tests.dumps import passes_only_in
from tvm_stack.backends.rocm import toolchain as rocm_toolchain
from tvm_stack.backends.rocm.chips import chip_named
from tvm_stack.backends.rocm.usage import kernel_bodies, kernel_usage
from tvm_stack.ops import Norm

# From LLVM's guide to the AMDGPU back end: the chip, then xnack and sramecc as "any" where it has them.
ELF_FLAGS = {"gfx90a": 0x53F, "gfx942": 0x54C, "gfx1030": 0x36, "gfx1100": 0x41, "gfx1201": 0x4E}
MATRIX_INSTRUCTION = {
    "gfx90a": "v_mfma_f32_16x16x16{}",
    "gfx942": "v_mfma_f32_16x16x16_{}",
    "gfx1100": "v_wmma_f32_16x16x16_{}",
    "gfx1201": "v_wmma_f32_16x16x16_{}",
}
# A linear layer's first two kernels are GEMVs. Attention's first lists its work, and its last merges.
# In a model, its page write comes before those.
GEMV, GEMM = r"linear\w+_kernel(_1)?", r"linear\w+_kernel_[2-9]"
ATTENTION = r"attention_\d\w+_kernel_[12]|attention_kernel_[23]"
QUANTS = ["bf16", "q4", "q8"]
HEADS = [(64, "float16"), (256, "float16"), (256, "int8"), (128, "int8")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The whole family, which compiles on threads."""
    dump = tmp_path_factory.mktemp("qwen3") / "dump"
    arguments = ["--target", "rocm", "--layers", "1", "--dump", str(dump)]
    with passes_only_in():
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return dump, done.stdout


def in_turn(chip, cases):
    """Beside the model's own format and head, each chip gets a third of the others."""
    return [case for i, case in enumerate(cases) if has_turn(i, list(PROFILES).index(chip))]


def quants_of(chip):
    """A chip with no matrix unit always gets an integer format, for its dot products."""
    quants = in_turn(chip, QUANTS)
    return [*quants, "q4"] if chip not in MATRIX_INSTRUCTION and quants == ["bf16"] else quants


@pytest.fixture(scope="module", params=PROFILES)
def built(request, model, tmp_path_factory):
    """The chip, its two dumps, and {kernel: (usage, assembly)}."""
    chip, folder = request.param, tmp_path_factory.mktemp("kernels")
    specs = {f"linear_{quant}": ("linear", gated_linear(chip, quant)) for quant in quants_of(chip)}
    for dim, kv in in_turn(chip, HEADS):
        specs[f"attention_{dim}_{kv}"] = "attention", attention_op(32, 8, dim, kv, out_dtype="float16")
    harness.export(backend(chip), specs, folder)
    dumps, kernels = [folder, model[0] / f"rocm-{chip}"], {}
    for dump in dumps:
        text = (dump / "kernels.s").read_text()
        bodies = kernel_bodies(text)
        kernels |= {usage.name: (usage, bodies[usage.name]) for usage in kernel_usage(chip_named(chip), text)}
    return chip, dumps, kernels


def least_kernels(chip):
    return 30 + 3 * len(quants_of(chip) + in_turn(chip, HEADS))


def matching(kernels, pattern, least):
    found = {name: body for name, (_, body) in kernels.items() if re.fullmatch(pattern, name)}
    assert len(found) >= least
    return found


def test_code_objects_are_version_5_for_any_xnack_and_sramecc(built):
    chip, dumps, _ = built
    for dump in dumps:
        header = (dump / "kernels.hsaco").read_bytes()[:64]
        assert header[:4] == b"\x7fELF" and tuple(header[7:9]) == (64, 3)  # AMDHSA, and its version 5
        assert struct.unpack_from("<HH", header, 16) == (3, 224)  # a shared object, for AMDGPU
        assert struct.unpack_from("<I", header, 48)[0] == ELF_FLAGS[chip]


def test_no_kernel_has_scratch_or_spills(built):
    kernels = built[2]
    assert len(kernels) >= least_kernels(built[0])
    assert [name for name, (usage, _) in kernels.items() if usage.local_bytes or usage.spill_bytes] == []
    assert [name for name, (_, body) in kernels.items() if re.search(r"\b(scratch|flat)_", body)] == []


def test_every_barrier_waits_for_shared_memory(built):
    kernels = built[2]
    assert sum(barrier_count(body) for _, body in kernels.values()) >= least_kernels(built[0])
    assert [name for name, (_, body) in kernels.items() if bare_barriers(body)] == []


def test_gemms_and_attention_take_the_chips_matrix_or_dot_instructions(built):
    chip, _, kernels = built
    quants, heads = quants_of(chip), in_turn(chip, HEADS)
    if chip not in MATRIX_INSTRUCTION:
        least = 3 * max(1, len({"q4", "q8"}.intersection(quants)))
        assert all("v_dot4" in body for body in matching(kernels, r"linear_q[48]\w+", least).values())
        assert not any(usage.tensor_cores for usage, _ in kernels.values())
        return
    norms = harness.norm_kernels(kernels)
    gemms = matching(
        {name: x for name, x in kernels.items() if name not in norms}, GEMM, (5 + len(quants)) * 3
    )
    for name, body in (gemms | matching(kernels, ATTENTION, (1 + len(heads)) * 2)).items():
        assert MATRIX_INSTRUCTION[chip].format("bf16" if "bf16" in name else "f16") in body, name
        assert kernels[name][0].tensor_cores


def test_gemvs_load_16_bytes_at_a_time(built):
    """Narrower loads are for scales and the residual."""
    for name, body in matching(built[2], GEMV, (5 + len(quants_of(built[0]))) * 2).items():
        loads = [line.split()[0] for line in instructions(body) if line.startswith("global_load")]
        whole = sum(load.endswith(("dwordx4", "b128")) for load in loads)
        assert whole >= 4 and not any(
            load.endswith(("dwordx2", "dwordx3", "b64", "b96")) for load in loads
        ), name
        assert "_q" in name or len(loads) - whole <= 1, name


def test_floats_keep_subnormals_and_nan(built):
    for dump in built[1]:
        assembly, ir = (dump / "kernels.s").read_text(), (dump / "kernels.ll").read_text()
        assert set(re.findall(r"\.amdhsa_float_denorm_mode_(?:32|16_64) (\d)", assembly)) == {"3"}
        assert "v_cvt_pkrtz" not in assembly and "v_cvt_pk_rtz" not in assembly
        assert not re.search(r'\b(fast|nnan|ninf|reassoc|afn|arcp) |fp-math"="true"', ir)


def test_the_table_has_every_chip_with_pinned_workgroups(built, model):
    chip, dumps, kernels = built
    rows = {row[0]: row for line in model[1].splitlines() if (row := line.split())[1:2] == [chip]}
    for part in ("151936x4096", "6144x4096", "24576x4096", "attention", "cos", "sample"):
        assert any(part in name for name in rows)
    usage = kernels["attention_kernel_2"][0]
    assert rows[usage.name][2:7] == ["256", str(usage.registers), str(usage.shared_bytes), "0", "0"]
    sizes = re.findall(r'"amdgpu-flat-work-group-size"="(\d+),(\d+)"', (dumps[1] / "kernels.ll").read_text())
    assert set(sizes) == {(row[2], row[2]) for row in rows.values()}


@pytest.mark.parametrize("chip", ["gfx90a", "gfx1100", "gfx1201"])
def test_a_planted_bare_barrier_is_caught(chip, tmp_path, monkeypatch):
    lines = rocm_toolchain._INTRINSICS.read_text().splitlines()
    planted = tmp_path / "bare.ll"
    planted.write_text("\n".join(line for line in lines if not re.match(r"  fence|.*amdgcn\.s\.wait", line)))
    monkeypatch.setattr(rocm_toolchain, "_INTRINSICS", planted)
    harness.export(backend(chip), {"norm": ("norm", Norm(4096, 1e-6))}, tmp_path)
    body = kernel_bodies((tmp_path / "kernels.s").read_text())["norm_kernel"]
    assert len(bare_barriers(body)) == barrier_count(body) == 1


@pytest.mark.parametrize(
    ("wait", "bare"),
    [
        ("", True),
        ("s_waitcnt lgkmcnt(1)", True),
        ("s_waitcnt vmcnt(0)", True),
        ("s_wait_loadcnt_dscnt 0x1", True),
        ("s_cbranch_execz .LBB0_2\ns_waitcnt lgkmcnt(0)\n.LBB0_2:", True),
        ("s_waitcnt vmcnt(2) lgkmcnt(0)", False),
        ("s_wait_loadcnt_dscnt 0x100", False),
    ],
)
def test_the_check_follows_a_store_around_a_loop(wait, bare):
    body = f".LBB0_1:\n{wait}\ns_barrier\nds_write_b32 v0, v1\ns_cbranch_scc0 .LBB0_1\ns_endpgm"
    assert bool(bare_barriers(body)) == bare
