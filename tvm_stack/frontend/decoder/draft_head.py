"""A draft head as a decoder that can be traced, made of Transformers' own layers.

From the model's hidden state at one position and the token after it, a head predicts the token after that.
Its own hidden state then stands for the model's, for a further guess. With e for the token's embedding:

    mtp     h = norm(layer(eh_proj([enorm(e), hnorm(h)])))    h starts as the model's final norm gives it
    eagle   h = layer(fc([e, h])), less its first norm        likewise
    eagle3  h = layer(h), attending to [norm(e), norm(h)]     h starts as fc of three layers' inputs
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from tvm_stack.artifact.weights import DRAFT_PREFIX
from tvm_stack.checkpoints.checkpoint import LazyTensor
from tvm_stack.checkpoints.conversions import as_module_names
from tvm_stack.checkpoints.draft_heads import StoredHead
from tvm_stack.checkpoints.hub import Location
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.rotary import Rotary
from tvm_stack.frontend.decoder.source import SourceModel, weightless
from tvm_stack.support.phrases import first_few

_TABLE, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_RULED_OUT = -1e9  # the logit of a token that a reduced vocabulary lacks


class DraftSource(SourceModel):
    """Its parameters go by the model's names where it shares them, and otherwise start with a prefix."""

    def __init__(self, model: SourceModel, stored: StoredHead, location: Location) -> None:
        self.location, self.config, self.kind = location, stored.config, stored.kind
        self.max_context, self.text_parameters = model.max_context, set()
        self._beside_rows = model.config.get_text_config() is not model.config
        self.config.tie_word_embeddings = False
        self.module = weightless(self.config, location.options.trust_remote_code)
        self.rotary = Rotary(self.module, self.max_context)
        if self.rotary.rule:
            raise UnsupportedModelError("its RoPE depends on the length of the text")
        decoder, table = model.module.get_decoder(), model.module.get_input_embeddings().weight
        if self.config.vocab_size != len(table):
            raise UnsupportedModelError(
                f"it has {self.config.vocab_size} tokens, and the model {len(table)}, so it is for another"
            )
        self.taps = [_tap(decoder, index) for index in stored.taps]
        self.state_widths = self.config.hidden_size, len(self.taps) * len(decoder.norm.weight)
        tensors = dict(stored.tensors)
        with torch.device("meta"):
            self._add_parts(stored, decoder.norm)
        self._reduce_vocabulary(tensors.pop("d2t", None))
        tensors = as_module_names(self.module, tensors)
        self._shared = self._share(model, tensors)
        known = self.module.state_dict()
        if odd := [
            each.key for name, each in tensors.items() if name not in known and "inv_freq" not in name
        ]:
            raise UnsupportedModelError(f"it has tensors of unknown use: {first_few(odd, 3)}")
        if missing := [name for name in known if name not in tensors]:
            raise UnsupportedModelError(f"it lacks the tensors for {first_few(missing, 3)}")
        self.tensors = {self._name(name): each for name, each in self._bind_parameters(tensors).items()}
        self._load_buffers(tensors)

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return ((self._name(name), value) for name, value in self.module.named_parameters())

    def outputs(self, tokens: torch.Tensor, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """From hidden states and taps: the logits, the next hidden states, and the taps' `first_state`."""
        module, (hidden, taps) = self.module, states
        if (
            self._beside_rows
        ):  # a tower's row has no embedding, and only a guess depends on what stands for it
            tokens = tokens.clamp(max=self.config.vocab_size - 1)
        embedded, hidden = module.get_input_embeddings()(tokens[None]), hidden[None]
        if self.kind == "mtp":
            parts = [module.enorm(embedded), module.hnorm(hidden)]
            hidden_first = getattr(self.config, "mtp_hidden_states_first", False)
            x = module.eh_proj(torch.cat(parts[::-1] if hidden_first else parts, dim=-1))
        else:
            x = torch.cat([embedded, hidden], dim=-1)
            x = module.fc(x) if self.kind == "eagle" else x
        padding = torch.ones_like(tokens[None])
        hidden = module.model(inputs_embeds=x, attention_mask=padding, use_cache=False).last_hidden_state[0]
        logits = module.lm_head(module.output_norm(hidden))
        if hasattr(module, "places"):
            logits = logits.index_select(1, module.places) + module.lacking
        return [logits, hidden, self.first_state(taps)]

    def first_state(self, taps: torch.Tensor) -> torch.Tensor:
        """The head's hidden states, from the model's `taps` side by side."""
        return (self.module.fc if self.kind == "eagle3" else self.module.final_norm)(taps)

    def _name(self, name: str) -> str:
        return self._shared.get(name, DRAFT_PREFIX + name)

    def _add_parts(self, stored: StoredHead, final_norm: nn.Module) -> None:
        module, (width, tap_width) = self.module, self.state_widths
        decoder, first = module.model, module.model.layers[0]

        def linear(name: str, inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=f"{name}.bias" in stored.tensors).requires_grad_(False)

        module.output_norm = nn.Identity()
        if self.kind != "eagle3":
            module.final_norm = copy.deepcopy(final_norm)
        if self.kind == "mtp":
            module.enorm, module.hnorm = copy.deepcopy(decoder.norm), copy.deepcopy(decoder.norm)
            module.eh_proj = linear("eh_proj", 2 * width, width)
            return
        for name in ("q_proj", "k_proj", "v_proj"):
            inputs = 2 * width if self.kind == "eagle3" else width
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, linear(f"model.layers.0.self_attn.{name}", inputs, outputs))
        if self.kind == "eagle":
            module.fc, first.input_layernorm = linear("fc", 2 * width, width), nn.Identity()
        else:
            module.fc, module.output_norm = linear("fc", tap_width, width), decoder.norm
            decoder.layers[0] = _Eagle3Layer(first, stored.norm_before_residual)
        decoder.norm = nn.Identity()

    def _reduce_vocabulary(self, offsets: LazyTensor | None) -> None:
        """A head's token i is the model's i + d2t[i]. Its logits are spread to the model's ids."""
        if offsets is None:
            return
        module, (count,), size = self.module, offsets.shape, self.config.vocab_size
        ids = torch.arange(count) + offsets.read().long()
        if ids.min() < 0 or ids.max() >= size:
            raise UnsupportedModelError("its d2t names tokens outside the vocabulary")
        module.lm_head = nn.Linear(self.config.hidden_size, count, bias=False, device="meta")
        places = torch.zeros(size, dtype=torch.int32).index_put(
            (ids,), torch.arange(count, dtype=torch.int32)
        )
        module.register_buffer("places", places, persistent=False)
        module.register_buffer("lacking", torch.full((size,), _RULED_OUT).index_fill(0, ids, 0), False)

    def _share(self, model: SourceModel, tensors: dict[str, LazyTensor]) -> dict[str, str]:
        """Adds what it takes from the model to `tensors`. Gives the model's names for the two matrices."""
        names, shared = {id(value): name for name, value in model.named_parameters()}, {}
        for own, part in (
            (_TABLE, model.module.get_input_embeddings()),
            (_OUTPUT, model.module.get_output_embeddings()),
        ):
            tensor = model.tensors[name := names[id(part.weight)]]
            if own not in tensors or _is_copy(tensors[own], tensor):
                tensors[own], shared[own] = tensor, name
        if self.kind == "eagle3":
            if "model.norm.weight" in tensors:
                tensors["output_norm.weight"] = tensors.pop("model.norm.weight")
            return shared
        for name, value in model.module.get_decoder().norm.named_parameters():
            tensors[f"final_norm.{name}"] = model.tensors[names[id(value)]]
            if getattr(model.module, "_keys_shared_with_mtp", None) and self.kind == "mtp":
                tensors.setdefault(f"model.norm.{name}", tensors[f"final_norm.{name}"])
        return shared


class _Eagle3Layer(nn.Module):
    """Takes the embedding and the hidden state side by side. Only its attention sees the embedding."""

    def __init__(self, layer: Any, norm_before_residual: bool) -> None:
        super().__init__()
        for name, part in layer.named_children():
            self.add_module(name, part)
        self.hidden_norm, self.norm_before_residual = (
            copy.deepcopy(layer.input_layernorm),
            norm_before_residual,
        )

    def forward(self: Any, x: torch.Tensor, **options: Any) -> torch.Tensor:
        embedded, hidden = x.chunk(2, dim=-1)
        normed = self.hidden_norm(hidden)
        mixed, _ = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], dim=-1), **options)
        hidden = (normed if self.norm_before_residual else hidden) + mixed
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def _tap(decoder: Any, index: int) -> tuple[Any, Any]:
    """The module whose input a head reads, and the norm that takes that input first."""
    try:
        layers, final = decoder.layers, decoder.norm
        return (layers[index], layers[index].input_layernorm) if index < len(layers) else (final, final)
    except AttributeError as error:
        raise UnsupportedModelError(f"the model's norms are not laid out as Llama's ({error})") from error


def _is_copy(first: LazyTensor, second: LazyTensor) -> bool:
    """A head may keep its copy of the model's matrix in another float type."""
    pairs = zip(first.slices(), second.slices(), strict=True)
    return first.shape == second.shape and all(
        a.shape == b.shape and np.allclose(a, b, rtol=2**-7, atol=1e-6) for a, b in pairs
    )
