"""The library for sm_90a: its code, the chips that may load it, and a model served from packed weights."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import tvm_stack
from tests.autotune import planted
from tests.autotune.test_gpus import command
from tests.backends.cuda.harness import HOPPER, export
from tests.backends.cuda.test_cuda_backend import embedded_fatbin
from tests.conformance import on_cuda
from tests.conformance.specs import attention_op
from tests.conformance.targets import Gpu
from tests.conformance.test_matmul import GATED, random_matrix
from tests.conformance.test_tensor_matmul import random_inputs
from tests.conformance.test_warpgroups import MATRICES
from tests.emulator import engine, process
from tests.emulator.process import emulate
from tests.models import expected_logits, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.autotune.schedule_records import schedule_variants
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.compiler.functions import signature
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.kernels.gpu.hopper.tiling import choices
from tvm_stack.ops import Linear, Matrix
from tvm_stack.ops.narrow import narrowed
from tvm_stack.runtime.cuda import driver as cuda

QWEN3_8B = {"qkv": (6144, 4096), "output": (4096, 4096), "gate and up": (24576, 4096), "down": (4096, 12288)}


def with_variant(name):
    templates = CudaBackend(HOPPER).templates
    record = schedule_variants(Path(HOPPER.schedule), templates.schedule)[name]
    return templates.with_schedule(record.applied(templates.schedule))


def with_tiles(templates, wanted):
    own = templates.schedule.warpgroup
    own = replace(own, gemm=tuple(filter(wanted, own.gemm)))
    return templates.with_schedule(replace(templates.schedule, warpgroup=own))


def machine_code(backend, specs, folder):
    """Each kernel's opcodes. None may spill, or have its products serialized."""
    (image := folder / "kernels.fatbin").write_bytes(embedded_fatbin(export(backend, specs, folder)))
    tool = cuda.nvidia_file("bin/cuobjdump")
    text = subprocess.check_output([tool, "-sass", image], text=True, env={**os.environ, "PATH": tool.parent})
    kernels = {
        each.split()[0]: set(re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z]\w+)", each))
        for each in text.split("Function : ")[1:]
    }
    log = (folder / "ptxas-sm_90.log").read_text()
    assert "Performance Loss" not in log and "ignored" not in log
    assert log.count(" 0 bytes spill stores") == len(kernels)
    return kernels


def test_products_are_asynchronous_and_no_activation_is_read_as_a_constant(tmp_path):
    gated = Linear(Matrix(24576, 4096, FORMATS["q4"], paired=True), activation=GATED, x_dtype="float16")
    specs = {
        "gated": ("linear", gated),
        "residual": (
            "linear",
            Linear(Matrix(4096, 4096, FORMATS["q8"]), True, None, True, x_dtype="float16"),
        ),
        "attention": ("attention", attention_op(32, 8, 128, window=4096)),
    }
    opcodes, ptx = machine_code(CudaBackend(HOPPER), specs, tmp_path), (tmp_path / "kernels.ptx").read_text()
    assert "ld.global.nc" not in ptx
    kernels = {entry.partition("(")[0]: entry for entry in ptx.split(".entry ")[1:]}
    assert kernels.keys() == opcodes.keys()
    assert all("griddepcontrol.wait" in entry for entry in kernels.values())
    for name in kernels:
        if not name.startswith("attention") or name == "attention_kernel_1":
            product = "HMMA" if name.endswith("_kernel") else "HGMMA"  # the first has 8 tokens
            assert {product, "UTMALDG"} <= opcodes[name], name


def test_long_steps_on_fp8_weights_take_fp8_products(tmp_path):
    backend = CudaBackend(HOPPER)
    backend.templates = with_tiles(with_variant("fp8"), lambda tile: tile.tokens >= 128)
    matrix = Matrix(*QWEN3_8B["down"], FORMATS["fp8"])
    op = Linear(matrix, residual=True, x_dtype="float16", rounds_to="e4m3")
    kernels = machine_code(backend, {"down": ("linear", op)}, tmp_path).values()
    products = sorted(" ".join(each & {"QGMMA", "HGMMA"}) for each in kernels if "UTMALDG" in each)
    assert products == 3 * ["HGMMA"] + 3 * ["QGMMA"] and len(kernels) == 7  # the last rounds activations


@pytest.mark.parametrize("name", QWEN3_8B)
def test_prefill_fills_its_waves(name):
    """QKV's 48 tiles of rows fill 73% of a wave at 512 tokens, unless a variant adds a narrower tile.

    A first load times that size, and steps like it take their own variant.
    """
    matrix = Matrix(*QWEN3_8B[name], FORMATS["bf16"])

    def fullness(templates, tokens):
        tiling = [each for first, each in choices(templates.gpu, matrix) if first <= tokens][-1]
        assert tiling.tile.persistent
        return tiling.count(tokens) / (-(-tiling.count(tokens) // 132) * 132)

    for tokens in (512, 2048, 8192):
        assert fullness(with_variant("deep"), tokens) >= 0.9
        assert fullness(CudaBackend(HOPPER).templates, tokens) >= 0.96 or (name, tokens) == ("qkv", 512)


def test_the_narrow_tile_matches_numpy():
    """Its 13 octets of tokens are no whole number of the epilogue's batches."""
    rng, target, (matrix, options) = np.random.default_rng(0), Gpu("sm90"), MATRICES["q4"]
    op, templates = Linear(matrix, x_dtype="float16", **options), with_variant("deep")
    templates = with_tiles(templates, lambda tile: tile.tokens == 104)
    (packed, values), (x, extras) = random_matrix(target, matrix, rng), random_inputs(op, 230, rng)
    function = templates.kernel(op)
    arguments = [x, *packed, *extras, 0, signature(function)[-1].array_type(len(x))]
    result = on_cuda.run(HOPPER, on_cuda.build(on_cuda.backend(HOPPER), function), arguments, True)
    expected = op.epilogue(np.float64(x) @ narrowed(values, "float16").T, *extras)
    np.testing.assert_allclose(result, expected, atol=3e-5)


def test_an_fp8_model_passes_its_first_load_with_fp8_activations(tmp_path, monkeypatch):
    monkeypatch.delenv("TVMSTACK_AUTOTUNE")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    source = save(tiny_model(max_position_embeddings=48, **sizes, **heads), tmp_path / "source")
    variants = {"fp8": "warpgroup.fp8_tokens = 8\nfold.norm_tokens = 2"}  # both may follow one matmul
    profile = planted.profile_with(
        HOPPER.name, tmp_path, variants, max_step_tokens=16, max_head_rows=8, cubins=[]
    )
    built = tvm_stack.build(source, profile, "fp8", kv="fp8", variants="few", output=tmp_path / "built")
    manifest = read_manifest(built)
    assert manifest.model.kv_dtype == "e4m3" and not manifest.rounding.wider_pages
    environment = process.environment(HOPPER)
    done = command(environment, "fp8", "verify", built, "--self-test", "--device", "cuda")
    assert done.returncode == 0 and "Passed over" not in done.stderr, done.stderr
    (library,) = json.loads(command(environment, "", "inspect", built, "--json").stdout)["libraries"]
    (record,) = library["devices"].values()
    chosen = {name for name, variant in record["chosen"].items() if variant == "fp8"}
    assert chosen == {"matrix_fp8_128x64", "matrix_fp8_64x64", "matrix_fp8_128x64_gated"}


@pytest.mark.parametrize(("chip", "runs"), [(89, False), (90, True), (100, False), (120, False)])
def test_only_its_own_chip_loads_it(monkeypatch, chip, runs):
    monkeypatch.setattr(cuda, "capability", lambda index: chip)
    monkeypatch.setattr(cuda, "driver_version", lambda: 13000)
    assert (cuda.obstacle(CudaBackend(HOPPER).requirements, 0) is None) == runs


@pytest.mark.parametrize("change", [{"cubins": (90, 100)}, {"ptx": 80}, {"int8_dot": True}])
def test_a_profile_that_wgmma_cannot_serve_is_refused(change):
    with pytest.raises(BuildError, match="only sm_90 has"):
        CudaBackend(replace(HOPPER, **change))


def test_a_model_with_a_tied_head_gives_transformers_answers(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(**sizes, head_dim=64, tie_word_embeddings=True)
    artifact = tvm_stack.build(save(model, tmp_path / "source"), HOPPER.name, "f16", output=tmp_path / "out")
    rng = np.random.default_rng(0)
    first, tail, short, long = (rng.integers(4, 259, size).tolist() for size in (37, 5, 2, 75))
    completions, _, _ = emulate(HOPPER, engine.answer, artifact, first, [first[:34] + tail, short, long])
    for done in completions:
        logits = expected_logits(model, done.prompt_token_ids + done.token_ids[:-1])[-len(done.token_ids) :]
        expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
        for entry, row in zip(done.logprobs, expected, strict=True):
            np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=0.02)
    job = first, {"temperature": 0, "max_tokens": 4}
    ((done, _, calls),), _ = emulate(HOPPER, engine.serve, artifact, [[job]])
    assert calls["graph_launches"] == 3
    assert (
        done[0].token_ids == expected_logits(model, first + done[0].token_ids[:-1])[-4:].argmax(-1).tolist()
    )
