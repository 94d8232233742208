"""An answer as a response object, or as the events that build one."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

from tvm_stack.engine.results import Completion
from tvm_stack.server.generation.blocks import Block, BlockReply, packed
from tvm_stack.server.generation.reply import Prepared, event
from tvm_stack.server.responses import Json, StatusError, error_body

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _Place(NamedTuple):
    """Where an item keeps its text."""

    key: str  # the item's list of parts
    part_type: str
    part_event: str
    text_event: str


_ANSWER = _Place("content", "output_text", "content_part", "output_text")
_REASONING = _Place("content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Place("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class ResponseReply(BlockReply):
    def __init__(
        self, repeated: Mapping[str, object], summary: bool, packs: bool, prepared: Prepared
    ) -> None:
        """`repeated` are the request's fields that a response shows.

        With `summary` the reasoning is given as its own summary, since such a client shows nothing else.
        If it `packs`, the reasoning is also in `encrypted_content`.
        """
        super().__init__(prepared)
        self._repeated, self._packs = repeated, packs
        self._places = {"text": _ANSWER, "reasoning": _SUMMARY if summary else _REASONING}
        self._created = int(time.time())
        self._numbers = count()

    def ending(self, failure: StatusError | None) -> Iterator[bytes]:
        if failure is None:
            return
        error = error_body(failure.status, str(failure), code=failure.code)["error"]
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(failure.status, "server_error")
        failed = self._response("failed") | {"error": {"code": code, "message": error["message"]}}
        # OpenAI's types describe the flat fields, and its client raises only on the nested ones.
        for data in (
            *(() if self._begun else self._begin()),
            self._event("error", code=error["code"], message=error["message"], param=None, error=error),
            self._event("response.failed", response=failed),
        ):
            yield from event(data, named=True)

    def _begin(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if place := self._places.get(block.kind):
            yield self._of_block(block, f"{place.part_event}.added", part=_part(place, ""))

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if place := self._places.get(block.kind):
            yield self._of_block(block, f"{place.text_event}.delta", delta=text, **_logprobs(place))
        else:
            yield self._of_block(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        text = block.text
        if place := self._places.get(block.kind):
            yield self._of_block(block, f"{place.text_event}.done", text=text, **_logprobs(place))
            yield self._of_block(block, f"{place.part_event}.done", part=_part(place, text))
        else:
            yield self._of_block(block, "function_call_arguments.done", name=block.name, arguments=text)
        yield self._event("response.output_item.done", output_index=block.index, item=self._done(block))

    def _finish(self, completion: Completion) -> Iterator[Json]:
        response = self._answer(completion)
        yield self._event(f"response.{response['status']}", response=response)

    def _answer(self, completion: Completion) -> Json:
        prompt, generated = len(completion.prompt_token_ids), len(completion.token_ids)
        whole = completion.finish_reason == "stop"
        return self._response("completed" if whole else "incomplete") | {
            "completed_at": int(time.time()) if whole else None,
            "incomplete_details": None if whole else {"reason": "max_output_tokens"},
            "output": [self._done(block) for block in self._blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(completion)},
                "total_tokens": prompt + generated,
            },
        }

    def _response(self, status: str) -> Json:
        params = self._request.params
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model,
            "output": [],
            **dict.fromkeys(("usage", "error", "incomplete_details", "previous_response_id")),
            "store": False,
            "background": False,
            "truncation": "disabled",
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self._repeated,
        }

    def _done(self, block: Block) -> Json:
        item = self._item(block, "incomplete" if block.cut_off else "completed")
        if not (place := self._places.get(block.kind)):
            return item | {"arguments": block.text}
        if block.kind == "reasoning" and self._packs:
            item["encrypted_content"] = packed(block.text)
        return item | {place.key: [_part(place, block.text)]}

    def _item(self, block: Block, status: str) -> Json:
        """Without its text."""
        item = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": []}
        return item | {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": "",
        }

    def _of_block(self, block: Block, kind: str, **fields: object) -> Json:
        if place := self._places.get(block.kind):
            fields[f"{place.key}_index"] = 0
        return self._event(f"response.{kind}", item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(place: _Place, text: str) -> Json:
    part: Json = {"type": place.part_type, "text": text}
    return part | {"annotations": [], "logprobs": []} if place is _ANSWER else part


def _logprobs(place: _Place) -> Json:
    return {"logprobs": []} if place is _ANSWER else {}
