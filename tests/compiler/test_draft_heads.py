"""MTP and EAGLE heads, on tiny checkpoints that are laid out as the published ones."""

import itertools
import json
import re
import shutil
from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

import tvm_stack
from benchmarks.tiny_models import VOCABULARY, save_tiny, tiny_config, tiny_model
from tests.command_line import in_process
from tests.compiler import draft_heads as heads
from tests.compiler.comparing import open_source
from tests.conformance.rotation import also
from tests.emulator.builds import PROFILES
from tests.emulator.process import emulate
from tests.engine.together import complete_together
from tests.models import BEST_VARIANT
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.building.draft_head import HeadBuild
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.draft_heads import read_eagle, read_mtp
from tvm_stack.checkpoints.hub import locate
from tvm_stack.compiler.passes import draft_head as passes
from tvm_stack.compiler.passes import tables
from tvm_stack.engine.speculation.costs import StepCosts
from tvm_stack.engine.speculation.draft_head import HeadDrafter
from tvm_stack.engine.speculation.speculator import Speculator
from tvm_stack.errors import BuildError
from tvm_stack.frontend.decoder.draft_head import DraftSource
from tvm_stack.runtime.draft_head import VmDraftHead
from tvm_stack.support.progress import Progress

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXT = np.random.default_rng(0).integers(3, VOCABULARY, 60).tolist()


def model_of(kind, **changes):
    config = tiny_config(kind)
    config.get_text_config().update({"max_position_embeddings": 128, **changes})
    return tiny_model(config)


def build(checkpoint, quant="f32", targets=BEST_VARIANT, **options):
    return tvm_stack.build(checkpoint, targets, quant, output=checkpoint.parent / "artifact", **options)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = model_of("qwen3_5")
    tensors = heads.qwen_mtp(model.config.text_config)
    folder = heads.add_tensors(save_tiny(model, tmp_path_factory.mktemp("qwen") / "model"), tensors)
    return build(folder), heads.Reference(model, tensors)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With the fewest layers for which EAGLE-3 reads three."""
    model = model_of("llama", num_hidden_layers=7)
    return model, save_tiny(model, tmp_path_factory.mktemp("llama") / "model")


@pytest.fixture(scope="module")
def eagle3(llama):
    model, folder = llama
    tensors, fields = heads.eagle3(model.config), heads.eagle_fields(model.config) | {"draft_vocab_size": 50}
    head = heads.save_head(folder.parent / "head", fields, tensors)
    return build(folder, draft_head=head), heads.Reference(model, tensors, (2, 3, 4))


@pytest.fixture
def guessing(monkeypatch):
    """Up to three guesses of the head whatever they cost, and then none for some steps."""

    def propose(self, requests, room):
        head = next((each for each in self.drafters if isinstance(each, HeadDrafter)), None)
        if not head:
            return [[] for _ in requests]
        most = [min(3 * (len(r.tokens) % 11 < 6), r.room - 1, room // len(requests)) for r in requests]
        lengths = [
            len(list(itertools.islice(head.chances(r), n))) for r, n in zip(requests, most, strict=True)
        ]
        return head.draft(requests, lengths)

    monkeypatch.setattr(Speculator, "propose", propose)


def run(model, prompts, **options):
    queues = [SimpleQueue() for _ in prompts]
    for prompt, queue in zip(prompts, queues, strict=True):
        model._engine.submit(model._processor.completion(prompt, options), queue.put)
    return [queue.get(timeout=300).completion for queue in queues]


def steer(monkeypatch, answers):
    """Notes (text, earlier guesses, logits) of each guess, and then puts two in three right."""
    seen, order, rng = [], [], np.random.default_rng(0)
    draft, predict = HeadDrafter.draft, VmDraftHead.predict

    def drafting(self, requests, lengths):
        own = [(r, [], length) for r, length in zip(requests, lengths, strict=True)]
        order[:] = [(r, guesses) for place in range(3) for r, guesses, length in own if place < length]
        return draft(self, requests, lengths)

    def predicting(self, rows, short):
        for logits, hidden in predict(self, rows, short):
            request, guesses = order.pop(0)
            seen.append((list(request.tokens), list(guesses), logits.copy()))
            right = answers[tuple(request.prompt)][len(request.tokens) - len(request.prompt) + len(guesses)]
            guesses.append(right if rng.random() < 2 / 3 else int(logits.argmax()))
            yield np.eye(len(logits))[guesses[-1]], hidden

    monkeypatch.setattr(HeadDrafter, "draft", drafting)
    monkeypatch.setattr(VmDraftHead, "predict", predicting)
    return seen


def assert_same_logits(ours, expected):
    known = np.isfinite(expected)
    assert (ours[~known] < -1e8).all()
    np.testing.assert_allclose(ours[known], expected[known], atol=2e-3 * expected[known].std())


@pytest.mark.usefixtures("guessing")
@pytest.mark.parametrize("kind", ["qwen", "eagle3"])
def test_a_head_is_exact_after_chunks_wrong_guesses_cache_hits_and_preemption(request, monkeypatch, kind):
    artifact, reference = request.getfixturevalue(kind)
    options = {"max_tokens": 24, "logprobs": 1, **GREEDY}
    with tvm_stack.load(artifact, "cpu", draft="none") as model:
        # Later prompts go on from the first answer, whose last step fills a page, or leave its prompt at the
        # end of a page, within one, and at once.
        answer = run(model, [TEXT[:41]], **options)[0].token_ids
        others = [[*TEXT[:32], *TEXT[50:]], [*TEXT[:35], *TEXT[52:]], TEXT[3:24]]
        rounds = [[TEXT[:41]], [[*TEXT[:41], *answer, 5, 6]], others]
        plain = [done for prompts in rounds for done in run(model, prompts, **options)]
    seen = steer(monkeypatch, {tuple(done.prompt_token_ids): done.token_ids for done in plain})
    with tvm_stack.load(artifact, "cpu", step_tokens=20, max_batch=3, batch_wait=50) as model:
        pages = model._engine.scheduler.pools.groups[0]
        pages.allocate(pages.available - 8)
        guessed = [done for prompts in rounds for done in run(model, prompts, **options)]
        stats = model._engine.stats()
    assert [list(done.logprobs) for done in guessed] == [list(done.logprobs) for done in plain]
    assert stats.preemptions and 20 < stats.accepted_tokens < stats.drafted_tokens
    assert guessed[1].cached_tokens == 64 and guessed[2].cached_tokens < 32 == guessed[3].cached_tokens
    for text, guesses, logits in seen[::4]:
        assert_same_logits(logits, reference.logits(text, guesses))


def test_a_head_shares_the_models_tables_and_its_pages_are_planned(qwen, eagle3):
    for artifact, own in ((qwen[0], 0), (eagle3[0], 1)):
        manifest = read_manifest(artifact)
        (library,), model = manifest.libraries, manifest.model
        names = [each.weight for each in library.parameters if re.search("embed_tokens|lm_head", each.weight)]
        assert len(names) == 2 + own and sum(name.startswith("draft.") for name in names) == own
        assert len(library.page_pools) == len(model.layers) + 1
    assert re.search(r"draft head +mtp", in_process("inspect", qwen[0]).stdout)
    assert f"--draft-head {artifact.parent / 'head'} " in rebuild_command(manifest, artifact)
    assert str(artifact.parent) not in (artifact / "manifest.json").read_text()


def test_a_head_that_is_right_has_its_guesses_taken_at_default_settings(tmp_path, monkeypatch):
    """The model's next token follows from the last alone, by one MLP, of which the head has a copy."""
    model = model_of("llama", num_hidden_layers=1, vocab_size=1000)
    monkeypatch.setattr(tables, "_SHORTLISTED_ROWS", 1000)
    layer, width = model.model.layers[0], model.config.hidden_size
    with torch.no_grad():
        layer.self_attn.o_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        # Tokens of the first quarter are followed by others of it, and the rest by the rest.
        for table in (model.model.embed_tokens, model.lm_head):
            table.weight[:256, 0], table.weight[256:, 0] = 1, -1
        model.lm_head.weight[:, 0] *= 5
        layer.mlp.down_proj.weight[0] = 0
    tensors = {f"layers.0.{name}": x for name, x in layer.state_dict().items() if "input_layer" not in name}
    tensors |= {
        "fc.weight": torch.eye(width, 2 * width),
        "embed_tokens.weight": model.model.embed_tokens.weight.half(),
    }
    head = heads.save_head(tmp_path / "head", heads.eagle_fields(model.config), tensors)
    artifact = build(save_tiny(model, tmp_path / "model"), "q8", draft_head=head)
    assert not any("draft.model.embed" in weight.name for weight in read_manifest(artifact).weights)
    # The engine keeps its first estimate of a guess's cost, so that no timing decides.
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(StepCosts, "needs_plain_step", False)
    prompts = [[token] for token in (*TEXT[:4], 300, 555, 800, 999)]
    with tvm_stack.load(artifact, "cpu", draft="none") as loaded:
        plain = [loaded.complete(prompt, max_tokens=8, **GREEDY).token_ids for prompt in prompts]
    assert len({token for answer in plain for token in answer}) > 20
    with tvm_stack.load(artifact, "cpu") as loaded:
        head = loaded.runner.draft_head
        assert head.shortlist == 256
        for half, short in ((slice(4), True), (slice(4, 8), False)):
            before = loaded._engine.stats().accepted_tokens
            with mock.patch.object(head, "predict", wraps=head.predict) as predict:
                guessed = [loaded.complete(each, max_tokens=8, **GREEDY).token_ids for each in prompts[half]]
            assert guessed == plain[half] and {call.args[1] for call in predict.call_args_list} == {short}
            assert loaded._engine.stats().accepted_tokens - before >= 12
        stats = loaded._engine.stats()
    assert stats.accepted_tokens >= 0.7 * stats.drafted_tokens


def traced_logits(source, stored, location, model):
    """What a head's module gives for the text, which a build then compares its graph with."""
    head = DraftSource(source, stored, location)
    with torch.no_grad():
        decoder, inputs = model.get_decoder(), []
        hook = decoder.norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        out = decoder(input_ids=torch.tensor([TEXT[:-1]]), output_hidden_states=True, use_cache=False)
        hook.remove()
    taps = torch.cat([[*out.hidden_states[:-1], *inputs][index][0] for index in stored.taps], 1)
    with head.running():
        return head.outputs(torch.tensor(TEXT[1:]), [head.first_state(taps), taps])[0][-1].numpy()


@pytest.mark.parametrize("layout", ["eagle", "specforge", "speculators"])
def test_eagle_heads_are_read_in_each_layout(llama, tmp_path, layout):
    (model, folder), fields = llama, heads.eagle_fields(llama[0].config)
    stored = tensors = heads.eagle(model.config) if layout == "eagle" else heads.eagle3(model.config)
    reference = heads.Reference(
        model, tensors, () if layout == "eagle" else (1, 3, 6), layout == "speculators"
    )
    if layout == "specforge":
        fields["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}
    if layout == "speculators":
        fields = {"transformer_layer_config": fields, "norm_before_residual": True}
        fields["eagle_aux_hidden_state_layer_ids"] = [1, 3, 6]
        tensors["embed_tokens.weight"] = torch.randn(VOCABULARY, model.config.hidden_size)
        stored = {name.replace("midlayer.", "layers.0."): x for name, x in tensors.items()}
    location = locate(str(heads.save_head(tmp_path, fields, stored)))
    ours = traced_logits(open_source(folder), read_eagle(location, 7), location, model)
    assert_same_logits(ours, reference.logits(TEXT))


def with_one_more_layer(kind, folder):
    """DeepSeek's layout: the head is a layer past the model's last, with copies of its two tables."""
    model = model_of(kind)
    layers, width = model.config.num_hidden_layers, model.config.hidden_size
    stored, prefix = load_file(save_tiny(model, folder) / "model.safetensors"), f"model.layers.{layers}."
    last = f"model.layers.{layers - 1}."
    tensors = {name.replace(last, prefix): x.flip(0) for name, x in stored.items() if name.startswith(last)}
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,)) | {"eh_proj": (width, 2 * width)}
    tensors |= heads.random_tensors({f"{prefix}{name}.weight": shape for name, shape in shapes.items()})
    tensors[f"{prefix}embed_tokens.weight"] = stored["model.embed_tokens.weight"]
    tensors[f"{prefix}shared_head.head.weight"] = stored["lm_head.weight"]
    model.config.num_mtp_layers, model.config.name_or_path = 1, str(heads.add_tensors(folder, tensors))
    model.config.dtype = torch.float32
    model._keys_to_ignore_on_load_unexpected = [re.escape(prefix)]
    return model


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
def test_a_head_that_is_one_more_layer_agrees_with_transformers_own(tmp_path, kind):
    model, tokens = with_one_more_layer(kind, tmp_path), torch.tensor([TEXT])
    with torch.no_grad():
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        positions = torch.arange(1, len(TEXT))[None]
        theirs = MtpModel.from_pretrained(model).forward_layer(0, hidden, positions, None, tokens[:, 1:])
        expected = model.lm_head(theirs)[0, -1].numpy()
    source = open_source(tmp_path)
    assert not source.unused
    stored = read_mtp(source.config, source.mtp_tensors)
    assert_same_logits(traced_logits(source, stored, source.location, model), expected)


if also(True):

    @pytest.mark.usefixtures("guessing")
    @pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
    def test_a_head_with_experts_changes_no_answer(tmp_path, kind):
        with_one_more_layer(kind, tmp_path / "model")
        artifact = build(tmp_path / "model", "q4")
        with tvm_stack.load(artifact, "cpu", draft="none") as model:
            plain = model.generate(TEXT[:20], max_tokens=20, seed=1, ignore_eos=True)
        with tvm_stack.load(artifact, "cpu") as model:
            assert model.generate(TEXT[:20], max_tokens=20, seed=1, ignore_eos=True) == plain
            assert model._engine.stats().drafted_tokens

    def test_a_gpu_that_is_added_runs_the_model_without_its_head(tmp_path):
        model, profile = model_of("llama", num_hidden_layers=1), tmp_path / "ptx-only.toml"
        fields = msgspec.to_builtins(PROFILES["cuda"])
        profile.write_text("".join(f"{key} = {json.dumps(x)}\n" for key, x in fields.items()))
        head = heads.save_head(tmp_path / "head", heads.eagle_fields(model.config), heads.eagle(model.config))
        artifact = tvm_stack.build(build(save_tiny(model, tmp_path / "model"), draft_head=head), str(profile))
        libraries = read_manifest(artifact).libraries
        assert ["draft_head" in each.entry_points for each in libraries] == [True, False]
        work = [TEXT[:9], TEXT[9:30]], [{"max_tokens": 5, **GREEDY}]
        (on_gpu,) = emulate(PROFILES["cuda"], complete_together, artifact, "cuda", *work)
        (on_cpu,) = complete_together(artifact, "cpu", *work)
        assert [done.token_ids for done in on_gpu] == [done.token_ids for done in on_cpu]


def open_head(checkpoint, target=BEST_VARIANT, **options):
    options = replace(build_options(target, "f32", None, None), **options)
    HeadBuild(source := open_source(checkpoint), options, Progress(False))
    return [name for name in source.tensors if name.startswith("draft.")]


def test_a_checkpoints_head_is_left_out_on_request_or_with_the_reason(qwen, tmp_path):
    checkpoint = shutil.copytree(qwen[0].parent / "model", tmp_path / "model")
    assert open_head(checkpoint) and not open_head(checkpoint, draft_head="none")
    for options in ({"ranks": 2}, {"target": "cuda"}):
        with pytest.warns(UserWarning, match="MTP head is left out: a head runs only on a CPU"):
            assert not open_head(checkpoint, **options)
    heads.add_tensors(checkpoint, {"mtp.layers.0.mixer.weight": torch.ones(3)})
    with pytest.warns(UserWarning, match=r"left out: it has tensors of unknown use: mtp\.layers\.0\.mixer"):
        assert not open_head(checkpoint)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"vocab_size": 140}, {}, "it has 140 tokens, and the model 131"),
        ({"norm_output": True}, {}, "sets norm_output to True"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, {}, "and the model has 7"),
        ({}, {"fc.weight": None}, "no EAGLE or EAGLE-3 head"),
        ({}, {"norm.weight": None}, "lacks the tensors for .*norm"),
        ({}, {"fc.weight": torch.ones(80, 300)}, r"fc\.weight .* has the shape \[80, 300\]"),
        ({}, {"d2t": torch.full((50,), 100)}, "outside the vocabulary"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_refused(llama, tmp_path, fields, tensors, message):
    config = llama[0].config
    tensors = {name: x for name, x in (heads.eagle3(config) | tensors).items() if x is not None}
    heads.save_head(tmp_path, heads.eagle_fields(config) | fields, tensors)
    with pytest.raises(BuildError, match=f"Cannot use the draft head .*{message}"):
        open_head(llama[1], draft_head=str(tmp_path))


def test_the_build_finds_a_head_whose_graph_is_wrong(tmp_path, monkeypatch):
    model = model_of("llama", num_hidden_layers=1)
    head = heads.save_head(tmp_path / "head", heads.eagle_fields(model.config), heads.eagle(model.config))
    usual = passes._input_of_norm
    monkeypatch.setattr(
        passes, "_input_of_norm", lambda graph, _: usual(graph, "model.layers.0.input_layernorm.weight")
    )
    with pytest.raises(BuildError, match="the imported graph differs"):
        build(save_tiny(model, tmp_path / "model"), draft_head=head)
