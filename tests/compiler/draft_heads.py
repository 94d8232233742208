"""Random draft heads under their published names, and what they compute, in plain torch."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu


def random_tensors(shapes):
    torch.manual_seed(1)
    return {name: torch.randn(shape) * 0.12 + (len(shape) == 1) for name, shape in shapes.items()}


def layer_shapes(config, prefix, inputs=1, queries=1):
    """Attention takes `inputs` hidden states side by side. Qwen3.5 has a gate beside each query."""
    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    q, kv = config.num_attention_heads * size, config.num_key_value_heads * size
    shapes = {
        "self_attn.q_proj": (q * queries, inputs * width),
        "self_attn.k_proj": (kv, inputs * width),
        "self_attn.v_proj": (kv, inputs * width),
        "self_attn.o_proj": (width, q),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def qwen_mtp(config):
    width, vectors = config.hidden_size, ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes = layer_shapes(config, "mtp.layers.0.", queries=2) | {"mtp.fc.weight": (width, 2 * width)}
    shapes |= {f"mtp.layers.0.self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk"}
    return random_tensors(shapes | {f"mtp.{name}.weight": (width,) for name in vectors})


def eagle(config):
    width = config.hidden_size
    shapes = layer_shapes(config, "layers.0.") | {"fc.weight": (width, 2 * width), "fc.bias": (width,)}
    del shapes["layers.0.input_layernorm.weight"]
    return random_tensors(shapes)


def eagle3(config, tokens=50):
    width = config.hidden_size
    shapes = layer_shapes(config, "midlayer.", inputs=2) | {"midlayer.hidden_norm.weight": (width,)}
    shapes |= {"fc.weight": (width, 3 * width), "norm.weight": (width,), "lm_head.weight": (tokens, width)}
    tensors, ids = random_tensors(shapes), torch.randperm(config.vocab_size)[:tokens].sort().values
    known = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    return tensors | {"d2t": ids - torch.arange(tokens), "t2d": known}


def eagle_fields(config):
    """A head has its own RoPE, and states the short context that it was trained on."""
    sizes = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    return {name: getattr(config, name) for name in sizes.split()} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "max_position_embeddings": 32,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    }


def save_head(folder, fields, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def add_tensors(checkpoint, tensors):
    path = checkpoint / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(path) | tensors).items()}, path, {"format": "pt"})
    return checkpoint


class Reference:
    def __init__(self, model, tensors, taps=(), norm_before_residual=False):
        self.model, self.tensors, self.config = model, tensors, model.config.get_text_config()
        self.taps, self.norm_before_residual = taps, norm_before_residual
        self.qwen = "mtp.fc.weight" in tensors
        rope = self.config.rope_parameters if self.qwen else {"rope_theta": 500.0}
        self.theta, self.turned = (
            rope["rope_theta"],
            int(self.config.head_dim * rope.get("partial_rotary_factor", 1)),
        )

    @torch.no_grad()
    def logits(self, text, guesses=()):
        """For the token after the text and those guesses."""
        decoder = self.model.get_decoder()
        out = decoder(input_ids=torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False)
        hidden, tokens = out.last_hidden_state[0], [*text[1:], *guesses]
        if self.taps:
            hidden = self.linear(torch.cat([out.hidden_states[index][0] for index in self.taps], 1), "fc")
        table = self.tensors.get("embed_tokens.weight", decoder.embed_tokens.weight)
        while len(hidden) <= len(tokens):
            hidden = torch.cat([hidden, self.step(table[tokens[: len(hidden)]], hidden)[-1:]])
        if not self.taps:
            return self.model.lm_head(hidden[-1]).numpy()
        logits = torch.full((self.config.vocab_size,), -torch.inf)
        logits[self.tensors["t2d"]] = self.linear(self.norm(hidden[-1], "norm"), "lm_head")
        return logits.numpy()

    def step(self, embedded, hidden):
        if self.qwen:
            parts = (
                self.norm(embedded, "mtp.pre_fc_norm_embedding"),
                self.norm(hidden, "mtp.pre_fc_norm_hidden"),
            )
            x = self.linear(torch.cat(parts, 1), "mtp.fc")
            return self.norm(
                self.layer("mtp.layers.0.", x, self.norm(x, "mtp.layers.0.input_layernorm")), "mtp.norm"
            )
        if not self.taps:
            x = self.linear(torch.cat([embedded, hidden], 1), "fc")
            return self.layer("layers.0.", x, x)
        parts = self.norm(embedded, "midlayer.input_layernorm"), self.norm(hidden, "midlayer.hidden_norm")
        return self.layer("midlayer.", parts[1] if self.norm_before_residual else hidden, torch.cat(parts, 1))

    def layer(self, prefix, residual, x):
        size, name = self.config.head_dim, f"{prefix}self_attn."
        q = self.linear(x, f"{name}q_proj").view(len(x), self.config.num_attention_heads, -1)
        k, v = (self.linear(x, f"{name}{each}_proj").view(len(x), -1, size) for each in "kv")
        gate = q[..., size:].sigmoid() if self.qwen else 1
        if self.qwen:
            q, k = self.norm(q[..., :size], f"{name}q_norm"), self.norm(k, f"{name}k_norm")
        heads = (each.transpose(0, 1) for each in (self.rotated(q), self.rotated(k), v))
        mixed = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1) * gate
        x = residual + self.linear(mixed.flatten(1), f"{name}o_proj")
        normed = self.norm(x, f"{prefix}post_attention_layernorm")
        inner = silu(self.linear(normed, f"{prefix}mlp.gate_proj")) * self.linear(
            normed, f"{prefix}mlp.up_proj"
        )
        return x + self.linear(inner, f"{prefix}mlp.down_proj")

    def rotated(self, x):
        half = self.turned // 2
        angles = torch.arange(len(x))[:, None, None] * self.theta ** (-torch.arange(half) / half)
        a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)

    def linear(self, x, name):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, x, name):
        """Qwen3.5 stores each weight less one."""
        epsilon = self.config.rms_norm_eps if self.qwen else 1e-5
        return (
            x
            * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
            * (self.tensors[f"{name}.weight"] + self.qwen)
        )
