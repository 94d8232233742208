"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's natural log probability under the model, before temperature, top-k and top-p."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids at this position, likeliest first


@dataclass(frozen=True)
class Completion:
    """An answer and its details."""

    text: str  # without the end token or the stop string
    token_ids: list[int]  # every sampled token, the end token too
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: Sequence[TokenLogprob] | None  # one for each of token_ids
    prompt_logprobs: Sequence[TokenLogprob | None] | None  # nothing predicts the first token: it has None
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    prefill_seconds: float  # from submission to the first token, with any wait in the queue
    decode_seconds: float  # from the first token to the last
    stop_reason: str | int | None = None  # the stop string or the id in stop_token_ids that ended it
