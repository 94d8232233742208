"""`TensorModel.run`: what it accepts and refuses, and how it shares its one thread."""

import gc
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from tests.engine.fakes import PATIENCE, wait_until
from tests.server.tensor_fakes import INFO, POISON, echo_model, lookup, make_model, sample
from tvm_stack.artifact.conditions import Term
from tvm_stack.engine.tensor import loop
from tvm_stack.errors import GenerationError, RequestError

X, IDS = sample(0, 2, 4).values()


def assert_answers(inputs, outputs):
    for found, expected in zip(outputs, lookup(**inputs), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def queue_behind_a_step(model, step, requests):
    """The futures of requests that all wait, in this order, when the engine next looks."""
    step.open.clear()
    model._engine.submit([model._job([*sample(99, 1, 6).values()])])
    wait_until(lambda: step.shapes)
    jobs = [model._job([*inputs.values()]) for inputs in requests]
    for job in jobs:
        model._engine.submit([job])
    return [job.result for job in jobs]


def test_arrays_in_any_form_give_the_same_answer():
    import torch

    frozen = np.frombuffer(b"-" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    forms = [
        (X.tolist(), IDS.tolist()),
        (X.astype(np.float64), IDS.astype(np.int64)),
        (np.asfortranarray(X), np.repeat(IDS, 2, axis=1)[:, ::2]),
        (X.astype(">f4"), IDS.astype(">i8")),
        (frozen, IDS.astype(np.uint8)),
        (torch.tensor(X, requires_grad=True), torch.tensor(IDS).T.contiguous().T),
    ]
    with make_model()[0] as model:
        for x, ids in forms:
            outputs = model.run({"ids": ids, "x": x})
            assert list(outputs) == ["y", "total"]
            assert_answers({"x": X, "ids": IDS}, outputs.values())
    with echo_model("bfloat16")[0] as model:
        assert model.run({"x": torch.tensor([1.5, -3], dtype=torch.bfloat16)})["y"].tolist() == [1.5, -3]


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"z": X}, "z", r"no input 'z'. It takes x \(float32 \[batch, n, 3\]\), ids"),
        ({"ids": ...}, "ids", "is missing"),
        ({"x": None}, "x", "must hold numbers"),
        ({"x": X.astype(str)}, "x", "must hold numbers"),
        ({"x": X.astype(np.complex64)}, "x", "must hold numbers"),
        ({"ids": [[1, 2], [3]]}, "ids", "not a rectangular array"),
        ({"ids": IDS.astype(np.float32)}, "ids", "holds float32 values, but must hold int32"),
        ({"ids": IDS.astype(np.int64) + 2**32}, "ids", "cannot represent"),
        ({"x": X.astype(np.float64) * 1e300}, "x", "cannot represent"),
        ({"x": X[0]}, "x", "rank 3 and not 2"),
        ({"x": X[..., :2]}, "x", "axis 2 is fixed at 3"),
        ({"ids": IDS[:, :3]}, "ids", "n is 4 as in axis 1 of 'x'"),
        (sample(0, 9), "x", "batch is 1 to 8"),
        (sample(0, 0), "x", "batch is 1 to 8"),
        (sample(0, 1, 1), "x", "n is 2 to 6"),
        ({"ids": [[0, 1, 2, 3], [4, 5, 10, 7]]}, "ids", r"value 10 at \[1, 2\].* from 0 to 9"),
        ({"ids": -1 - IDS}, "ids", "from 0 to 9"),
    ],
)
def test_a_bad_input_is_named_and_never_runs(change, field, words):
    inputs = {name: value for name, value in ({"x": X, "ids": IDS} | change).items() if value is not ...}
    model, step = make_model()
    with model, pytest.raises(RequestError, match=words) as caught:
        model.run(inputs)
    assert caught.value.field == field
    assert repr(field) in str(caught.value)
    assert not step.shapes


@pytest.mark.parametrize(
    ("dtype", "kept", "refused"),
    [
        ("uint64", np.array([2**62]), np.array([-1])),
        ("int64", np.array([5], np.uint64), np.array([2**63], np.uint64)),
        ("bool", np.array([0, 1]), np.array([2])),
        ("float32", np.array([2**24]), np.array([2**24 + 1])),
        ("float16", np.array([0.5, np.nan, np.inf], np.float32), np.array([0.1], np.float32)),
        ("float16", [0.25, 3], [1e6]),
        ("float32", np.array([1.5], ml_dtypes.bfloat16), np.array([1e39])),
        ("int8", [], [1.0]),
    ],
)
def test_a_conversion_may_not_change_a_value(dtype, kept, refused):
    with echo_model(dtype)[0] as model:
        np.testing.assert_array_equal(model.run({"x": kept})["y"], np.asarray(kept).astype(np.float64))
        with pytest.raises(RequestError, match="'x'"):
            model.run({"x": refused})


def test_a_scalar_keeps_its_rank_and_a_bare_array_is_refused():
    with echo_model("float32", ())[0] as model:
        assert model.run({"x": 2})["y"].shape == ()
        with pytest.raises(RequestError, match="must be a dict"):
            model.run(np.zeros(()))
        with pytest.raises(RequestError, match="not a sentence encoder"):
            model.embed("text")


def test_conditions_hold_for_each_request_and_each_step():
    model, step = make_model(replace(INFO, conditions=(Term("<=", Term("*", "batch", "n"), 6),)))
    with model:
        with pytest.raises(RequestError, match=r"batch is 2 and n is 4.* n is axis 1 of 'x'"):
            model.run(sample(0, 2, 4))
        results = queue_behind_a_step(model, step, [sample(1, 1, 4), sample(2, 1, 4)])
        step.open.set()
        results[-1].result(PATIENCE)
    assert [shape[0] for shape in step.shapes] == [1, 1, 1]


@pytest.mark.parametrize(
    ("info", "max_batch", "steps"),
    [
        (INFO, 4, [(3, 2), (2, 3), (2, 2), (5, 2)]),
        (INFO, 64, [(5, 2), (2, 3), (5, 2)]),  # the model takes 8 rows
        (replace(INFO, batched=False), 64, [(1, 2), (1, 3), (2, 2), (2, 2), (1, 3), (5, 2)]),
    ],
)
def test_requests_of_like_size_share_a_step_oldest_first(info, max_batch, steps):
    sizes = [(1, 2), (1, 3), (2, 2), (2, 2), (1, 3), (5, 2)]
    requests = [sample(seed, *size) for seed, size in enumerate(sizes)]
    model, step = make_model(info, max_batch=max_batch)
    with model:
        results = queue_behind_a_step(model, step, requests)
        step.open.set()
        for inputs, result in zip(requests, results, strict=True):
            assert_answers(inputs, result.result(PATIENCE))
    assert [shape[:2] for shape in step.shapes[1:]] == steps


def test_threads_wait_for_a_full_batch_which_one_thread_runs():
    requests = [sample(seed) for seed in range(8)]
    model, step = make_model(max_batch=4, batch_wait=10_000)
    with model, ThreadPoolExecutor(8) as pool:
        for inputs, outputs in zip(requests, pool.map(model.run, requests), strict=True):
            assert_answers(inputs, outputs.values())
    assert [shape[0] for shape in step.shapes] == [4, 4]
    assert step.threads == {model._engine._thread.ident}
    with make_model(batch_wait=5)[0] as model:  # a batch that never fills runs all the same
        assert_answers(requests[0], model.run(requests[0]).values())


def test_a_failure_or_a_cancellation_leaves_its_neighbours_alone():
    requests = [sample(seed) for seed in range(4)]
    requests[1]["x"][0, 0, 0] = POISON
    model, step = make_model()
    with model:
        results = queue_behind_a_step(model, step, requests)
        results[2].cancel()
        step.open.set()
        with pytest.raises(GenerationError, match="poisoned"):
            results[1].result(PATIENCE)
        for index in (0, 3):
            assert_answers(requests[index], results[index].result(PATIENCE))
    assert step.shapes[1][0] == 3


def test_closing_fails_what_waits_and_frees_the_step():
    model, step = make_model()
    (waiting,) = queue_behind_a_step(model, step, [sample(0)])
    closer = threading.Thread(target=model.close)
    closer.start()
    wait_until(lambda: model._engine.stopped)
    step.open.set()
    closer.join(PATIENCE)
    assert step.closed
    for call in (waiting.result, lambda: model.run(sample(0))):
        with pytest.raises(GenerationError, match="has been closed"):
            call()


def test_a_dropped_model_ends_its_thread():
    model, step = make_model()
    model.run(sample(0))
    thread = model._engine._thread
    del model
    gc.collect()
    assert step.closed and not thread.is_alive()


def test_a_caller_runs_a_brief_step_itself_but_never_beside_another(monkeypatch):
    monkeypatch.setattr(loop, "_BRIEF_SECONDS", math.inf)
    running = threading.Lock()

    def alone(*inputs):
        assert running.acquire(blocking=False)
        try:
            time.sleep(0.0002)
            return lookup(*inputs)
        finally:
            running.release()

    model, step = make_model(function=alone)
    step.on_any_thread = True
    with model:
        model.run(sample(0))
        assert step.threads == {model._engine._thread.ident}  # nothing is known to be brief yet
        while threading.get_ident() not in step.threads:
            model.run(sample(0))
        with pytest.raises(GenerationError, match="poisoned"):
            model.run(sample(0) | {"x": np.full((1, 2, 3), POISON, np.float32)})
        with ThreadPoolExecutor(3) as pool:
            for seed, outputs in enumerate(pool.map(model.run, map(sample, range(100)))):
                np.testing.assert_array_equal(outputs["y"], lookup(*sample(seed).values())[0])
        wait_until(lambda: not model._engine._waiting)
        step.function = lambda *inputs: model.close() or lookup(*inputs)  # as a signal's handler might
        model.run(sample(0))
    assert step.closed
    with pytest.raises(GenerationError, match="closed"):
        model.run(sample(0))


def test_an_open_model_does_not_hold_the_process():
    program = """
import sys
from types import SimpleNamespace
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.tensor.model import TensorModel
step = SimpleNamespace(summary="", on_any_thread=False, run=lambda *_: [], close=lambda: print("closed"))
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.runtime.tensor.memory import StepMemory
info = TensorInfo("onnx", 0, (), ())
model = TensorModel(step, info, None, "", EngineSettings(), StepMemory(info))
print(model.run({}), {"torch", "tvm"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, "{} set()\nclosed\n", "")
