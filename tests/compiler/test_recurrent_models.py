"""Models with recurrent layers, in their published classes, beside Transformers' `generate` and its cache."""

import functools
import json

import msgspec
import numpy as np
import pytest
import torch

import tvm_stack
from benchmarks.tiny_models import VOCABULARY, save_tiny, tiny_config, tiny_model
from tests.backends.cuda.harness import PTX_ONLY
from tests.backends.vulkan import building, lavapipe
from tests.command_line import in_process
from tests.compiler.comparing import assert_close, compare_graph, fused_graph, open_source
from tests.conformance.rotation import also, has_turn
from tests.dumps import passes_only_in
from tests.emulator import engine, selftest
from tests.emulator.builds import PROFILES
from tests.emulator.process import emulate, scratch
from tests.engine.fakes import always_guess
from tests.engine.together import complete_together
from tests.mixed_batches import check_mixed_batches
from tests.models import BEST_VARIANT, expected_logits, run_interleaved
from tests.quick_loads import as_users_load
from tools.emulator import hip
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import BuildError, DeviceError, RequestError
from tvm_stack.ir.calls import module_calls
from tvm_stack.kernels.slots import SlotParams
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.ops import CausalConv, DeltaRule
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.memory import byte_size, plan_memory

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXTS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 70))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a model, and its checkpoint in bf16."""

    @functools.cache
    def save(kind):
        config = tiny_config(kind)
        config.get_text_config().max_position_embeddings = 128
        model = tiny_model(config).bfloat16()
        folder = save_tiny(model, tmp_path_factory.mktemp(kind))
        # Buffers such as RoPE's frequencies are not stored, and so are not rounded.
        exact = tiny_model(config)
        exact.load_state_dict({name: x.float() for name, x in model.state_dict().items()}, assign=True)
        return exact, folder

    return save


@pytest.fixture(scope="module")
def built(published, tmp_path_factory):
    @functools.cache
    def build(kind):
        return tvm_stack.build(
            published(kind)[1], BEST_VARIANT, "f32", output=tmp_path_factory.mktemp(kind) / "a"
        )

    return build


def generated(model, prompt, count):
    with torch.no_grad():
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
        ids = torch.tensor([prompt])
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "kind", ["qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "mamba", *also("kimi_linear")]
)
def test_it_matches_in_chunked_prefill_in_decode_and_on_a_cache_hit(published, built, kind):
    model, prompt = published(kind)[0], TEXTS[0, :41].tolist()
    with tvm_stack.load(built(kind)) as loaded:
        mixed = run_interleaved(loaded.runner, TEXTS, [(50, 0), (1, 5), (0, 1), (1, 1), (18, 63)])
        decoded = run_interleaved(loaded.runner, TEXTS, [(1, 1)] * 70)
        first, again = (loaded.complete(prompt, max_tokens=12, logprobs=1, **GREEDY) for _ in range(2))
        turn = loaded.complete([*prompt, *first.token_ids, 7, 8], max_tokens=4, **GREEDY)
    for text, logits, other in zip(TEXTS, mixed, decoded, strict=True):
        assert_close(logits, expected_logits(model, text))
        np.testing.assert_array_equal(other, logits)
    assert [done.cached_tokens for done in (first, again, turn)] == [0, 32, 48]
    assert again.logprobs == first.logprobs
    assert first.token_ids == generated(model, prompt, 12)
    assert turn.token_ids == generated(model, turn.prompt_token_ids, 4)


def test_a_decay_for_each_channel(published):
    model, folder = published("kimi_linear")
    graph = compare_graph(open_source(folder), model, 20)
    assert {call.op.per_channel for call in module_calls(graph) if isinstance(call.op, DeltaRule)} == {True}


def test_a_scan_reads_its_heads_where_the_convolution_left_them(published):
    ops = [call.op for call in module_calls(fused_graph(open_source(published("qwen3_5")[1])))]
    conv, rule = (next(op for op in ops if isinstance(op, kind)) for kind in (CausalConv, DeltaRule))
    assert {rule.q.width, rule.k.width, rule.v.width} == {conv.channels}


@pytest.mark.parametrize("draft", ["ngram", "qwen3_5", "mamba"])
def test_speculation_changes_no_bit(built, monkeypatch, draft):
    always_guess(monkeypatch)
    prompts, rounds = (
        [TEXTS[0, :9].tolist() * 3, TEXTS[1, :30].tolist()],
        [{"max_tokens": 40, "logprobs": 2, **GREEDY}],
    )
    (plain,) = complete_together(built("qwen3_5"), "cpu", prompts, rounds, draft="none")
    (guessed,) = complete_together(
        built("qwen3_5"), "cpu", prompts, rounds, draft=draft if draft == "ngram" else built(draft)
    )
    assert [done.logprobs for done in guessed] == [done.logprobs for done in plain]


@pytest.mark.parametrize("kind", ["qwen3_5", "mamba"])
def test_the_memory_plan_holds_its_slots_or_says_what_they_need(built, kind):
    manifest = read_manifest(built(kind))
    loads, slot = (
        [(manifest.model, manifest.libraries[0])],
        sum(map(byte_size, manifest.libraries[0].slot_pools)),
    )
    planned = 0
    for limit in np.geomspace(1e5, 1e10, 60).astype(int).tolist():
        try:
            plan = plan_memory(loads, 10**11, limit, 64, None)
        except DeviceError as error:
            assert not planned and "recurrent state" in str(error)
            continue
        planned += 1
        assert plan.slots.pages >= 2 and plan.slot_bytes == plan.slots.pages * slot
        assert plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes + plan.slot_bytes <= limit
    assert 0 < planned < 60
    assert "of state a sequence" in in_process("inspect", built(kind)).stdout


@pytest.mark.parametrize(
    ("sequences", "sources", "slots", "problem"),
    [
        ([0, 1, 0], [], [], "side by side"),
        ([0, 0, 1], [-1, -1], [0, 0, 10**6], "slot 1000000 is out of range"),
        ([0, 0, 1], [-2, -1], [0, 0, 1], "source slot -2 is out of range"),
        ([0, 0, 1], [-1], [0, 0, 1], "a source for each sequence"),
    ],
)
def test_a_step_that_would_leave_its_pool_is_refused(built, sequences, sources, slots, problem):
    zeros, table = np.zeros(3, np.int32), np.int32([[0], [1]])
    batch = Batch(
        zeros, zeros, np.int32(sequences), table, zeros[:0], zeros[:0], np.int32(sources), np.int32(slots)
    )
    with tvm_stack.load(built("mamba")) as loaded, pytest.raises(RequestError, match=problem):
        loaded.runner.submit(batch)


def test_ranks_are_refused_by_name(published, tmp_path):
    with pytest.raises(
        BuildError, match=r"recurrent layers \(causal_conv\), which cannot be split among ranks"
    ):
        tvm_stack.build(published("lfm2")[1], BEST_VARIANT, tensor_parallel=2, output=tmp_path / "a")


def test_a_first_load_checks_and_times_the_recurrent_kernels(published, tmp_path):
    with as_users_load():
        artifact = tvm_stack.build(published("mamba2")[1], BEST_VARIANT, "q8", output=tmp_path / "a")
        with tvm_stack.load(artifact) as loaded:
            selection = loaded.runner.choice.selection
    manifest = read_manifest(artifact)
    catalog = read_catalog(artifact, manifest, manifest.libraries[0])
    recurrent = [name for name in catalog if name.startswith(("causal_conv", "selective_scan"))]
    assert len(recurrent) == 2 and all(len(catalog[name].variants) > 1 for name in recurrent)
    assert not selection.rejected and set(recurrent) <= selection.variants.keys()
    assert selftest.run(artifact, "cpu").passed


def test_the_self_test_names_a_kernel_that_leaves_no_state(published, tmp_path, monkeypatch):
    monkeypatch.setattr(SlotParams, "stays", lambda self, run, token, slot: token < 0)
    artifact = tvm_stack.build(published("lfm2")[1], BEST_VARIANT, "f32", output=tmp_path / "a")
    assert "the kernel causal_conv disagrees" in selftest.run(artifact, "cpu").problem


_GPU_CASES = [(kind, device) for kind in ("qwen3_5", "mamba") for device in ("cuda", "rocm", "vulkan")]


@pytest.mark.parametrize(
    ("kind", "device"), [case for i, case in enumerate(_GPU_CASES) if has_turn(i // 3, i % 3)]
)
def test_on_a_gpu_with_graphs_wrong_guesses_and_a_cache_hit(published, tmp_path, kind, device):
    (model, folder), profile = published(kind), tmp_path / "ptx-only.toml"
    profile.write_text(
        "".join(f"{key} = {json.dumps(x)}\n" for key, x in msgspec.to_builtins(PTX_ONLY).items())
    )
    target = {"cuda": str(profile), "rocm": PROFILES["rocm"].name, "vulkan": "vulkan-baseline"}[device]
    with building.with_tools(), passes_only_in():
        artifact = tvm_stack.build(folder, target, "f32", output=tmp_path / "a", dump=tmp_path / "dump")
    if device == "rocm":
        hip.register_dump(scratch(), tmp_path / "dump")
    on_device = lavapipe.on_lavapipe if device == "vulkan" else functools.partial(emulate, PROFILES[device])
    check_mixed_batches(
        model, lambda *texts: on_device(engine.answer, artifact, *texts, device), 1e-4, cached=16
    )
    assert on_device(selftest.run, artifact, device).passed

    # Five sequences are padded to a graph for eight, and each step is sent before the last one is read.
    prompts = [TEXTS[0, i : 2 * i + 13].tolist() for i in range(5)]
    (done,) = on_device(complete_together, artifact, device, prompts, [{"max_tokens": 5, **GREEDY}])
    answers = {tuple(prompt): generated(model, prompt, 9) for prompt in prompts}
    assert [each.token_ids for each in done] == [answer[:5] for answer in answers.values()]
    done, overlapped, stats = on_device(engine.guessed, artifact, device, answers)
    assert done == list(answers.values()) and overlapped and 5 < stats.accepted_tokens < stats.drafted_tokens
