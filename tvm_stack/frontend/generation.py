"""What a checkpoint's generation_config.json asks of each answer."""

from pathlib import Path
from typing import Any

from tvm_stack.engine.options import CHECKPOINT_SETTINGS, resolve
from tvm_stack.errors import RequestError, SourceError
from tvm_stack.frontend.hub import read_json


def end_token_ids(checkpoint: Path) -> list[int]:
    config = _read_json(checkpoint / "config.json")
    sections = (config, config.get("text_config") or {}, _read_json(checkpoint / "generation_config.json"))
    return [token for section in sections for token in _end_ids(section, checkpoint)]


def _end_ids(section: dict[str, Any], checkpoint: Path) -> list[int]:
    value = section.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise SourceError(
            f"eos_token_id in {checkpoint} is {value!r}, but must be an integer or a list of them. "
            "Correct config.json or generation_config.json."
        )
    return ids


def generation_defaults(checkpoint: Path, vocab_size: int) -> dict[str, float]:
    generation = _read_json(checkpoint / "generation_config.json")
    if generation.get("do_sample") is False:  # only its penalty is in force
        generation = {"repetition_penalty": generation.get("repetition_penalty")}
    try:
        defaults = {
            name: float(generation[name]) for name in CHECKPOINT_SETTINGS if generation.get(name) is not None
        }
        resolve({}, defaults)  # a bad default would otherwise fail every request
    except (RequestError, TypeError, ValueError, OverflowError) as error:
        path = checkpoint / "generation_config.json"
        raise SourceError(f"{path} has a bad sampling setting ({error}). Correct or remove it.") from error
    return {"temperature": 1.0} | defaults if generation.get("do_sample") else defaults


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
