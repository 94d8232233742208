"""Ordinary torch ops, as a model's own code may use them, mean in the graph what they mean in torch."""

import torch
from transformers.models.llama import modeling_llama

from tests.compiler.comparing import compare_graph, open_source
from tests.models import save, tiny_model

TABLE = torch.linspace(-1, 1, 800 * 72).reshape(800, 72).sin()


def numbered(x):
    """Each way to number the tokens gives positions in a sequence, not places in a step."""
    count = x.shape[1]
    index = torch.arange(3, count + 3)[:, None]
    running = torch.full_like(x[..., :1], 0.25).cumsum(1)
    return (
        TABLE[2 : count + 2] + TABLE[-index[:, 0]] + running.sin() + index / 7 + index * 0.3 + (index > 6.5)
    )


def integers(x):
    index = torch.arange(x.shape[1])[:, None] - 9
    return index // 4 + index % 5 + torch.div(index, 4, rounding_mode="trunc") + torch.log(index + 10)


def scaled(x):
    return torch.add(x, x.cos(), alpha=3) + torch.sub(x, 1.0, alpha=2) + torch.rsub(x, 1.0, alpha=2)


def written(x):
    y = x * 2
    before = y + 0.5
    y[..., 1::3].copy_(x[..., :24])
    y[..., :5].mul_(3)
    y /= 4
    return y + before


def ranked(x):
    values, indices = x.view(1, -1, 3, 24).topk(4)
    marks = torch.zeros_like(x).view(1, -1, 3, 24).scatter(-1, indices, values).flatten(2)
    return torch.where(x.argmax(-1, keepdim=True) > 30, marks, 0.5) + x.clamp(
        min=x.amin(-1, keepdim=True) / 2
    )


def defined_by_torch(x):
    """No converter has these. Their definitions, in other ops, are imported instead."""
    pairs = x.view(1, -1, 2, 36)
    replaced = pairs.select_scatter(pairs[:, :, 0].cos(), 2, 1).flatten(2)
    return torch.multiply(x, replaced) + torch.nn.functional.mish(x) + torch.addcmul(x, x, x, value=0.5)


def rearranged(x):
    mixed = torch.einsum("bnhd,hde->bnhe", x.view(1, -1, 6, 12), TABLE[:12].reshape(6, 12, 12)).flatten(2)
    return x[..., torch.arange(71, -1, -1)] + torch.nn.functional.pad(x, (2, -2, 0, 0)) + mixed


def spread(x):
    return (
        x.std(-1, keepdim=True) + x.var(-1, unbiased=False, keepdim=True) + x.var(-1, correction=9)[..., None]
    )


def defined_by_name(x):
    """Ops that a tensor model never meets, because torch first reduces it to core ops."""
    functional, heads = torch.nn.functional, x.view(1, -1, 6, 12)
    padded = sum(functional.pad(x[..., :69], (1, 2), mode) for mode in ("reflect", "replicate", "circular"))
    joined = torch.cat(heads.unbind(2)[::-1], -1) + functional.layer_norm(heads, (6, 12)).flatten(2)
    return padded + joined + x.median(-1, True)[0] + (x * 0 + 0.26).round(decimals=1) + functional.elu(x)


def placed(x):
    """A row that is written at a place along the tokens goes to that position of each sequence."""
    return x.select_scatter(TABLE[None, 0], 1, 1) + x.slice_scatter(TABLE[None, 1:2], 1, 0, 1) + x.tril()


def compare(change, monkeypatch, folder):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x) + change(x))
    model = tiny_model(num_hidden_layers=1)
    compare_graph(open_source(save(model, folder)), model, 20)


def test_ordinary_ops(monkeypatch, tmp_path):
    changes = (numbered, integers, scaled, written, ranked, defined_by_torch, rearranged, spread)
    changes += (defined_by_name, placed)
    compare(lambda x: sum(change(x) for change in changes) / len(changes), monkeypatch, tmp_path)


def test_a_write_shows_through_an_earlier_view(monkeypatch, tmp_path):
    def through_a_view(x):
        y = x * 2
        view = y.view(1, -1, 2, 36)
        y += 1
        return view.flatten(2)

    compare(through_a_view, monkeypatch, tmp_path)
