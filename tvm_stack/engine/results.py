"""What a request gives back."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tvm_stack.runtime.batch import TokenLogprob as TokenLogprob

FinishReason = Literal["stop", "length"]


class Answer(str):
    """An answer's content, with the reasoning and the calls that came with it."""

    reasoning: str
    tool_calls: list[dict[str, Any]]  # as OpenAI's API gives them, with the arguments as JSON text

    def __new__(cls, content: str = "", reasoning: str = "", calls: Sequence[tuple[str, str]] = ()) -> Self:
        answer = super().__new__(cls, content)
        answer.reasoning = reasoning
        answer.tool_calls = [
            {"id": call_id(), "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
        return answer

    @property
    def message(self) -> dict[str, Any]:
        """The turn, to add to the conversation."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": str(self)} | {
            key: part for key, part in parts.items() if part
        }


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class Completion:
    """An answer and its details."""

    text: str  # without the end token or the stop string, but with a chat's markup
    token_ids: list[int]  # every sampled token, the end token too
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: Sequence[TokenLogprob] | None  # one for each of token_ids
    prompt_logprobs: Sequence[TokenLogprob | None] | None  # nothing predicts the first token: it has None
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    prefill_seconds: float  # from submission to the first token, with any wait in the queue
    decode_seconds: float  # from the first token to the last
    stop_reason: str | int | None = None  # the stop string or the id in stop_token_ids that ended it
    answer: Answer = field(default_factory=Answer)  # the text taken apart; only the Python API fills it in
