"""An answer as a message, or as the events that build one."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import msgspec

from tvm_stack.engine.results import Completion
from tvm_stack.server.generation.blocks import Block, BlockReply, packed
from tvm_stack.server.generation.reply import Prepared, event
from tvm_stack.server.responses import Json, StatusError, anthropic_error_body


class MessageReply(BlockReply):
    def __init__(self, streamed: Collection[str], omits_thinking: bool, prepared: Prepared) -> None:
        """The input of the `streamed` tools is sent as it is written, and that of others once it is whole."""
        super().__init__(prepared)
        self._streamed, self._omits_thinking = streamed, omits_thinking

    def ending(self, failure: StatusError | None) -> Iterator[bytes]:
        if failure is not None:
            yield from event(anthropic_error_body(failure.status, str(failure)), named=True)

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "text":
            yield _delta(block, "text_delta", text=text)
        elif block.kind == "reasoning" and not self._omits_thinking:
            yield _delta(block, "thinking_delta", thinking=text)
        elif block.kind == "call" and block.name in self._streamed:
            yield _delta(block, "input_json_delta", partial_json=text)
        else:
            yield {"type": "ping"}  # or a client would take a long silence for a lost connection

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", signature=self._signature(block))
        elif block.kind == "call" and block.name not in self._streamed:
            yield _delta(block, "input_json_delta", partial_json=_input(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _finish(self, completion: Completion) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(completion), "usage": self._usage(completion)}
        yield {"type": "message_stop"}

    def _answer(self, completion: Completion) -> Json:
        content = [self._full(block) for block in self._blocks]
        return (
            self._message() | self._stop(completion) | {"content": content, "usage": self._usage(completion)}
        )

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(None),
        }

    def _full(self, block: Block) -> Json:
        if block.kind == "text":
            return _empty(block) | {"text": block.text}
        if block.kind == "call":
            return _empty(block) | {"input": msgspec.Raw(_input(block))}
        shown = "" if self._omits_thinking else block.text
        return _empty(block) | {"thinking": shown, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        """It is never empty, or clients would leave the block out of later turns."""
        return packed(block.text if self._omits_thinking else "")

    def _stop(self, completion: Completion) -> Json:
        params = self._request.params
        sequence: object = None
        if completion.finish_reason == "length":
            full = params.max_tokens is not None and len(completion.token_ids) < params.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif completion.stop_reason in params.stop:
            reason, sequence = "stop_sequence", completion.stop_reason
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, completion: Completion | None) -> Json:
        cached = self._request.cached_tokens or 0
        usage: Json = {
            "input_tokens": len(self._request.given) - cached,  # Anthropic's counts add up to the prompt
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(completion.token_ids) if completion else 0,
        }
        if completion:
            usage["output_tokens_details"] = {"thinking_tokens": self._reasoning_tokens(completion)}
        return usage


def _empty(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": {}}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _input(block: Block) -> str:
    """A call's input must be an object, so other text is wrapped in the way that Anthropic recommends."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.encode(msgspec.json.decode(block.text, type=dict)).decode()
    return msgspec.json.encode({"INVALID_JSON": block.text}).decode()
