"""A tiny transformer, built for CUDA and served by the real engine, against Transformers."""

import functools
import json
import shutil

import msgspec
import numpy as np
import pytest

import tvm_stack
from tests.artifact.copies import edit_manifest
from tests.backends.cuda.harness import PTX_ONLY
from tests.conformance.rotation import also
from tests.dumps import passes_only_in
from tests.emulator import engine, several
from tests.emulator.process import emulate, scratch
from tests.mixed_batches import check_mixed_batches
from tests.models import expected_logits
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.engine.options import resolve
from tvm_stack.engine.sampling.sampler import Sampler
from tvm_stack.runtime.memory import plan_memory

# So few rows that a batch of six takes two calls of the head.
PROFILE = msgspec.structs.replace(PTX_ONLY, max_head_rows=4)
SAMPLED = [
    {"temperature": 0},
    {"temperature": 1, "seed": 1},
    {"temperature": 2, "seed": 2, "top_k": 20, "top_p": 0.8},
    {"temperature": 1, "seed": 3, "min_p": 0.3},
    {"temperature": 0},
]


@pytest.fixture(scope="module")
def built(llama, tmp_path_factory):
    @functools.cache
    def build(kv=None):
        folder, fields = tmp_path_factory.mktemp("cuda"), msgspec.to_builtins(PROFILE)
        profile = folder / "one-chip.toml"
        profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
        return tvm_stack.build(llama[1], str(profile), "f32", kv=kv, output=folder / "artifact")

    return lambda kv=None: build(kv)


def serve(artifact, rounds, **settings):
    return emulate(PROFILE, functools.partial(engine.serve, **settings), artifact, rounds)


def prompts(*sizes):
    rng = np.random.default_rng(1)
    return [rng.integers(4, 259, size).tolist() for size in sizes]


def expected_tokens(model, prompt, options):
    """Transformers' logits through the host's sampler."""
    sampler, tokens = Sampler(resolve(options, {}), slice(None)), list(prompt)
    for _ in range(options["max_tokens"]):
        tokens.append(sampler.sample(expected_logits(model, tokens)[-1]))
    return tokens[len(prompt) :]


# With q8 pages, Vulkan takes this test, and CUDA its self-test.
@pytest.mark.parametrize(("kv", "tolerance"), [(None, 2e-5), *also(("q8", 0.05))])
def test_mixed_batches_a_shared_prefix_and_wrong_guesses(llama, built, kv, tolerance):
    check_mixed_batches(llama[0], functools.partial(emulate, PROFILE, engine.answer, built(kv)), tolerance)


@pytest.mark.parametrize("variant", ["graphs", "plain queue", "host sampling"])
def test_sampled_tokens_are_the_hosts_and_a_step_is_one_upload_and_one_graph(llama, built, variant):
    # The batch shrinks from five to one, so steps are padded, and rows of the block table move.
    lengths = [3, 7, 4, 6, 5]
    jobs = [
        (prompt, {**options, "max_tokens": length})
        for prompt, options, length in zip(prompts(2, 14, 3, 13, 2), SAMPLED, lengths, strict=True)
    ]
    ((done, steps, calls),), facts = serve(built(), [jobs], variant=variant)
    assert [each.token_ids for each in done] == [expected_tokens(llama[0], *job) for job in jobs]
    assert [len(tokens) for tokens in steps] == [34, 5, 5, 4, 3, 2, 1]
    assert calls["download_bytes"] == 4 * sum(lengths) * (259 if variant == "host sampling" else 1)
    assert calls["graph_launches"] == (6 if variant == "graphs" else 0)
    if variant == "graphs":
        assert calls["uploads"] == calls["pinned_uploads"] == len(steps)
        assert all(token < 0 for tokens in steps[1:] for token in tokens)  # each was sent before it was known
        plan = facts["plan"]
        constants = 4 * 6  # RoPE's frequencies, which are part of the library
        assert facts["allocated"] - constants == plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes


@pytest.mark.parametrize(
    ("capability", "settings", "tokens"),
    [(90, {}, 8192), (89, {}, 2048), (89, {"step_tokens": 4096}, 4096), (90, {"step_tokens": 10**6}, 8192)],
)
def test_one_library_allocates_for_the_step_of_the_card_that_it_meets(built, capability, settings, tokens):
    _, facts = emulate(PROFILE, engine.on_chip, built(), capability, [], {"max_batch": 1, **settings})
    plan, constants = facts["plan"], 4 * 6
    assert plan.step.tokens == tokens
    assert facts["allocated"] - constants == plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes


def test_a_step_that_has_shrunk_allocates_less_and_fills_its_scratch_memory(llama, built):
    manifest = read_manifest(built())
    plan = plan_memory([(manifest.model, manifest.libraries[0])], 10**9, None, 128, 1, step_tokens=512)
    memory = plan.weight_bytes + plan.scratch_bytes // 2 + 8 * plan.kv_bytes // plan.groups[0].pages
    job = prompts(100)[0], {"temperature": 0, "max_tokens": 3}
    ((done, steps, _),), facts = serve(built(), [[job]], memory=memory, max_batch=1)
    assert len(steps[0]) == facts["plan"].step.tokens < 100 and facts["allocated"] <= memory + 4 * 6
    assert done[0].token_ids == expected_tokens(llama[0], *job)


def test_decoding_launches_only_graphs_and_sends_only_new_pages(built):
    short, long = ([(prompt, {"temperature": 0, "max_tokens": 5})] for prompt in prompts(1, 50))
    prefill = [(long[0][0], {"temperature": 0, "max_tokens": 1})]
    ((*_, alone), _, (*_, first), (*_, whole)), _ = serve(built(), [short, prefill, prefill, long])
    assert (alone["launches"], alone["graph_launches"]) == (0, 5)
    assert whole["upload_bytes"] - first["upload_bytes"] == 4 * 4 * (3 + 3 + 6)  # a token, a run, a record


FEATURES = [
    {"temperature": 1, "seed": 4, "repetition_penalty": 1.7, "frequency_penalty": -2, "logprobs": 3},
    {"temperature": 0},
    {
        "temperature": 1,
        "seed": 5,
        "top_k": 9,
        "structured_outputs": {"regex": "any"},
        "ignore_eos": False,
        "logprobs": 0,
    },
    {"temperature": 0, "logit_bias": {7: 30, 8: 29}, "presence_penalty": 2, "prompt_logprobs": 1},
    {
        "temperature": 2,
        "seed": 6,
        "typical_p": 0.4,
        "eta_cutoff": 0.6,
        "min_tokens": 8,
        "stop_token_ids": list(range(130, 259)),
    },
]


@pytest.fixture(scope="module")
def featured(built):
    """Requests that use each feature, and their answers from the host's sampler."""
    jobs = [(p, {**o, "max_tokens": 8}) for p, o in zip(prompts(3, 4, 2, 3, 5), FEATURES, strict=True)]
    ((done, _, _),), _ = serve(built(), [jobs], variant="host sampling")
    assert [token % 7 for token in done[2].token_ids] == [1, 2, 3, 4, 5, 6, 0, 1]
    return jobs, done


def check_same(found, expected):
    for own, host in zip(found, expected, strict=True):
        assert own.token_ids == host.token_ids
        entries = ([*(done.logprobs or ()), *(done.prompt_logprobs or ())[1:]] for done in (own, host))
        for one, other in zip(*entries, strict=True):
            assert (one.token_id, list(one.top)) == (other.token_id, list(other.top))
            values = ([entry.logprob, *entry.top.values()] for entry in (one, other))
            np.testing.assert_allclose(*values, atol=2e-5)


@pytest.mark.parametrize("variant", ["graphs", "small orders"])
def test_penalties_masks_and_logprobs_keep_graphs_and_overlap_and_send_no_logits(built, featured, variant):
    ((done, steps, calls),), _ = serve(built(), [featured[0]], variant=variant)
    check_same(done, featured[1])
    assert calls["graph_launches"] == calls["overlapped"] == len(steps) - 1 == 7
    # A token for each row, and for a scored row three numbers and two for each alternative.
    assert calls["download_bytes"] == 4 * (8 * (5 + 9 + 3) + 2 * (1 + 5))
    assert variant != "graphs" or calls["uploads"] == calls["pinned_uploads"] == 2 * len(steps)


def test_the_device_judges_guesses_while_the_next_step_is_queued(built, featured):
    jobs, expected = featured
    answers = {tuple(done.prompt_token_ids): done.token_ids for done in expected}
    ((done, steps, calls),), facts = serve(built(), [jobs], answers=answers, max_batch=24)
    check_same(done, expected)
    assert 5 < facts["stats"].accepted_tokens < facts["stats"].drafted_tokens
    assert calls["graph_launches"] == calls["overlapped"] == len(steps) - 1
    assert calls["download_bytes"] < 4 * 259 * 2


def test_two_ranks_replay_graphs_between_their_sums_and_only_the_first_samples(llama, featured, tmp_path):
    """On ROCm, whose emulator has two devices. The second rank is a process of its own."""
    (profile,), (jobs, expected) = resolve_target("rocm-gfx1030"), featured
    with passes_only_in():
        options = {"output": tmp_path / "out", "dump": tmp_path / "dump", "tensor_parallel": 2}
        artifact = tvm_stack.build(llama[1], profile.name, "f32", **options)
    hip.register_dump(scratch(), tmp_path / "dump")
    plain = [(p, {**o, "max_tokens": 3}) for p, o in zip(prompts(2, 3, 4), SAMPLED, strict=False)]
    mixed = [plain[0], (plain[1][0], {**plain[1][1], "typical_p": 0.9})]
    answers = {tuple(done.prompt_token_ids): done.token_ids for done in expected}
    settings = {"variant": "ranks overlap", "answers": answers, "max_batch": 12}
    rounds, facts = emulate(
        profile, functools.partial(engine.serve, **settings), artifact, [plain, mixed, jobs]
    )

    for own, (done, _, _) in zip([plain, mixed], rounds, strict=False):
        assert [each.token_ids for each in done] == [expected_tokens(llama[0], *job) for job in own]
    check_same(rounds[2][0], expected)
    assert 0 < facts["stats"].accepted_tokens < facts["stats"].drafted_tokens
    assert "Gloo through host memory" in facts["summary"] and "between those sums" in facts["summary"]
    config, (_, _, calls) = llama[0].config, rounds[0]
    sums = 2 * config.num_hidden_layers
    assert (calls["graph_launches"], calls["overlapped"]) == (2 * (sums + 1), 2)
    # The terms of the sums for 9 prompt tokens and two padded steps, and the tokens: to read, and to share.
    terms = (sums - 2) * (9 + 4 + 4) + 2 * (3 + 4 + 4)
    assert calls["download_bytes"] == 4 * (config.hidden_size * terms + 9 + 6)


@pytest.mark.parametrize("kernel", ["edit", "mask", "score", "pick", "accept", "cut", None])
def test_loading_notices_each_kernel_that_does_nothing(built, kernel):
    assert emulate(PROFILE, engine.edits_without, built(), kernel) == (kernel is None)


@pytest.mark.parametrize("why", ["an earlier release", "fail their check"])
def test_without_those_kernels_the_host_serves_and_says_so(built, featured, tmp_path, why):
    folder, variant = built(), "failed check"
    if why == "an earlier release":
        folder, variant = shutil.copytree(built(), tmp_path / "copy"), "earlier functions"
        edit_manifest(folder, lambda fields: fields["libraries"][0]["step"].pop("edits"))
    ((done, _, calls),), facts = serve(folder, [featured[0]], variant=variant)
    check_same(done, featured[1])
    assert why in facts["summary"] and calls["download_bytes"] // (4 * 259) == 4 * 8 + 2


@pytest.mark.parametrize("count", [3, 5])  # in one call of the head, and in two
def test_only_the_rows_that_need_logits_take_them(llama, built, count):
    jobs = [(p, {**o, "max_tokens": 4}) for p, o in zip(prompts(*[3] * count), SAMPLED, strict=False)]
    jobs[1][1]["typical_p"], jobs[-1][1]["logprobs"] = 0.9, 0
    ((done, steps, calls),), _ = serve(built(), [jobs], variant="failed cutoffs")
    assert [each.token_ids for each in done] == [expected_tokens(llama[0], *job) for job in jobs]
    logits = expected_logits(llama[0], jobs[-1][0] + done[-1].token_ids[:-1])[-4:]
    expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(4), done[-1].token_ids]
    np.testing.assert_allclose([entry.logprob for entry in done[-1].logprobs], expected, atol=2e-5)
    assert calls["download_bytes"] // (4 * 259) == len(steps) == 4 and calls["graph_launches"] == 3


def test_an_ending_a_cancellation_and_a_preemption_with_a_step_in_flight(llama, built):
    options = {"temperature": 1, "max_tokens": 9}
    jobs = [(prompt, {**options, "seed": seed}) for seed, prompt in enumerate(prompts(15, 2, 15, 15))]
    expected = [expected_tokens(llama[0], *job) for job in jobs]
    jobs[0][1]["ignore_eos"] = False
    manifest = read_manifest(built())
    plan = plan_memory([(manifest.model, manifest.libraries[0])], 10**9, None, 32, 4, step_tokens=512)
    memory = plan.weight_bytes + plan.scratch_bytes + 5 * plan.kv_bytes // plan.groups[0].pages
    settings = {"max_context": 32, "max_batch": 4, "memory": memory, "end_ids": [expected[0][4]], "cancel": 1}
    ((done, _, _),), facts = serve(built(), [jobs], **settings)
    assert (done[0].token_ids, done[0].finish_reason) == (expected[0][:5], "stop")
    assert done[1] is None and [each.token_ids for each in done[2:]] == expected[2:]
    assert facts["stats"].preemptions > 0 and facts["stats"].pages_used == 0


def test_a_draft_model_keeps_its_own_memory_and_its_logits(llama, built):
    job = prompts(3)[0], {"temperature": 0, "max_tokens": 8}
    ((done, _, calls),), facts = serve(built(), [[job]], draft=built(), max_batch=4)
    assert done[0].token_ids == expected_tokens(llama[0], *job)
    assert facts["stats"].accepted_tokens == facts["stats"].drafted_tokens > 0
    assert calls["download_bytes"] < 4 * 259


@pytest.mark.parametrize("deterministic", [True, False])
def test_only_deterministic_gives_the_same_bits_alone_batched_chunked_and_cached(built, deterministic):
    prompt, *others = prompts(37, 5, 1, 9)
    options = {"temperature": 1, "seed": 0, "max_tokens": 4}
    job, crowd = (prompt, {**options, "logprobs": 20}), [(other, options) for other in others]
    (alone, cached), _ = serve(built(), [[job], [job]], deterministic=deterministic, max_batch=1)
    (chunked,), _ = serve(built(), [[job]], deterministic=deterministic, max_batch=1, step_tokens=6)
    (batched,), _ = serve(built(), [[*crowd, job]], deterministic=deterministic, max_batch=4)
    first, *rest = (done[-1].logprobs for done, _, _ in (alone, cached, chunked, batched))
    assert cached[0][0].cached_tokens == 32
    assert all(logprobs == first for logprobs in rest) == deterministic


def test_logits_that_are_not_finite_fail_the_request_and_not_the_engine(llama, built):
    error, done = emulate(PROFILE, engine.damaged, built())
    assert "NaN or infinite logits at position 1" in error
    assert done.token_ids == expected_tokens(llama[0], [5, 6], {"max_tokens": 3})


def test_the_runner_refuses_steps_that_would_read_what_is_not_there(built):
    errors = emulate(PROFILE, engine.misuse, built())
    words = ["token id -1", "2 sequences", "0 draws", None, "token id -2", "from guesses that", None]
    words += [
        "read its results first",
        *["follows a step without draws"] * 2,
        "out of range",
        "a mask of 259",
    ]
    words += ["not from 0 to 258"]
    assert all(word in error if word else error is None for word, error in zip(words, errors, strict=True))


def test_two_models_take_turns_within_one_budget(llama, built):
    asked = prompts(5, 9)
    tokens, planned = emulate(PROFILE, several.answers, built(), "cuda", asked)
    assert tokens == [[expected_tokens(llama[0], prompt, several.GREEDY) for prompt in asked]] * 2
    assert 0.9 * several.BUDGET < planned <= several.BUDGET
