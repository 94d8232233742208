"""A GGUF file's settings, and the config fields that all architectures make of them."""

from typing import Any

from tvm_stack.checkpoints.gguf.file import GgufFile
from tvm_stack.errors import SourceError, UnsupportedModelError

Fields = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_REQUIRED = object()
# Values that say nothing, whatever the architecture.
_NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}


class Settings:
    """The architecture's metadata. It notes which keys are read, so that the others can be refused."""

    def __init__(self, file: GgufFile) -> None:
        self.file, prefix = file, f"{file.architecture}."
        self._stated = {k.removeprefix(prefix): x for k, x in file.metadata.items() if k.startswith(prefix)}
        self._unread = dict.fromkeys(self._stated)

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._stated and default is _REQUIRED:
            raise SourceError(f"{self.file.path} lacks {self.file.architecture}.{key}. Convert it again.")
        self._unread.pop(key, None)
        return self._stated.get(key, default)

    def fields(self, **keys: str) -> Fields:
        """Config fields, each from the setting that it names."""
        return {name: self(key) for name, key in keys.items()}

    @property
    def layers(self) -> int:
        """The blocks after these only draft tokens, and are left out."""
        blocks, drafting = self("block_count"), self("nextn_predict_layers", 0)
        if not 0 <= drafting < blocks:
            raise self.refusal("nextn_predict_layers" if drafting else "block_count")
        return int(blocks - drafting)

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A setting that is one value for all layers, or a list."""
        if not isinstance(value := self(key, default), list):
            return [value] * self.layers
        if len(value) < self.layers:
            raise self.refusal(key)
        return value[: self.layers]

    def shared(self, key: str, values: list[Any] | None = None) -> Any:
        """The one value of all the layers that have one, or of `values`. It is 0 if none has."""
        found = set(self.by_layer(key) if values is None else values) - {0}
        if len(found) > 1:
            raise self.refusal(key)
        return max(found, default=0)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses any other value of a setting that Transformers' code has no field for."""
        if self(key, allowed[0]) not in allowed:
            raise self.refusal(key)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self(key, None)

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{layer}.{tensor}" in self.file.tensors for layer in range(self.layers))

    def refuse_unread(self, head_dim: int) -> None:
        neutral = _NEUTRAL | {"attention.value_length": head_dim, "rope.dimension_count": head_dim}
        for key in self._unread:
            if self._stated[key] != neutral.get(key):
                raise self.refusal(key)

    def refusal(self, key: str) -> UnsupportedModelError:
        return refusal(self.file, f"the setting {self.file.architecture}.{key} = {self._stated.get(key)}")


def common_fields(get: Settings) -> Fields:
    file = get.file
    width, heads, context = get("embedding_length"), get("attention.head_count"), get("context_length")
    if not all(isinstance(size, int) and size > 0 for size in (width, heads, context)):
        raise refusal(file, f"{heads} heads, a width of {width} and a context of {context}")
    get.ignore("vocab_size")
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": get.layers,
        "num_attention_heads": heads,
        "head_dim": get("attention.key_length", width // heads),
        "max_position_embeddings": context,
        "rope_parameters": _rope(get, context),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }


def _rope(get: Settings, context: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 1e4)}
    kind, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", get("rope.scale_linear", 0))
    original = get("rope.scaling.original_context_length", context)
    get.ignore("rope.scaling.finetuned")
    fixed, short, long = (get.file.tensors.get(name) for name in ROPE_TENSORS)
    short, long, scaled = fixed or short, fixed or long, kind != "none" and factor not in (0, 1)
    # A divisor for each frequency, which is how Llama 3's scaling comes too.
    if short and long and not scaled:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.read().tolist(),
            "long_factor": long.read().tolist(),
            "factor": context / original,
            "attention_factor": get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    if short or long or kind not in ("none", "linear", "yarn"):
        raise refusal(get.file, f"this {kind} RoPE scaling")
    if scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        betas = {"beta_fast": get("rope.scaling.yarn_beta_fast", 32.0)}
        betas["beta_slow"] = get("rope.scaling.yarn_beta_slow", 1.0)
        rope |= {"original_max_position_embeddings": original, **betas} if scaled else {}
    return rope


def refusal(file: GgufFile, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{file.path} has {what}, which the GGUF importer cannot reproduce. Its original Transformers "
        "checkpoint may still build: give that one's id, which is checked before any weights download."
    )
