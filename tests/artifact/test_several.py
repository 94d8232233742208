"""Loading several artifacts onto one device."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_stack
from tests.artifact.copies import LANGUAGE, STORED, TENSOR, answer, expected, other_build
from tests.command_line import in_process
from tvm_stack import loading
from tvm_stack.errors import ArtifactError, DeviceError, RequestError
from tvm_stack.runtime.budget import share_out
from tvm_stack.runtime.devices import FREE_MEMORY_VARIABLE
from tvm_stack.runtime.memory import parameter_bytes

NEWER = STORED / "v3-language"


def planned(model):
    if not hasattr(model, "runner"):
        return parameter_bytes(model._engine._step.choice.library) + model._engine.memory.room
    plan = model.runner.plan
    return plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes


def test_shares_fill_the_budget_level_by_level():
    for seed in range(300):
        rng = random.Random(seed)
        needs = [sorted(rng.choices(range(1, 100), k=3)) for _ in range(rng.randint(2, 4))]
        grows = [True, *(rng.random() < 0.5 for _ in needs[1:])]
        budget = sum(each[0] for each in needs) + rng.randrange(400)
        shares = share_out(needs, grows, budget)
        assert budget - len(needs) < sum(shares) <= budget
        for level in zip(*needs, strict=True):
            if sum(level) <= budget:
                assert all(share >= need for share, need in zip(shares, level, strict=True))
        assert all(
            grown or share <= each[-1] for share, each, grown in zip(shares, needs, grows, strict=True)
        )


@pytest.mark.parametrize("given", [True, False])
def test_they_keep_to_one_budget_and_give_their_own_answers(tmp_path, monkeypatch, given):
    budget, other = 12_000_000, other_build(tmp_path / "other")
    with tvm_stack.load(other, "cpu", threads=1) as alone:
        wanted = [answer(alone), expected(LANGUAGE)["answer"]]
    monkeypatch.setenv(FREE_MEMORY_VARIABLE, str(200_000_000 + budget * (10 if given else 1)))
    first, tensor, second = models = tvm_stack.load(
        [other, TENSOR, LANGUAGE], "cpu", threads=2, memory=budget if given else None, max_pause=50
    )
    with first, tensor, second, ThreadPoolExecutor(4) as pool:
        assert budget * 0.9 * given < sum(map(planned, models)) <= budget
        stored = expected(TENSOR)
        outputs = pool.map(tensor.run, [{"input": stored["input"]}] * 4)
        assert list(pool.map(answer, [first, second] * 2)) == wanted * 2
        for output in outputs:
            np.testing.assert_allclose(*output.values(), stored["output"], atol=1e-5)


def test_what_does_not_fit_or_apply_is_refused(tmp_path):
    (template := tmp_path / "a.jinja").write_text("{{ messages }}")
    for folders, options, kind, words in (
        (
            [LANGUAGE, TENSOR],
            {"memory": "10kB"},
            DeviceError,
            "would not load even by itself. The model needs",
        ),
        ([TENSOR] * 4, {"memory": "10kB"}, DeviceError, "need at least .* The budget of the host is 10.0 kB"),
        ([TENSOR, TENSOR], {"max_context": 8}, RequestError, "--max-context does not apply"),
        ([LANGUAGE, TENSOR], {"pooling": "cls"}, RequestError, "--pooling does not apply"),
        ([LANGUAGE, NEWER], {"chat_template": template}, RequestError, "is for one language model"),
        ([LANGUAGE, NEWER], {"draft": LANGUAGE}, RequestError, "is for one language model"),
        ([LANGUAGE, TENSOR], {"max_context": 10**6}, DeviceError, "A context of 1000000 tokens"),
        ([LANGUAGE, STORED / "v2-language"], {}, ArtifactError, "cannot be loaded beside other models"),
        ([], {}, RequestError, "empty"),
    ):
        with pytest.raises(kind, match=words):
            tvm_stack.load(folders, "cpu", threads=1, **options)


def test_one_that_fails_to_load_is_named_and_closes_the_others(monkeypatch):
    def fail(*_):
        raise DeviceError("No.")

    made, make = [], loading.LanguageModel
    monkeypatch.setattr(loading, "LanguageModel", lambda *given: made.append(make(*given)) or made[-1])
    monkeypatch.setattr(loading, "load_tensor_step", fail)
    with pytest.raises(DeviceError, match=r"Cannot load .*v1-tensor, so none of the models is loaded\. No\."):
        tvm_stack.load([LANGUAGE, TENSOR], "cpu", threads=1)
    assert made[0]._engine.stopped


def test_serve_names_them(tmp_path, monkeypatch):
    def serve(*words):
        return in_process("serve", "--port", 0, "--threads", 1, *words).stderr

    monkeypatch.setattr("tvm_stack.server.listen.Server.run", lambda *_: None)
    monkeypatch.setattr("tvm_stack.server.process.set_up_process", lambda: None)
    copy = shutil.copytree(TENSOR, tmp_path / "copy")
    assert "Serving v1-tensor, copy at http" in serve(TENSOR, copy)
    assert "2 models are named v1-tensor" in serve(TENSOR, TENSOR)
    assert "Give it once for each" in serve(TENSOR, copy, "--served-model-name", "a")
    assert "only a language model takes --share-prefixes" in serve(TENSOR, copy, "--share-prefixes")
    assert "Missing argument" in serve()
    (config := tmp_path / "a.yaml").write_text(
        f"model: [{LANGUAGE}, {TENSOR}]\nserved-model-name: [a, b]\nmax-body: 1\nmax-context: 32"
    )
    said = serve("--config", config)
    assert "a context of 32 tokens" in said and "Serving a, b at http" in said


def test_a_model_with_a_size_that_has_no_limit_gets_room_for_large_requests():
    language, tensor = tvm_stack.load([LANGUAGE, TENSOR], "cpu", threads=1, memory="400MB")
    with language, tensor:
        assert any(each.most is None for each in tensor.info.dimensions[1:])
        (output,) = tensor.run({"input": np.ones((1, 100_000), np.int64)}).values()
        assert output.shape == (1, 100_000, 3)
