"""DeltaRule and SelectiveScan: recurrences that keep a decaying matrix from keys to values in each head."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from tvm_stack.ops.base import Array, Call
from tvm_stack.ops.heads import Heads
from tvm_stack.ops.recurrent import Recurrent

L2_EPSILON = 1e-6


class Scan(Recurrent, frozen=True):
    """Each head of `v` has a state S [key_dim, value_dim]. Adjacent heads may share one of `q` and `k`.

    For each token:
        S = S * exp(the logarithm of the decay)
        S = S + outer(k, beta * v), or with the delta rule, S + outer(k, beta * (v - k @ S))
        out = scale * q @ S
    """

    corrects: ClassVar[bool]  # whether it is the delta rule

    q: Heads
    k: Heads
    v: Heads
    key_dim: int
    value_dim: int
    per_channel: bool = False  # each subclass says what this does to the decay
    normalize: bool = False  # q and k are divided by sqrt(their sums of squares + L2_EPSILON)
    scale: float = 1.0

    def log_decay(self, inputs: Mapping[str, Array], token: int) -> Array:
        """An array that broadcasts to the state's shape."""
        raise NotImplementedError

    @property
    def sources(self) -> dict[str, tuple[int | None, ...]]:
        return {name: (None, getattr(self, name).width) for name in "qkv"}

    @property
    def out_width(self) -> int:
        return self.v.count * self.value_dim

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.v.count, self.key_dim, self.value_dim

    def example(self, rng: np.random.Generator, tokens: int) -> dict[str, Array]:
        """Some decays are so strong that they underflow."""
        inputs = super().example(rng, tokens)
        beta = rng.random(inputs["beta"].shape, np.float32)
        return inputs | {"beta": beta, "decay": -np.exp(3 * inputs["decay"] - 2)}

    def advance(self, state: Array, inputs: Mapping[str, Array]) -> Array:
        q, k = self.q.split(inputs["q"], self.key_dim), self.k.split(inputs["k"], self.key_dim)
        if self.normalize:
            q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + L2_EPSILON) for x in (q, k))
        q, k = (np.repeat(x, self.v.count // self.k.count, axis=1)[:, :, None] for x in (q * self.scale, k))
        v = self.v.split(inputs["v"], self.value_dim)[:, :, None]
        beta, out = inputs["beta"].reshape(*v.shape[:3], -1), np.empty_like(v)
        for token in range(len(v)):
            state *= np.exp(self.log_decay(inputs, token))
            news = v[token] - k[token] @ state if self.corrects else v[token]
            state += k[token].swapaxes(1, 2) * (beta[token] * news)
            out[token] = q[token] @ state
        return out.reshape(len(v), -1)

    def operations(self, call: Call) -> int:
        return (7 if self.corrects else 5) * call.shapes["out"][0] * self.state_elements


class DeltaRule(Scan, frozen=True):
    """The gated delta rule. `decay` is a logarithm for each head, or `per_channel` for each row of S."""

    name = "delta_rule"
    corrects = True

    @property
    def sources(self) -> dict[str, tuple[int | None, ...]]:
        decays = self.v.count * (self.key_dim if self.per_channel else 1)
        return super().sources | {"beta": (None, self.v.count), "decay": (None, decays)}

    def log_decay(self, inputs: Mapping[str, Array], token: int) -> Array:
        return np.reshape(inputs["decay"][token], (self.v.count, -1, 1))


class SelectiveScan(Scan, frozen=True):
    """Mamba's scan: q, k, v and beta are its C, B, x and dt. The logarithm of the decay is `decay` * beta.

    As in Mamba 2, each head has one beta and one `decay`. `per_channel`, as in Mamba 1, each column of S has
    a beta, and `decay` has the shape of the state.
    """

    name = "selective_scan"
    corrects = False

    @property
    def sources(self) -> dict[str, tuple[int | None, ...]]:
        betas, decays = (self.out_width, self.state_elements) if self.per_channel else (self.v.count,) * 2
        return super().sources | {"beta": (None, betas), "decay": (decays,)}

    def log_decay(self, inputs: Mapping[str, Array], token: int) -> Array:
        beta = np.reshape(inputs["beta"][token], (self.v.count, 1, -1))
        return np.multiply(inputs["decay"].reshape(self.v.count, -1, beta.shape[2]), beta)
