"""What a checkpoint's generation settings ask of each answer. Each is followed, idle, or refused by name."""

import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from tvm_stack.artifact.text import GenerationRules
from tvm_stack.checkpoints.hub import read_json
from tvm_stack.engine.options import CHECKPOINT_SETTINGS, resolve
from tvm_stack.errors import RequestError, SourceError, UnsupportedModelError

# Settings that change an answer in ways that the engine lacks, with the values that ask for nothing.
REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "constraints": (),
    "force_words_ids": (),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "top_h": (),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "token_healing": (False,),
    "watermarking_config": (),
    "max_time": (),
    "assistant_ensemble_weight": (),
}
IDLE = (
    # Only beam search reads these.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    # These choose how the same tokens are computed.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
    *("use_mtp", "speculation_type", "is_assistant", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    # These shape what Transformers returns. Here the request does, with `n` and `logprobs`.
    *("num_return_sequences", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    "pad_token_id",  # no prompt is padded
    "remove_invalid_values",  # logits that are not finite fail their request
    *("transformers_version", "_from_model_config"),
)
_STARTS = ("decoder_start_token_id", "bos_token_id")  # an encoder-decoder writes from the first that it has
FOLLOWED = (
    *CHECKPOINT_SETTINGS,
    *GenerationRules.__struct_fields__,
    *("do_sample", "eos_token_id", "bad_words_ids", "suppress_tokens"),
    *_STARTS,
)

_USUAL_LENGTH = 20  # Transformers' own default, which its old releases wrote into every config


class _Extra(msgspec.Struct):
    """The settings that the artifact stores in another form."""

    do_sample: bool | None = None
    bad_words_ids: list[tuple[int, ...]] = []
    suppress_tokens: list[int] = []


def end_token_ids(checkpoint: Path) -> list[int]:
    config = _read_json(checkpoint / "config.json")
    sections = (config, config.get("text_config") or {}, _read_json(checkpoint / "generation_config.json"))
    return [token for section in sections for token in _end_ids(section, checkpoint)]


def generation_settings(
    checkpoint: Path, vocab_size: int, end_ids: Collection[int], encoder_decoder: Any = None
) -> tuple[dict[str, float], GenerationRules]:
    """The defaults of a request's sampling settings, and the rules beside them.

    `encoder_decoder` is such a model's Transformers config. It is greedy unless its settings say otherwise.
    """
    path, settings = _settings(checkpoint, encoder_decoder)
    if encoder_decoder:
        settings.setdefault("do_sample", False)
        if (beams := settings.pop("num_beams", 1)) != 1:  # most of them ask for it
            warnings.warn(
                f"{path} asks for a search with {beams!r:.20} beams, which the engine lacks. The artifact "
                "writes what Transformers does with num_beams=1.",
                stacklevel=2,
            )
    for name, neutral in REFUSED.items():
        if name in settings and settings[name] not in neutral:
            raise UnsupportedModelError(
                f"{path} sets {name} to {settings[name]!r:.60}, which the engine cannot follow. "
                "To generate without it, remove it from that file, in a copy of the checkpoint."
            )
    try:
        extra = msgspec.convert(settings, _Extra)
        defaults, rules = _defaults(settings, extra), _rules(settings, extra, vocab_size, end_ids)
        resolve({"stop": rules.stop_strings}, defaults)  # a bad one would otherwise fail every request
    except (RequestError, msgspec.ValidationError, ValueError) as error:
        raise SourceError(f"{path} has a bad generation setting ({error}). Correct or remove it.") from error
    return defaults, rules


def decoder_start(checkpoint: Path, config: Any, vocab_size: int) -> int:
    path, settings = _settings(checkpoint, config)
    token = next((settings[name] for name in _STARTS if name in settings), None)
    if type(token) is not int or not 0 <= token < vocab_size:
        raise SourceError(
            f"{path} gives {token!r:.40} as the decoder_start_token_id, from which this model writes. "
            f"Set it to a token id from 0 to {vocab_size - 1}."
        )
    return token


def _settings(checkpoint: Path, encoder_decoder: Any = None) -> tuple[Path, dict[str, Any]]:
    """Without a file of their own, Transformers takes them from config.json."""
    if (path := checkpoint / "generation_config.json").exists():
        sections = [read_json(path)]
    else:
        config = _read_json(path := checkpoint / "config.json")
        inner = (config.get(name) for name in ("decoder", "generator", "text_config"))
        sections = [next((each for each in inner if each and isinstance(each, dict)), {}), config]
        # Its class may have defaults for these.
        sections.insert(
            0, {name: getattr(encoder_decoder, name, None) for name in (*_STARTS, "forced_eos_token_id")}
        )
    return path, {name: value for each in sections for name, value in each.items() if value is not None}


def _defaults(settings: dict[str, Any], extra: _Extra) -> dict[str, float]:
    if extra.do_sample is False:  # only its penalty is in force
        settings = {"temperature": 0, "repetition_penalty": settings.get("repetition_penalty")}
    elif extra.do_sample:
        settings = {"temperature": 1} | settings
    defaults = {}
    for name in CHECKPOINT_SETTINGS:
        if (value := settings.get(name)) is not None:
            if type(value) not in (int, float) or not abs(value) < 2**53:
                raise ValueError(f"{name} must be a number, but is {value!r:.40}")
            defaults[name] = float(value)
    return defaults


def _rules(
    settings: dict[str, Any], extra: _Extra, vocab_size: int, ends: Collection[int]
) -> GenerationRules:
    fields = {name: settings[name] for name in GenerationRules.__struct_fields__ if name in settings}
    for name in ("stop_strings", "forced_eos_token_id"):
        if isinstance(fields.get(name), str | int):
            fields[name] = [fields[name]]
    if fields.get("max_length") == _USUAL_LENGTH:
        del fields["max_length"]
    if isinstance(biases := fields.get("sequence_bias"), list):  # JSON cannot hold an infinite bias
        bans = [pair for pair in biases if isinstance(pair, list) and pair[1:] == [-math.inf]]
        fields["sequence_bias"] = [pair for pair in biases if pair not in bans]
        extra.bad_words_ids += msgspec.convert([pair[0] for pair in bans], list[tuple[int, ...]])
    rules = msgspec.convert(fields, GenerationRules)

    def known(tokens: Collection[int]) -> tuple[int, ...]:
        """Transformers passes over other ids in these lists."""
        return tuple(token for token in tokens if 0 <= token < vocab_size)

    words = [word for word in extra.bad_words_ids if len(word) != 1 or word[0] not in ends]
    rules = msgspec.structs.replace(
        rules,
        banned=(*words, *((token,) for token in known(extra.suppress_tokens))),
        begin_suppress_tokens=known(rules.begin_suppress_tokens),
    )
    if not rules.fits(vocab_size):
        raise ValueError(
            "bad_words_ids, sequence_bias and the forced tokens need token ids "
            f"from 0 to {vocab_size - 1}, and each word needs at least one"
        )
    return rules


def _end_ids(section: dict[str, Any], checkpoint: Path) -> list[int]:
    value = section.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise SourceError(
            f"eos_token_id in {checkpoint} is {value!r}, but must be an integer or a list of them. "
            "Correct config.json or generation_config.json."
        )
    return ids


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
