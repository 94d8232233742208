"""Turns a conversation into token ids, and the places of its pictures and sounds among them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.attachments import detached
from tvm_stack.engine.chat.controls import Controls
from tvm_stack.engine.chat.template import Chat, ChatSettings, ChatTemplate, Message
from tvm_stack.engine.chat.tools import Toolbox, toolbox
from tvm_stack.engine.media.attached import Attached, encode_with
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.readers import Readers
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.errors import RequestError


class Rendered(NamedTuple):
    template: ChatTemplate
    tools: Toolbox | None
    chat: Chat
    prompt: str
    ids: list[int]
    media: list[Media]


class ChatPrompts:
    def __init__(
        self,
        text: TextInfo,
        tokenizer: Tokenizer,
        templates: tuple[ChatTemplate | None, ChatTemplate | None],
        readers: Readers,
        too_long: Callable[[str, str], RequestError],
    ) -> None:
        """The second template is for chats with tools. `too_long` takes a prompt's size and its field."""
        self._text, self._tokenizer, self._readers, self._too_long = text, tokenizer, readers, too_long
        self._template, self._tool_template = templates

    def render(
        self, messages: Sequence[Message], settings: ChatSettings, limit: float, salt: str | None = None
    ) -> Rendered:
        """The ids may stop a little past `limit`."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise RequestError(
                f"messages is {messages!r:.40}, but must be a list with at least one message, "
                'such as [{"role": "user", "content": "Hello"}].',
                "messages",
            )
        if len(messages) > limit:
            raise self._too_long(f"{len(messages)} messages", "messages")
        tools = toolbox(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        template = self._tool_template if tools else self._template
        if template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Give it a plain prompt, or build its instruction-tuned variant.",
                "messages",
            )
        if (
            tools
            and tools.required
            and settings.parallel_tool_calls is None
            and not template.format.habits.lists_tools
        ):
            tools = replace(tools, parallel=False)  # a model that never learned calls repeats them for ever
        messages, attachments = detached(messages, self._readers.limits)
        self._readers.check_kinds(attachments)
        chat = template.check(messages, tools.definitions if tools else None, settings)
        chat = chat._replace(attachments=attachments)
        prompt = checked_text(template.render(chat), "messages")
        ids, media = self._encode_chat(template, chat, prompt, limit, salt)
        if self._text.media.adds_bos and (bos := self.bos) is not None and ids[:1] != [bos]:
            ids, media = [bos, *ids], [item.moved(1) for item in media]
        return Rendered(template, tools, chat, prompt, ids, media)

    def _encode_chat(
        self, template: ChatTemplate, chat: Chat, prompt: str, limit: float, salt: str | None
    ) -> tuple[list[int], list[Media]]:
        if (controls := self._controls) is None:  # the model has no tokenizer, which says so
            return self._tokenizer.encode(prompt), []
        aliased = controls.template_only(prompt, chat, template.render)
        if aliased is None and not chat.attachments:
            ids = self._tokenizer.encode(prompt, False, limit)  # the template writes any BOS
            if not controls.has_more(ids, prompt):
                return ids, []
        aliased = aliased or controls.aliased(prompt)
        if not chat.attachments:
            return controls.encode(aliased, limit), []
        attached: list[Attached] = []
        for each in self._readers.read(template.shown(chat), salt):
            attached.append(each)
            if (rows := sum(item.rows for _, item in attached)) > limit:  # the rest need no decoding
                raise self._too_long(f"{rows} tokens or more of pictures and sounds", "messages")
        return encode_with(attached, aliased, controls, self._text.media, limit)

    @property
    def bos(self) -> int | None:
        return self._tokenizer.added_tokens.get(self._text.special_tokens.get("bos_token", ""))

    @cached_property
    def _controls(self) -> Controls | None:
        sources = "".join(template.source for template in (self._template, self._tool_template) if template)
        return self._tokenizer.controls(self._text, sources)


def checked_text(text: str, field: str) -> str:
    if not text.isascii() and (found := re.search("[\ud800-\udfff]", text)):
        raise RequestError(
            f"{field} has the lone surrogate {found[0]!r}, which is not text. Give valid Unicode.", field
        )
    return text
