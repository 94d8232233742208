"""RoPE scaling: the user's override, and the context that a scaling gives."""

import json
import warnings
from typing import Annotated, Any

import msgspec

from tvm_stack.errors import BuildError

_EXAMPLE = """'{"rope_type": "yarn", "factor": 4}'"""
_CONTEXT, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_OTHER_CONTEXT_KEYS = (
    *("max_seq_len", "max_sequence_length", "seq_length"),
    *("max_target_positions", "n_ctx", "n_positions"),
)
_UNSTATED_CONTEXT = 2048  # as in vLLM
_LONGEST_CONTEXT = 2**24  # RoPE takes positions as f32, which counts no further

Positive = Annotated[float, msgspec.Meta(gt=0)]
Factor = Annotated[float, msgspec.Meta(ge=1, le=_LONGEST_CONTEXT)]
Length = Annotated[int, msgspec.Meta(ge=3, le=_LONGEST_CONTEXT)]


class _Scaling(msgspec.Struct, tag_field="rope_type", forbid_unknown_fields=True, kw_only=True):
    """Transformers only logs a bad value or an unknown key, so they are checked here."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1)] | None = None
    original_max_position_embeddings: Length | None = None


class _Default(_Scaling, tag="default"):
    pass


class _Linear(_Scaling, tag="linear"):
    factor: Factor


class _Dynamic(_Scaling, tag="dynamic"):
    factor: Factor


class _Proportional(_Scaling, tag="proportional"):
    factor: Factor | None = None


class _Llama3(_Scaling, tag="llama3"):
    factor: Factor
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")


class _Yarn(_Scaling, tag="yarn"):
    factor: Factor
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None

    def __post_init__(self) -> None:
        if (self.beta_fast or 32) < (self.beta_slow or 1):
            raise ValueError("beta_fast must not be below beta_slow")


class _LongRope(_Scaling, tag="longrope"):
    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Factor | None = None
    attention_factor: Positive | None = None

    def __post_init__(self) -> None:
        if len(self.short_factor) != len(self.long_factor) or len(self.long_factor) < 2:
            raise ValueError("short_factor and long_factor each need a number for every rotated pair")


_KINDS = (_Default, _Linear, _Dynamic, _Proportional, _Llama3, _Yarn, _LongRope)
_BY_NAME = {str(kind.__struct_config__.tag): kind for kind in _KINDS}
# An override drops these from the config's parameters. The rest, such as the base, describe the model.
_SCALING_KEYS = {"type", *(name for kind in _KINDS for name in kind.__struct_fields__)} - {"rope_theta"}


def apply_rope_scaling(config: Any, override: str | None) -> int:
    """Put the JSON `override` into the config. Returns the context length."""
    config = config.get_text_config()
    context = _stated_context(config)
    if override is not None:
        stated, scaling = _parse(override)
        if not _parameter_sets(config):
            raise BuildError(
                f"--rope-scaling needs a model with RoPE parameters, and {config.model_type} has none."
            )
        if scaling:
            context = _replace_scaling(config, scaling)
        if stated:
            return stated
        if context > _LONGEST_CONTEXT:
            raise BuildError(
                f"--rope-scaling gives a context of {context} tokens, and the limit is {_LONGEST_CONTEXT}. "
                f"Lower its factor, or give {_CONTEXT} beside it."
            )
    for parameters in _parameter_sets(config).values():
        if parameters.get("rope_type") == "yarn" and parameters.get("factor") and parameters.get(_ORIGINAL):
            context = max(context, int(parameters["factor"] * parameters[_ORIGINAL]))
    return min(context, _LONGEST_CONTEXT)


def _stated_context(config: Any) -> int:
    """A model with ALiBi or a recurrent state may state none, and Transformers runs it at any length."""
    for key in (_CONTEXT, *_OTHER_CONTEXT_KEYS):
        if isinstance(context := getattr(config, key, None), int) and context > 0:
            return context
    warnings.warn(
        f"The model's config.json states no context length, so it is {_UNSTATED_CONTEXT} tokens. "
        f"For another, add {_CONTEXT} to that file.",
        stacklevel=2,
    )
    return _UNSTATED_CONTEXT


def _parse(text: str) -> tuple[int | None, dict[str, Any]]:
    """The context that it states, and its scaling."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if not fields:
            raise ValueError("it is empty")
        stated = fields.pop(_CONTEXT, None)
        msgspec.convert({_CONTEXT: stated}, msgspec.defstruct("Context", [(_CONTEXT, Length | None)]))
        if not fields:
            return stated, {}
        kind = fields.setdefault("rope_type", fields.pop("type", None))
        if not isinstance(kind, str) or kind not in _BY_NAME:
            raise ValueError(f"its rope_type is {json.dumps(kind)}, and not one of {', '.join(_BY_NAME)}")
        scaling = msgspec.to_builtins(msgspec.convert(fields, _BY_NAME[kind]))
    except (msgspec.MsgspecError, ValueError) as error:
        raise BuildError(f"--rope-scaling is not valid: {error}. Give JSON such as {_EXAMPLE}.") from error
    return stated, {key: value for key, value in scaling.items() if value is not None}


def _parameter_sets(config: Any) -> dict[str, dict[str, Any]]:
    """By layer type, or under "" where all layers share one."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested = {kind: value for kind, value in parameters.items() if isinstance(value, dict)}
    return nested or ({"": parameters} if "rope_type" in parameters else {})


def _replace_scaling(config: Any, scaling: dict[str, Any]) -> int:
    """Returns the context that it gives. Windowed layers with parameters of their own keep them."""
    sets = _parameter_sets(config)
    chosen = [sets["full_attention"]] if "full_attention" in sets else list(sets.values())
    kind, before = scaling["rope_type"], getattr(config, _CONTEXT)
    original = scaling.get(_ORIGINAL) or chosen[0].get(_ORIGINAL) or before
    for parameters in chosen:
        for key in _SCALING_KEYS:
            parameters.pop(key, None)
        parameters.update({key: value for key, value in scaling.items() if key != _ORIGINAL})
        if kind in ("llama3", "yarn", "longrope"):
            parameters[_ORIGINAL] = original
    if hasattr(config, _ORIGINAL):  # where a config has it, it wins over the parameters'
        setattr(config, _ORIGINAL, original)
    if kind == "dynamic":  # it starts to scale at this length
        setattr(config, _CONTEXT, original)
    try:
        config.validate_rope()
    except Exception as error:  # each configuration class validates in its own way
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise BuildError(
            f"A {config.model_type} model does not take this --rope-scaling: {reason}."
        ) from error
    if "factor" in scaling:
        return int(original * scaling["factor"])
    return before if kind == "longrope" else original
