"""What /version and /status report."""

from typing import Any, Protocol, runtime_checkable

import msgspec

from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.options import Options, resolve
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.server.responses import Json
from tvm_stack.version import __version__

STATUS_PATH = "/status"

_KV_FLAGS = {"float32": "f32"} | {dtype: flag for flag, dtype in KV_DTYPES.items()}
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


@runtime_checkable
class _ArtifactRunner(Protocol):
    """A runner that was loaded from an artifact. A program may also bring its own."""

    choice: Any
    threads: int
    weight_format: str
    kv_format: str


def version_of(model: LanguageModel | TensorModel) -> Json:
    """`artifact` is null for a model that a program has put together itself."""
    return {"version": __version__, "artifact": msgspec.to_builtins(model.provenance)}


class Status:
    """What only a language model has."""

    def __init__(self, model: LanguageModel, default_temperature: float) -> None:
        self._engine = model._engine
        defaults = resolve(Options(temperature=default_temperature), model._processor.generation_defaults)
        self._fixed: Json = {
            "device": None,
            "weight_format": None,
            "kv_format": None,
            "kernels": None,
            "offload": msgspec.to_builtins(getattr(model.runner, "offload", None)),
            "defaults": {name: getattr(defaults, name) for name in _SAMPLING},
        }
        if isinstance(runner := model.runner, _ArtifactRunner):
            card, selection = runner.choice.card, runner.choice.selection
            self._fixed |= {
                "device": {
                    "target": runner.choice.library.target,
                    "name": card.name if card else None,
                    "threads": None if card else runner.threads,
                },
                "kernels": {
                    "state": selection.state,
                    "variants": dict(selection.variants),
                    "passed_over": list(selection.rejected),
                },
                "weight_format": runner.weight_format,
                "kv_format": _KV_FLAGS.get(runner.kv_format, runner.kv_format),
            }

    def now(self) -> Json:
        stats = self._engine.stats()
        return {
            **self._fixed,
            "kv_pages": {"used": stats.pages_used, "cached": stats.pages_cached, "total": stats.pages_total},
            "sequences": {"running": stats.running, "waiting": stats.waiting},
        }
