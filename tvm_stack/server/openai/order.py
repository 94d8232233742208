"""Turns a request's body into the engine's requests, in stages between which the server can refuse it."""

import sys

from tvm_stack.engine.input_processor import InputProcessor, Plan, Task
from tvm_stack.engine.options import Options
from tvm_stack.engine.sampling.scores import SCORE_BYTES
from tvm_stack.engine.structured.grammar import answer_grammar
from tvm_stack.errors import RequestError
from tvm_stack.server.admission import HELD_BYTES
from tvm_stack.server.openai.choices import ChatChoice, Choice, Echo, TextChoice, echo_of
from tvm_stack.server.openai.protocol import Body, ChatBody, CompletionBody
from tvm_stack.server.openai.replies import Reply, ReplyFormat

# These are about what Python holds for each.
_SEQUENCE_BYTES, _TOKEN_BYTES, _BIAS_BYTES = 4096, 8, 128


class Order:
    """Call `read`, then `make_plan` if it `has_grammar`, then `reply`. It keeps nothing else of the body."""

    _options: Options
    _format: ReplyFormat
    _plan: Plan

    def __init__(self, processor: InputProcessor, model_name: str) -> None:
        self.held_bytes = 0  # what the requests will take before they generate anything
        self.abandoned = False  # another thread sets it, to stop the work between prompts
        self._processor, self._model_name = processor, model_name
        self._tasks: list[tuple[Task, Echo | None]] = []

    @property
    def has_grammar(self) -> bool:
        return self._tasks[0][0].grammar is not None

    def read(self, body: Body, default_temperature: float, share_prefixes: bool) -> None:
        self._options, self._format = body.options(default_temperature, share_prefixes), ReplyFormat.of(body)
        if isinstance(body, ChatBody):
            self._add(self._processor.chat_task(body.messages, body.settings()), None)
        else:
            assert isinstance(body, CompletionBody)
            self._read_prompts(body)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self.held_bytes += _BIAS_BYTES * len(body.logit_bias) + 2 * sum(map(sys.getsizeof, stops))
        if grammar := self._tasks[0][0].grammar:
            self.held_bytes += sys.getsizeof(grammar.source)
        else:
            self.make_plan()
        self._check_size("prompt")

    def make_plan(self) -> None:
        self._plan = self._processor.plan(self._options, self._tasks[0][0])
        if self._plan.grammar:
            self.held_bytes += self._plan.grammar.held_bytes
            self._check_size("response_format")

    def reply(self) -> Reply:
        processor, choices = self._processor, list[Choice]()
        for index, (task, echo) in enumerate(self._tasks):
            for choice in range(self._format.n):
                try:
                    request = processor.request(task, self._plan, choice)
                except RequestError as error:
                    raise _of_prompt(error, index, len(self._tasks)) from None
                request.leads = not choices
                if task.new_parser:
                    choices.append(ChatChoice(request, processor.tokenizer, task.new_parser()))
                else:
                    choices.append(TextChoice(request, processor.tokenizer, echo))
        return Reply(self._format, choices, self._model_name, self.held_bytes)

    def _read_prompts(self, body: CompletionBody) -> None:
        grammar, prompts = answer_grammar(body.response_format), body.prompts()
        for index, prompt in enumerate(prompts):
            try:
                task = self._processor.text_task(prompt, grammar)
            except RequestError as error:
                raise _of_prompt(error, index, len(prompts)) from None
            self._add(task, echo_of(prompt, task.ids, self._processor.tokenizer) if body.echo else None)
            if self.abandoned:
                raise RequestError("The client has gone.")

    def _add(self, task: Task, echo: Echo | None) -> None:
        self._tasks.append((task, echo))
        alternatives = self._options.get("prompt_logprobs")
        scores = 0 if alternatives is None else SCORE_BYTES * (1 + alternatives)
        shared = _TOKEN_BYTES * len(task.ids) + (sum(map(sys.getsizeof, echo)) if echo else 0)
        self.held_bytes += shared + self._format.n * (
            _SEQUENCE_BYTES + (_TOKEN_BYTES + scores) * len(task.ids)
        )
        self._check_size(task.field)

    def _check_size(self, field: str) -> None:
        if self.held_bytes > HELD_BYTES:  # not a 429: no wait would help
            raise RequestError(
                f"The request's prompts, choices, logprobs and schemas would take more than {HELD_BYTES} "
                "bytes of the server's memory, which is the limit. Split it into several requests.",
                field,
            )


def _of_prompt(error: RequestError, index: int, count: int) -> RequestError:
    if error.field == "prompt" and count > 1:
        return RequestError(f"prompt[{index}]: {error}", f"prompt[{index}]")
    return error
