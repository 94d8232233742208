"""A GGUF file's sampling settings, under the keys of Transformers' generation_config.json."""

import math
from typing import Any

from tvm_stack.checkpoints.gguf.file import GgufFile
from tvm_stack.errors import SourceError, UnsupportedModelError

_PREFIX = "general.sampling."
# In the order that we apply them: each sampler's name in `sequence`, its key, and its idle value.
_SAMPLERS = {
    "penalties": ("penalty_repeat", 1),
    "temperature": ("temp", 1),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0),
}
_ALIASES = {"temp": "temperature", "nucleus": "top_p", "topk": "top_k", "topp": "top_p", "minp": "min_p"}
_IDLE = ("mirostat_tau", "mirostat_eta", "xtc_threshold")  # they only tune samplers that are refused


def gguf_generation(file: GgufFile) -> dict[str, Any]:
    stated = {key.removeprefix(_PREFIX): x for key, x in file.metadata.items() if key.startswith(_PREFIX)}
    for key, value in stated.items():
        if key != "sequence" and not (isinstance(value, int | float) and math.isfinite(value)):
            raise SourceError(f"{file.path} has {_PREFIX}{key} = {value!r}, not a number. Convert it again.")
    known = ("sequence", "penalty_last_n", *_IDLE, *(key for key, _ in _SAMPLERS.values()))
    for key, value in stated.items():
        if key not in known and not (key in ("mirostat", "xtc_probability") and value == 0):
            raise _refusal(file, key)

    values = {name: round(stated.get(key, idle), 6) for name, (key, idle) in _SAMPLERS.items()}  # from f32
    values["top_k"] = max(values["top_k"], 0)
    if stated.get("sequence"):
        _follow_sequence(file, str(stated["sequence"]), values)
    window, context = (
        stated.get("penalty_last_n", -1),
        file.metadata.get(f"{file.architecture}.context_length"),
    )
    penalty = values.pop("penalties")
    if penalty != 1 and 0 < window < (context or math.inf):  # ours sees the whole text
        raise _refusal(file, "penalty_last_n")

    generation: dict[str, Any] = {"repetition_penalty": penalty} if penalty != 1 and window else {}
    if values["temperature"] <= 0:
        generation["do_sample"] = False
    elif stated.keys() & {"temp", "top_k", "top_p", "min_p"}:
        generation |= {"do_sample": True} | {name: x for name, x in values.items() if x != _SAMPLERS[name][1]}
    rows = len(file.metadata.get("tokenizer.ggml.tokens", ()))
    if suppressed := [n for n in file.metadata.get("tokenizer.ggml.suppress_tokens", ()) if 0 <= n < rows]:
        generation["suppress_tokens"] = suppressed
    return generation


def _follow_sequence(file: GgufFile, sequence: str, values: dict[str, float]) -> None:
    """Turns off the samplers that `sequence` leaves out. The rest must come in an order that equals ours."""
    names = [_ALIASES.get(name, name) for name in sequence.lower().replace("-", "_").split(";")]
    for name, (_, idle) in _SAMPLERS.items():
        values[name] = values[name] if name in names else idle
    active = [name for name in names if name in _SAMPLERS and values[name] != _SAMPLERS[name][1]]
    ours = [name for name in _SAMPLERS if name in active]
    # The k best tokens are the same at any temperature.
    swapped = [{"top_k": "temperature", "temperature": "top_k"}.get(name, name) for name in ours]
    if active != ours and not (active == swapped and {"top_k", "temperature"} <= set(active)):
        raise _refusal(file, "sequence")


def _refusal(file: GgufFile, key: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{file.path} has the setting {_PREFIX}{key} = {file.metadata[_PREFIX + key]}, which the sampler "
        f"cannot follow. Make a copy without it: `gguf-new-metadata --remove-metadata {_PREFIX}{key} IN OUT`."
    )
