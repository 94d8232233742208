"""With longrope and dynamic scaling, each request gets what Transformers' `generate` gives it alone."""

import copy
import functools
import json

import msgspec
import numpy as np
import pytest
import torch

import tvm_stack
from tests.backends.vulkan import building, lavapipe
from tests.command_line import in_process
from tests.compiler.test_rope_scaling import DYNAMIC, LONGROPE, ORIGINAL, model_with
from tests.conformance.rotation import also
from tests.dumps import passes_only_in
from tests.emulator.builds import PROFILES
from tests.emulator.process import emulate, scratch
from tests.engine.together import complete_together
from tests.models import BEST_VARIANT, expected_logits, save
from tools.emulator import hip
from tvm_stack.artifact.reader import read_manifest

TEXT = np.random.default_rng(0).integers(3, 259, 50).tolist()
# The threshold is 32. The first answer stays within it, and the next two cross it.
PROMPTS = [TEXT[:size] for size in (18, 29, 32, 33, 50)]
GREEDY = {"temperature": 0, "max_tokens": 7, "ignore_eos": True}
# A GPU overlaps the steps of the first, and the others find their prefixes cached.
ROUNDS = [GREEDY, GREEDY | {"logprobs": 0}]
SOURCES = {
    "phi3": lambda: model_with(LONGROPE, 96, "phi3", **ORIGINAL),  # it computes its cache again
    "llama": lambda: model_with(LONGROPE | {"factor": 3.0}, 96),  # it keeps its cache
    "dynamic": lambda: model_with(DYNAMIC, 32),
}


def build(kind, folder, targets=BEST_VARIANT, **options):
    source, override = save(SOURCES[kind](), folder / "source"), DYNAMIC if kind == "dynamic" else None
    return tvm_stack.build(source, targets, "f32", output=folder / "out", rope_scaling=override, **options)


@functools.cache
def generated(kind):
    """For each prompt, the tokens and their logprobs. A copy serves each, since dynamic scaling has state."""
    model, found = SOURCES[kind](), []
    for prompt in PROMPTS:
        out = copy.deepcopy(model).generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=GREEDY["max_tokens"],
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(out.logits).log_softmax(1).max(1)
        found.append((best.indices.tolist(), best.values.numpy()))
    return found


def check(kind, rounds):
    for plain, scored, (tokens, logprobs) in zip(*rounds, generated(kind), strict=True):
        assert plain.token_ids == scored.token_ids == tokens
        np.testing.assert_allclose([each.logprob for each in scored.logprobs], logprobs, atol=1e-4)
        assert scored.cached_tokens >= 16


@pytest.mark.parametrize("kind", SOURCES)
def test_on_a_cpu(kind, tmp_path):
    artifact = build(kind, tmp_path)
    rounds = complete_together(artifact, "cpu", PROMPTS, ROUNDS, step_tokens=24, draft=str(artifact))
    check(kind, rounds)
    with tvm_stack.load(artifact) as model:
        for prompt, together in zip(PROMPTS, rounds[1], strict=True):
            assert model.complete(prompt, **ROUNDS[1]).logprobs == together.logprobs  # bit for bit
            expected = torch.from_numpy(expected_logits(SOURCES[kind](), prompt)).log_softmax(1)
            np.testing.assert_allclose(model.logprobs(prompt), expected, atol=1e-4)
    for tokens in (20, 60):  # it runs the self-test too
        assert in_process("verify", artifact, "--tokens", tokens).returncode == 0


def test_on_two_ranks(tmp_path):
    check("phi3", complete_together(build("phi3", tmp_path, tensor_parallel=2), "cpu", PROMPTS, ROUNDS))


@pytest.mark.parametrize("kind", ["phi3", *also("dynamic")])
def test_on_each_kind_of_gpu(kind, tmp_path):
    fields, profile = msgspec.to_builtins(PROFILES["cuda"]), tmp_path / "ptx-only.toml"
    profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    targets = [str(profile), PROFILES["rocm"].name, "vulkan-baseline"]
    with building.with_tools(), passes_only_in():
        artifact = build(kind, tmp_path, targets, dump=tmp_path / "dump")
    hip.register_dump(scratch(), tmp_path / "dump")
    assert all(library.step.replayable for library in read_manifest(artifact).libraries)
    run = functools.partial(complete_together, artifact, prompts=PROMPTS, rounds=ROUNDS, step_tokens=24)
    for device, gpu in PROFILES.items():
        check(kind, emulate(gpu, run, device))
    check(kind, lavapipe.on_lavapipe(run, "vulkan"))
