"""A tiny Gemma 3 far past its window, in pools that cannot hold its sequence, against Transformers."""

import bisect
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import pytest

import tvm_stack
from tests.backends.cuda.harness import PTX_ONLY
from tests.emulator import engine
from tests.emulator.process import emulate
from tests.models import BEST_VARIANT, expected_logits, run_interleaved, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError, RequestError
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.memory import plan_memory
from tvm_stack.selftest.run import self_test

PROFILE = msgspec.structs.replace(PTX_ONLY, max_step_tokens=16, max_head_rows=4)
TEXT = np.random.default_rng(0).integers(3, 259, 200).tolist()
SAMPLED = {"temperature": 1.5, "seed": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its groups of layers are interleaved."""
    folder, kinds = tmp_path_factory.mktemp("windows"), ["sliding_attention", "full_attention"]
    model = tiny_model("gemma3_text", num_hidden_layers=3, layer_types=[*kinds, kinds[0]], sliding_window=11)
    profile, fields = folder / "one-chip.toml", msgspec.to_builtins(PROFILE)
    profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    targets = [BEST_VARIANT, str(profile)]
    return model, tvm_stack.build(save(model, folder / "model"), targets, "f32", output=folder / "out")


def tightest(artifact, device, context, batch):
    """The settings with the least memory that loads."""
    manifest = read_manifest(artifact)
    loads = [(manifest.model, lib) for lib in manifest.libraries if lib.requires.device == device]

    def fits(memory):
        try:
            return bool(plan_memory(loads, 10**9, memory, context, batch))
        except DeviceError:
            return False

    return {
        "memory": bisect.bisect(range(10**9), False, key=fits),
        "max_context": context,
        "max_batch": batch,
    }


def assert_like_transformers(model, done):
    logits = expected_logits(model, done.prompt_token_ids + done.token_ids[:-1])[-len(done.token_ids) :]
    if done.logprobs is None:
        assert done.token_ids == logits.argmax(axis=1).tolist()
        return
    expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(logits)), done.token_ids]
    np.testing.assert_allclose([entry.logprob for entry in done.logprobs], expected, atol=1e-4)


def test_on_cpu_the_smallest_pool_gives_the_bits_of_a_large_one(gemma):
    source, artifact = gemma
    prompts, options = [TEXT[:150], TEXT[:70], TEXT[90:99]], {"max_tokens": 100, "logprobs": 0, **SAMPLED}
    with tvm_stack.load(artifact, "cpu") as model:
        roomy = [model.complete(prompt, **options) for prompt in prompts]
    tight = tightest(artifact, "cpu", 256, 3)
    with tvm_stack.load(artifact, "cpu", **tight) as model, ThreadPoolExecutor(3) as threads:
        assert (
            "256 tokens of KV in 1 layer with full attention, 48 tokens of KV in 2 layers with a window of 11"
        ) in model.runner.summary
        assert "room for 1 sequence of" in model.runner.summary
        assert [pool.shape[0] for pool in model.runner._pools] == [3, 16, 3]
        assert self_test(model, artifact, read_manifest(artifact)).passed
        for pool in model.runner._pools:
            pool.copyfrom(np.full(pool.shape, np.nan, np.float32))
        model._engine.scheduler.pools.groups[0].clear_cache()
        done = list(threads.map(functools.partial(model.complete, **options), prompts))
        first = model.complete(TEXT[50:], **{**options, "max_tokens": 20})
        turn = model.complete(TEXT[50:] + first.token_ids + TEXT[:9], **{**options, "max_tokens": 20})
    assert [each.logprobs for each in done] == [each.logprobs for each in roomy]
    assert turn.cached_tokens == 160
    for each in (*done, turn):
        assert_like_transformers(source, each)


def test_one_table_serves_every_group_and_a_bad_table_reaches_no_kernel(gemma):
    source, artifact = gemma
    with tvm_stack.load(artifact, "cpu") as model:
        texts = [TEXT[:90], TEXT[90:130]]
        for text, logits in zip(
            texts, run_interleaved(model.runner, texts, [(60, 1), (30, 39)]), strict=True
        ):
            np.testing.assert_allclose(logits, expected_logits(source, text), atol=1e-4)
    zero = np.zeros(1, np.int32)
    with tvm_stack.load(artifact, "cpu", **tightest(artifact, "cpu", 256, 1)) as model:
        batch = Batch(zero, zero, zero, np.int32([[3]]), zero)
        for bad in (batch, replace(batch, tables=np.int32([[[0]], [[3]]]))):
            with pytest.raises(RequestError, match="page 3 is out of range: it must be from 0 to 2"):
                model.runner.submit(bad)
        with pytest.raises(RequestError, match=r"shape \(1, 1, 2\), and must be .* each of the 2 groups"):
            model.runner.submit(replace(batch, tables=np.int32([[[0, 0]]])))


def test_on_a_gpu_through_padded_graphs_and_overlapped_steps(gemma):
    source, artifact = gemma
    greedy = {"temperature": 0, "max_tokens": 8}
    crowd = [(TEXT[i : i + 2], {**greedy, "max_tokens": 3}) for i in range(3)]  # padded to four
    rounds = [crowd, [(TEXT[:75], greedy)], [(TEXT[50:110], {**SAMPLED, "max_tokens": 7, "logprobs": 0})]]
    serve = functools.partial(engine.serve, **tightest(artifact, "cuda", 96, 4))
    results, facts = emulate(PROFILE, serve, artifact, rounds)
    for done, _, calls in results:
        assert calls["graph_launches"] > 0
        for each in done:
            assert_like_transformers(source, each)
    plan = facts["plan"]
    assert (plan.groups[0].pages, plan.group(11).pages, facts["stats"].pages_used) == (6, 3, 0)
    constants = facts["allocated"] - plan.weight_bytes - plan.scratch_bytes - plan.kv_bytes
    assert constants == 2 * 4 * 6  # RoPE's frequencies, which are part of the library
