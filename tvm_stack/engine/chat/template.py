"""The model's own chat template, rendered as Transformers renders it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import UndefinedError

from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.attachments import MARK, NOUNS, Attachment, as_parts, as_text, joined, marked_in
from tvm_stack.engine.chat.formats import with_stated
from tvm_stack.engine.chat.history import adapted, with_defaults
from tvm_stack.engine.chat.markup import Start
from tvm_stack.engine.chat.sandbox import Template, TooLongError
from tvm_stack.engine.chat.tools import earlier_calls
from tvm_stack.engine.chat.trials import Format, derive, start_of
from tvm_stack.engine.structured.schemas import check_size
from tvm_stack.engine.text.limits import longest_prompt, too_long
from tvm_stack.errors import RequestError

Message = Mapping[str, Any]

MAX_KWARGS_BYTES = 2**18

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = {
    *("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "range", "namespace"),
    *(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "  # the space shows whether the template trims the message


@dataclass(frozen=True)
class ChatSettings:
    """The fields of a chat request that shape its prompt and its answer, as unchecked JSON values."""

    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    response_format: Any = None
    chat_template_kwargs: Any = None
    add_generation_prompt: Any = None  # by default, true unless the last message is continued
    continue_final_message: Any = None
    reasoning_effort: Any = None
    structured_outputs: Any = None


class Chat(NamedTuple):
    """What a template reads."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None
    variables: dict[str, Any]  # add_generation_prompt, and the request's own
    continues: bool = False  # the prompt ends inside the last message
    attachments: Sequence[Attachment] = ()  # what the marks in the messages stand for


class Spellings(NamedTuple):
    """Those of a model's tokens that bear on its markup."""

    ends: frozenset[str]  # these end an answer
    added: Collection[str]


class ChatTemplate:
    def __init__(self, source: str, text: TextInfo, spellings: Spellings, max_context: int) -> None:
        self.source = source
        self._text, self._spellings, self._special_tokens = text, spellings, text.special_tokens
        self._max_context, self._longest = max_context, longest_prompt(max_context)

    @cached_property
    def format(self) -> Format:
        ends, added = self._spellings
        derived = derive(self._render, self.source, ends, added)
        stated = self._text.response_template
        return with_stated(derived, stated, ends) if stated else derived

    def check(self, messages: Sequence[Message], tools: list[Any] | None, settings: ChatSettings) -> Chat:
        """`tools` are checked already."""
        # A template may drop earlier reasoning, so this is only a first bound.
        if (length := _length(messages)) > 2 * self._longest:
            raise too_long(f"{length} characters", self._max_context, "messages")
        plain = [self._plain(message, f"messages[{index}]") for index, message in enumerate(messages)]
        return Chat(plain, tools, self._variables(settings), bool(settings.continue_final_message))

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's next turn."""
        prompt = (
            self._with_placeholders(chat) if chat.attachments else self._written(*self._adapted(chat), chat)
        )
        return _continued(prompt) if chat.continues else prompt

    def shown(self, chat: Chat) -> list[Attachment]:
        """In the prompt's order, since a template may move a message."""
        shown = marked_in(self._written(*self._adapted(chat), chat), chat.attachments)
        if lost := next(
            (each for each in chat.attachments if all(each is not other for other in shown)), None
        ):
            raise RequestError(
                f"{lost.field} is a {NOUNS[lost.modality]} in a message that the model's chat template "
                "leaves out. Put it in a message from the user.",
                lost.field,
            )
        return shown

    def _with_placeholders(self, chat: Chat) -> str:
        """Many templates take parts only from the user. Other roles then get what is written for those."""
        (plain, tools), placeholders = self._adapted(chat), self._text.media.placeholders
        bare = self._written(plain, tools, chat)
        wanted = Counter(each.modality for each in marked_in(bare, chat.attachments))

        def in_form(message: dict[str, Any], parted: Collection[str]) -> dict[str, Any]:
            if not isinstance(text := message["content"], str) or not MARK.search(text):
                return message
            if message["role"] in parted:
                return message | {"content": as_parts(text, chat.attachments)}
            return message | {"content": as_text(text, chat.attachments, self._spelling)}

        failure = None
        for parted in ({message["role"] for message in plain}, {"user"}):
            try:
                prompt = self._written([in_form(message, parted) for message in plain], tools, chat)
            except RequestError as error:
                failure = error
                continue
            if all(
                prompt.count(text) - bare.count(text) == wanted[key] for key, text in placeholders.items()
            ):
                return prompt
        raise failure or RequestError(
            f"The chat template does not write {' and '.join(placeholders[key] for key in wanted)} for each "
            "such part. Load the model with a template that does, by --chat-template.",
            "messages",
        )

    def _spelling(self, modality: Modality) -> str:
        placeholder = self._text.media.placeholders[modality]
        parts = [{"type": "text", "text": "probe_a"}, {"type": modality}, {"type": "text", "text": "probe_b"}]
        prompt = self._written([{"role": "user", "content": parts}], None, Chat([], None, {}))
        between = prompt.partition("probe_a")[2].partition("probe_b")[0]
        return between if placeholder in between else placeholder

    def _adapted(self, chat: Chat) -> tuple[list[dict[str, Any]], list[Any] | None]:
        plain, tools = chat.messages, chat.tools
        if chat.continues:
            plain = [*plain[:-1], plain[-1] | {"content": plain[-1]["content"] + _CUT}]
        habits, calls = self.format.habits, self.format.markup.calls
        has_calls = any("tool_calls" in message for message in plain)
        if not calls and (tools or (has_calls and not habits.writes_calls)):
            raise RequestError(
                "This model cannot use tools here: the markup of its calls could not be derived from its "
                "chat template. Leave tools and calls out, or load it with another by --chat-template.",
                "tools" if tools else "messages",
            )
        return adapted(plain, tools, habits, calls[0] if calls else None)

    def _written(self, plain: Sequence[Message], tools: list[Any] | None, chat: Chat) -> str:
        variables = chat.variables
        try:
            try:
                return self._render(plain, tools, variables)
            except (TypeError, UndefinedError):
                if not tools:
                    raise
                return self._render(plain, with_defaults(tools), variables)
        except TooLongError as error:
            raise too_long(f"more than {self._longest} characters", self._max_context, "messages") from error
        except Exception as error:  # a template is a program, and can fail in any way
            given = " and chat_template_kwargs" if len(variables) > 1 else ""
            raise RequestError(
                f"The model's chat template failed on these messages{given}: {error!s:.500}", "messages"
            ) from error

    def start(self, prompt: str, chat: Chat) -> Start:
        markup = self.format.markup
        reasoning = markup.reasoning
        if chat.continues and (text := chat.messages[-1]["content"]).strip():
            opened = reasoning and reasoning.open.strip() in text.rpartition(reasoning.close.strip())[2]
            return Start.IN_REASONING if opened else Start.IN_CONTENT
        start = start_of(prompt, markup)
        off = any(chat.variables.get(name) is False for name in self.format.switches or ("enable_thinking",))
        return Start.ANSWER if start is Start.OPEN and off and not markup.in_parts else start

    def _render(self, messages: Sequence[Message], tools: object, variables: Mapping[str, Any]) -> str:
        given = {"messages": messages, "tools": tools, "documents": None}
        return self._template.render({**self._special_tokens, **given, **variables})

    @cached_property
    def _template(self) -> Template:
        return Template(self.source, self._longest)

    def _variables(self, settings: ChatSettings) -> dict[str, Any]:
        field, kwargs = "chat_template_kwargs", settings.chat_template_kwargs
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, dict):
            raise RequestError(f"{field} must be an object, but is {kwargs!r:.40}.", field)
        check_size(kwargs, field, MAX_KWARGS_BYTES)
        if taken := sorted(kwargs.keys() & (_RESERVED | self._special_tokens.keys())):
            raise RequestError(
                f"{field} sets {taken[0]}, which only the request or the model may set. Leave it out.",
                f"{field}.{taken[0]}",
            )
        prompts, continues = settings.add_generation_prompt, settings.continue_final_message
        flags = {"add_generation_prompt": prompts, f"{field}.enable_thinking": kwargs.get("enable_thinking")}
        for name, value in (flags | {"continue_final_message": continues}).items():
            if not isinstance(value, bool | None):
                raise RequestError(f"{name} must be true or false, but is {value!r:.40}.", name)
        if prompts and continues:
            raise RequestError(
                "continue_final_message goes on with the last message, and add_generation_prompt starts a "
                "new one. Give only one.",
                "continue_final_message",
            )
        if (effort := settings.reasoning_effort) is not None:
            if effort not in _EFFORTS:
                raise RequestError(
                    f"reasoning_effort must be one of {', '.join(_EFFORTS)}, but is {effort!r:.40}.",
                    "reasoning_effort",
                )
            # A template that does not name a level would put it into the prompt, where the model knows three.
            level = effort if self._names(effort) else _USUAL_EFFORTS.get(effort, effort)
            switches = ("enable_thinking", *self.format.switches)
            reasons = next((kwargs[name] for name in switches if name in kwargs), effort != "none")
            kwargs = {"reasoning_effort": level} | dict.fromkeys(switches, reasons) | kwargs
        return kwargs | {"add_generation_prompt": prompts is not False and not continues}

    def _plain(self, message: object, field: str) -> dict[str, Any]:
        """A message as templates expect it: a role that they know, and content as one string."""
        if not isinstance(message, Mapping):
            raise RequestError(f"{field} must have a role and content, but is {message!r:.40}.", field)
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not (role in _ROLES or self._names(role)):
            raise RequestError(
                f"{field}.role must be one of {', '.join(_ROLES)}, but is {role!r:.40}.", f"{field}.role"
            )
        if role == "developer" and not self._names(role):
            role = "system"  # OpenAI's newer name for it
        if content is None and role == "assistant":
            content = ""  # a turn that only called tools
        given = {key: value for key, value in message.items() if value is not None}
        if calls := earlier_calls(given.pop("tool_calls", ()), f"{field}.tool_calls"):
            given["tool_calls"] = calls
        if "function_call" in given:
            raise RequestError(
                f"{field}.function_call is no longer supported. Give tool_calls.", f"{field}.function_call"
            )
        return given | {"role": role, "content": _text_of(content, f"{field}.content")}

    def _names(self, word: str) -> bool:
        return bool(word) and (f"'{word}'" in self.source or f'"{word}"' in self.source)


def _continued(prompt: str) -> str:
    start, found, rest = prompt.rpartition(_CUT.strip())
    if not found:
        raise RequestError(
            "The model's chat template leaves the last message out, so it cannot be continued.",
            "continue_final_message",
        )
    return start if rest.startswith(" ") else start.rstrip()


def _length(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_length, (*value, *value.values())))
    if isinstance(value, list | tuple):
        return sum(map(_length, value))
    return len(value) if isinstance(value, str) else 1


def _text_of(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field} must be a string or a list of parts, but is {content!r:.40}.", field)
    for index, part in enumerate(content):
        if not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            raise RequestError(
                f"{field}[{index}] is {part!r:.40}, which is no text, picture or sound. "
                'Give parts of the form {"type": "text", "text": "..."}.',
                f"{field}[{index}]",
            )
    return joined([part["text"] for part in content], "\n")
