"""Calibration and sensitivity on graphs of several kinds, beside Transformers with the weights put back."""

import copy

import numpy as np
import pytest
import torch

from tests.compiler.comparing import fused_graph, open_source
from tests.compiler.test_layer_kinds import LATENT
from tests.models import save, tiny_model
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.ir.calls import module_calls
from tvm_stack.quant.calibrate import calibrate, calibrated_weights
from tvm_stack.quant.calibration_runner import SequenceRunner, epilogue
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.sensitivity import measure_losses

Q4 = FORMATS["q4"]
KINDS = {
    # Sinks, a window, and transposed experts with biases.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7},
    # A softcap, tied embeddings, and norms between the matmuls and the residual.
    "gemma2": {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    # One matrix that is stored as two parts, one of them transposed.
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
}
TOKENS = np.random.default_rng(0).integers(3, 40, size=(40, 32), dtype=np.int32)


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    model = tiny_model(request.param, **{"num_hidden_layers": 1} | KINDS[request.param])
    if request.param == "gpt_oss":
        model.model.layers[0].mlp.router.bias.data[3] = -100
    source = open_source(save(model, tmp_path_factory.mktemp("model")))
    return model, source, fused_graph(source, "q4")


def plain(_part, _start, rows):
    return dequantize(quantize(rows, Q4), Q4, rows.shape[1])


def divergence(model, values, tokens):
    """Of each token, with these parts' values in place of the model's own."""
    changed = copy.deepcopy(model)
    for part, rows in values.items():
        parameter = changed.get_parameter(part.source).data
        parameter = part.head_rows.of(parameter) if part.head_rows else parameter
        view = parameter.mT if part.transposed else parameter
        view.copy_(torch.from_numpy(rows).view(view.shape))
    with torch.no_grad():
        exact, ours = (
            each(torch.from_numpy(tokens).long()).logits.log_softmax(-1) for each in (model, changed)
        )
    return (exact.exp() * (exact - ours)).sum(-1)


def by_part(weight, values):
    return dict(zip(weight.parts, np.split(values, np.cumsum([p.rows for p in weight.parts])), strict=False))


def plainly_rounded(source, weights):
    found = (by_part(w, plain(None, 0, np.concatenate(list(source.slices(w))))) for w in weights)
    return {part: rows for parts in found for part, rows in parts.items()}


def matrices(graph):
    return list({c.weight: None for c in module_calls(graph) if c.weight and c.weight.format.quantized})


def test_sequences_run_as_in_transformers(case):
    model, source, graph = case

    class Exact(SequenceRunner):
        def linear(self, op, weight, x, *extras):
            self.last = x
            return epilogue(op, x @ torch.from_numpy(self.whole(weight)).T, *extras)

        def expert(self, op, weight, index, matrix, x, *bias):
            return epilogue(op.linear, x @ torch.from_numpy(matrix).T, *bias)

    (runner := Exact(source, [*matrices(graph), None])).run(graph, TOKENS[:3])
    with torch.no_grad():
        expected = model.model(torch.from_numpy(TOKENS[:3]).long()).last_hidden_state.flatten(0, 1)
    np.testing.assert_allclose(runner.last, expected, atol=1e-4)


def test_calibration_loses_less_on_other_tokens_and_names_an_unused_expert(case):
    model, source, graph = case
    kept, values = KeptValues(source, "q4", quant_given=True), {}

    def sink(weight, runs):
        values.update(by_part(weight, np.concatenate([dequantize(run, Q4, weight.shape[1]) for run in runs])))

    weights = calibrated_weights(graph, source, kept)
    unseen = calibrate(graph, source, kept, weights, TOKENS[:32], sink)
    plainly = plainly_rounded(source, weights)
    assert values.keys() == plainly.keys()
    # The median, since a few tokens that go to another expert make up most of the mean.
    ours, others = (divergence(model, each, TOKENS[32:]).median() for each in (values, plainly))
    assert ours < 0.7 * others
    experts = [weight for weight in weights if "experts" in weight.name]
    assert unseen == tuple(f"{weight.name}[3]" for weight in experts)
    for (part,) in (weight.parts for weight in experts):
        np.testing.assert_array_equal(np.split(values[part], 4)[3], np.split(plainly[part], 4)[3])


def test_estimated_losses_are_those_of_rounding_one_matrix_at_a_time(case):
    model, source, graph = case
    values, tokens = plainly_rounded(source, matrices(graph)), TOKENS[:12].reshape(6, 64)

    def slightly(part, start, rows):  # so small an error does not change a router's choice
        return rows + (values[part][start : start + len(rows)] - rows) / 1000

    losses = measure_losses(source, values, slightly, tokens)
    for weight in matrices(graph):
        for part, rows in by_part(weight, np.concatenate(list(source.slices(weight)))).items():
            exact = divergence(copy.deepcopy(model).double(), {part: slightly(part, 0, rows)}, tokens).mean()
            assert 0.5 * exact < losses[part] < 2 * exact, part
