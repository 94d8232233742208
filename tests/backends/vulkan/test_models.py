"""Whole models on lavapipe, against Transformers."""

import re
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
import transformers

import tvm_stack
from tests.backends.cuda import harness
from tests.backends.vulkan import building, lavapipe, tools
from tests.conformance.rotation import every_case
from tests.dumps import passes_only_in
from tests.emulator import engine
from tests.mixed_batches import check_mixed_batches
from tests.models import REAL_MODEL, tvmstack
from tests.quick_builds import as_shipped
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.building.verify import default_text
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix

FAMILY = ["vulkan-matrix", "vulkan-dot", "vulkan-subgroup", "vulkan-baseline"]
NARROW = ["vulkan-lavapipe", "vulkan-arc-a", "vulkan-arc-b"]


@pytest.fixture(scope="module")
def built(llama, tmp_path_factory):
    """The tiny Llama with q8 weights and pages, for every variant. The folder `dump` is beside it."""
    folder = tmp_path_factory.mktemp("vulkan")
    with building.with_tools(), passes_only_in():
        return tvm_stack.build(
            llama[1], ["vulkan", *NARROW], kv="q8", output=folder / "artifact", dump=folder / "dump"
        )


@pytest.fixture(scope="module")
def exact(llama, tmp_path_factory):
    with building.with_tools():
        return tvm_stack.build(
            llama[1], "vulkan-baseline", "f32", output=tmp_path_factory.mktemp("f32") / "a"
        )


@pytest.mark.parametrize("variant", FAMILY + NARROW)
def test_a_variant_needs_what_it_states_and_reports_what_it_uses(built, variant):
    (library,) = (each for each in read_manifest(built).libraries if each.target == variant)
    dump = built.parent / "dump" / variant
    shaders = building.check_shaders(dump, library.requires)
    used = set().union(*map(building.features, shaders.values()))
    # No capability shows the first, and only variants use the second.
    unseen = {"subgroupSizeControl", "shaderIntegerDotProduct"} if library.requires.matrix_shape else set()
    assert set(library.requires.features) - used <= unseen
    assert {path.stem for path in dump.glob("shaders/*.comp")} == set(shaders)
    assert {k.name: (k.threads, k.shared_bytes, k.tensor_cores) for k in library.kernels} == {
        name: (building.threads(text), building.shared_bytes(text), "OpCooperativeMatrixMulAdd" in text)
        for name, text in shaders.items()
    }
    on_matrices = {re.match("[a-z]+", k.name)[0] for k in library.kernels if k.tensor_cores}
    assert on_matrices == ({"linear", "attention"} if library.requires.matrix_shape else set())


def test_inspect_shows_each_kernel_and_invents_no_figure(built):
    shown = tvmstack("inspect", built, "--kernels").stdout
    assert re.findall(r"Kernels of (\S+);", shown) == FAMILY + NARROW
    assert re.search(r"(?m)^linear\w+ +any +128 +unknown +[1-9]\d+ +unknown +unknown +unknown +yes$", shown)


@pytest.mark.parametrize(
    ("variant", "tolerance"), [("f32", 2e-5), ("vulkan-dot", 0.1), ("vulkan-lavapipe", 0.1)]
)
def test_mixed_batches_a_shared_prefix_and_wrong_guesses(llama, built, exact, variant, tolerance):
    artifact, device = (exact, "vulkan") if variant == "f32" else (built, variant)
    check_mixed_batches(
        llama[0], lambda *prompts: lavapipe.on_lavapipe(engine.answer, artifact, *prompts, device), tolerance
    )


def test_the_family_loads_the_best_variant_that_the_device_has_and_passes_its_self_test(built):
    done = tvmstack("verify", built, "--device", "vulkan", "--self-test", env=lavapipe.environment())
    assert done.returncode == 0 and "passes" in done.stdout and not tools.complaints(done.stderr)
    assert "Running vulkan-lavapipe" in done.stderr and "Passed over vulkan-matrix" in done.stderr


def test_the_real_model_at_f16_is_served_within_a_tenth_of_transformers(tmp_path):
    with building.with_tools(unrolled=True), as_shipped():
        folder = tvm_stack.build(REAL_MODEL, "vulkan-subgroup", "f16", output=tmp_path / "f16")
    count = 16 if every_case() else 9  # each takes lavapipe over a second
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(default_text()).input_ids[:count]
    command = [sys.executable, "-m", "tvm_stack", "serve", folder, "--device", "vulkan", "--port", "0"]
    command += ["--max-context", "128", "--max-batch", "1"]  # loading runs a step of each batch size
    environment = lavapipe.environment(optimize=True)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            log = [server.stderr.readline()]
            while not (url := re.search(r"http://\S+", log[-1])):
                assert log[-1], "".join(log)
                log.append(server.stderr.readline())
            with openai.OpenAI(base_url=url[0], api_key="none", max_retries=0) as client:
                options = {"max_tokens": 3, "temperature": 0, "echo": True, "logprobs": 0}
                reply = client.completions.create(model="any", prompt=ids, **options)
        finally:
            server.terminate()
        assert not tools.complaints("".join(log) + server.stderr.read())

    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    with torch.no_grad():
        whole = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0]
        expected = model(whole[None, :-1]).logits[0].log_softmax(-1)[range(count + 2), whole[1:]]
    gap = (torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]) - expected).abs().max()
    print(f"largest gap: {gap}")
    assert gap < 0.1


def test_the_gemm_as_shipped_matches_numpy(tmp_path):
    """The prompt above is too short for it. The matrix has that model's width."""
    backend, rng = building.backend(building.profile("vulkan-subgroup")), np.random.default_rng(0)
    function = backend.templates.kernel(Linear(Matrix(192, 576, FORMATS["f16"])))
    with building.with_tools(unrolled=True):
        library = harness.export_functions(backend, {"kernel": function}, tmp_path)
    x, weights = rng.standard_normal((40, 576), np.float32), np.float16(rng.normal(0, 0.04, (192, 576)))
    arguments = [x, weights, 0, np.full((40, 192), np.nan, np.float32)]
    result = lavapipe.on_lavapipe(lavapipe.run_kernel, backend.runtime(), library, arguments, optimize=True)
    np.testing.assert_allclose(result, x.astype(np.float64) @ weights.T, atol=3e-5)
