"""How an engine batches."""

from dataclasses import dataclass, field

from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.errors import RequestError

MAX_BATCH = 64  # rows in a tensor model's batch, by default
DRAFTS = ("none", "grammar", "ngram")  # the values of `draft` that name no artifact
POOLINGS = ("mean", "cls", "last", "max")  # the poolings that a user may name


@dataclass(frozen=True)
class EngineSettings:
    max_batch: int | None = None  # sequences at once; None means the device's default
    batch_wait: float = 0.0  # milliseconds that an idle engine waits for more requests
    step_tokens: int | None = None  # at most the runner's own limit, which is the default
    max_pause: float | None = None  # milliseconds that prompts may add to a step that also decodes
    pooling: str | None = None  # for an encoder whose checkpoint states none
    chat_template: str | None = None  # a source that takes the place of the artifact's own
    limits: MediaLimits = field(default_factory=MediaLimits)

    def __post_init__(self) -> None:
        for name, value, kind, low, high in (
            ("max_batch", 1 if self.max_batch is None else self.max_batch, int, 1, 4096),
            ("batch_wait", self.batch_wait, int | float, 0, 10_000),
            ("step_tokens", 1 if self.step_tokens is None else self.step_tokens, int, 1, 2**20),
            ("max_pause", 1 if self.max_pause is None else self.max_pause, int | float, 1, 3_600_000),
        ):
            if not isinstance(value, kind) or not low <= value <= high:
                raise RequestError(f"{name} must be from {low} to {high}, but is {value!r:.40}.", name)
        if self.pooling not in (None, *POOLINGS):
            message = f"pooling must be one of {', '.join(POOLINGS)}, but is {self.pooling!r:.40}."
            raise RequestError(message, "pooling")
