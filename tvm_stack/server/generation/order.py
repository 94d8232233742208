"""Turns a request's body into the engine's requests, in stages between which the server can refuse it."""

import sys
from collections.abc import Callable
from dataclasses import replace

from tvm_stack.engine.input_processor import InputProcessor, Plan
from tvm_stack.engine.options import Options
from tvm_stack.engine.request import Request
from tvm_stack.engine.sampling.scores import SCORE_BYTES
from tvm_stack.errors import RequestError
from tvm_stack.server.admission import HELD_BYTES
from tvm_stack.server.generation.body import Body, of_prompt
from tvm_stack.server.generation.reply import Prepared, Prompt, Reply

# These are about what Python holds for each.
_SEQUENCE_BYTES, _TOKEN_BYTES, _BIAS_BYTES = 4096, 8, 128


class Order:
    """Call `read`, then `make_plan` if it `has_grammar`, then `reply`. It keeps nothing else of the body."""

    _options: Options
    _new_reply: Callable[[Prepared], Reply]
    _plan: Plan

    def __init__(self, processor: InputProcessor, model_name: str) -> None:
        self.held_bytes = 0  # what the requests will take before they generate anything
        self.abandoned = False  # another thread sets it, to stop the work between prompts
        self.spellings: dict[str, str] = {}  # for the errors of every stage
        self._processor, self._model_name = processor, model_name
        self._prompts: list[Prompt] = []
        self._n, self._streaming = 1, False
        self._file_bytes = 0  # of `held_bytes`; the limit on a body bounds these

    @property
    def has_grammar(self) -> bool:
        return self._prompts[0].task.grammar is not None

    def read(self, body: Body, default_temperature: float, share_prefixes: bool) -> None:
        self.spellings.update(body.spellings())
        self._options = body.options(default_temperature, share_prefixes)
        self._n, self._streaming = body.choices(), body.stream
        for prompt in body.prompts(self._processor, self._options):
            self._add(prompt)
            if self.abandoned:
                raise RequestError("The client has gone.")
        self._new_reply, kept = body.reply_maker()
        stops = [stop] if isinstance(stop := self._options.get("stop"), str) else stop or []
        self.held_bytes += (
            kept
            + _BIAS_BYTES * (len(body.logit_bias) + len(body.stop_token_ids or ()))
            + 2 * sum(map(sys.getsizeof, stops))
        )
        if grammar := self._prompts[0].task.grammar:
            self.held_bytes += sys.getsizeof(grammar.source)
        else:
            self.make_plan()
        self._check_size("prompt")

    def make_plan(self) -> None:
        self._plan = self._processor.plan(self._options, self._prompts[0].task)
        if self._plan.grammar:
            self.held_bytes += self._plan.grammar.held_bytes
            self._check_size("response_format")

    def reply(self) -> Reply:
        processor, choices = self._processor, list[tuple[Prompt, Request]]()
        # A whole answer waits for every choice, so only a prompt's first need score it.
        shares_scores = self._plan.params.prompt_logprobs is not None and not self._streaming
        unscored = replace(self._plan, params=replace(self._plan.params, prompt_logprobs=None))
        for index, prompt in enumerate(self._prompts):
            for choice in range(self._n):
                follows = shares_scores and choice > 0
                with of_prompt(index, len(self._prompts)):
                    request = processor.request(prompt.task, unscored if follows else self._plan, choice)
                if follows:
                    request.prompt_logprobs = choices[-1][1].prompt_logprobs
                request.leads = not choices
                choices.append((prompt, request))
        return self._new_reply(
            Prepared(choices, processor.tokenizer, self._model_name, self._streaming, self.held_bytes)
        )

    def _add(self, prompt: Prompt) -> None:
        self._prompts.append(prompt)
        task, echo = prompt
        alternatives = self._options.get("prompt_logprobs")
        scores = 0 if alternatives is None else SCORE_BYTES * (1 + alternatives)
        shared = _TOKEN_BYTES * len(task.ids) + (sum(map(sys.getsizeof, echo)) if echo else 0)
        self.held_bytes += shared + self._n * (_SEQUENCE_BYTES + (_TOKEN_BYTES + scores) * len(task.ids))
        self.held_bytes += task.file_bytes
        self._file_bytes += task.file_bytes
        self._check_size(task.field)

    def _check_size(self, field: str) -> None:
        if self.held_bytes - self._file_bytes > HELD_BYTES:  # not a 429: no wait would help
            raise RequestError(
                f"The request's prompts, choices, logprobs and schemas would take more than {HELD_BYTES} "
                "bytes of the server's memory, which is the limit. Split it into several requests.",
                field,
            )
