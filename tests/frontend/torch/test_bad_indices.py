"""Where PyTorch raises an error for a value, such as an index out of range, so does the compiled model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import tvm_stack
from tests.frontend.torch.building import CPU, assert_same, expected, noise
from tests.server.serving import metrics
from tests.server.tensor_fakes import body_of
from tests.server.test_process import running
from tvm_stack.artifact.conditions import describe
from tvm_stack.building.tensor.signature import describe_source
from tvm_stack.errors import RequestError
from tvm_stack.frontend.torch.modules import import_object


def asserted(x, i):
    torch._assert_async((i < 4).all(), "too large")
    torch._check(i[0].item() + 1 >= 0)
    return x + i[0].item()


# x is [3, 4], and i is [3].
OPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index of two axes": lambda x, i: x[torch.arange(3), i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "take": lambda x, i: x.take(i),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 5.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :3]),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :1].expand(3, 3)),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x, i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:, :1], i[:, None], 4),
    "floor_divide": lambda x, i: 7 // (i - 3),
    "remainder": lambda x, i: 7 % (i + 1),
    "assertions": asserted,
}


class Indexing(nn.Module):
    def forward(self, x, negated):
        return {name: op(x, -i) for (name, op), i in zip(OPS.items(), negated, strict=True)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    inputs = noise(3, 4), torch.zeros(len(OPS), 3, dtype=torch.int64)
    output = tmp_path_factory.mktemp("indexing") / "a"
    artifact = tvm_stack.build(Indexing(), CPU, example_inputs=inputs, dynamic_shapes=False, output=output)
    with tvm_stack.load(artifact, threads=1) as model:
        yield model


@pytest.mark.parametrize("op", OPS)
def test_it_fails_where_pytorch_does_and_agrees_elsewhere(model, op):
    outcomes = set()
    for value in (-(2**40), -13, -12, -5, -4, -3, -2, -1, 2, 3, 4, 11, 12, 2**32):
        inputs = {"x": noise(3, 4), "negated": torch.zeros(len(OPS), 3, dtype=torch.int64)}
        inputs["negated"][list(OPS).index(op), 0] = -value
        try:
            wanted = expected(Indexing(), inputs)
        except (IndexError, RuntimeError):
            outcomes.add("error")
            with pytest.raises(RequestError, match="cannot run on these inputs"):
                model.run(inputs)
        else:
            outcomes.add("result")
            assert_same(model.run(inputs), wanted)
    assert outcomes == {"error", "result"}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 2)

    def forward(self, x):
        places = self.table(torch.arange(x.shape[1]) + 2).sum(1)
        picked = x.gather(1, x.argsort(1)) + x.roll(1, 1) + F.pad(x, (1, 0), mode="reflect")[:, 1:]
        return picked + places + self.table(x.long().clamp(0, 7)).sum(2), F.interpolate(
            x[None], scale_factor=2
        )


def test_indices_that_cannot_be_out_of_range_cost_a_run_nothing():
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    ids = torch.ones(2, 5, dtype=torch.int64)
    for module, inputs, condition in (
        (transformers.BertModel(config), (ids, ids.clone()), None),
        (Positions(), noise(2, 5), "x_1 + 1 <= 7"),
    ):
        source, info = describe_source(import_object(module, inputs, None))
        assert not info.checks and len(source.module["main"].ret_ty.fields) == len(info.outputs)
        assert not condition or condition in map(describe, info.conditions)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 5)

    def forward(self, ids):
        return self.table(ids + 2)


def test_the_server_refuses_the_one_request_and_answers_those_beside_it(tmp_path):
    module = Shifted()
    artifact = tvm_stack.build(module, CPU, example_inputs=torch.tensor([1, 7]), output=tmp_path / "a")
    with (
        running(artifact, "--max-batch", "3", "--batch-wait", "10000") as server,
        ThreadPoolExecutor() as pool,
    ):

        def infer(token):
            return server.http.post("/v2/models/any/infer", json=body_of({"ids": np.array([token])}))

        first, bad, last = pool.map(infer, (8, 9, -2))
        assert metrics(server.http)["batches_total"] == 2
    assert bad.status_code == 400
    assert "embedding in table got the index 11, which must be from 0 to 10" in bad.json()["error"]
    for response, row in ((first, 10), (last, 0)):
        assert response.json()["outputs"][0]["data"] == pytest.approx(module.table.weight[row].tolist())


def test_requests_are_not_joined_where_an_index_could_reach_the_rows_of_another(tmp_path):
    class Flat(nn.Module):
        def forward(self, x, places):
            return x.flatten()[torch.arange(x.shape[0]) * x.shape[1] + places]

    inputs = noise(3, 4), torch.zeros(3, dtype=torch.int64)
    with tvm_stack.load(tvm_stack.build(Flat(), CPU, example_inputs=inputs, output=tmp_path / "a")) as model:
        assert not model.info.batched
