"""Keeping control tokens that a user or a tool has typed as text, so that they cannot open a turn."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.template import Chat
from tvm_stack.engine.text.long_texts import encode_in_parts
from tvm_stack.errors import RequestError

_TRUSTED_ROLES = ("system", "developer", "assistant")  # the application writes these itself
_PRIVATE_USE = range(0xE000, 0xF900)
_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # such as <|user|>, which a template may build from a role


class Controls:
    """A tokenizer's control tokens: the special ones, and other added tokens that the chat template writes.

    To tell the template's from the typed ones, the chat is rendered again with a stand-in for each typed
    character that could begin one. What is then left is the template's own, however it joins or cuts text.
    """

    def __init__(self, backend: tokenizers.Tokenizer, info: TextInfo, templates: str) -> None:
        def is_control(token: int, entry: tokenizers.AddedToken) -> bool:
            if entry.special or token in info.end_token_ids or entry.content in self._for_media:
                return True
            named = info.control_tokens
            return _is_markup(entry.content, templates) if named is None else entry.content in named

        self._for_media = {*info.media.placeholders.values(), *info.media.row_tokens.values()}
        self._everywhere = info.sanitize_control_tokens
        self._backend = backend
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {
            entry.content: token
            for token, entry in self._added.items()
            if entry.content.strip() and is_control(token, entry)
        }
        self._id_set = frozenset(self._ids.values())
        unknown = info.special_tokens.get("unk_token")  # it also stands for what the vocabulary lacks
        self._unknown = backend.token_to_id(unknown) if unknown else None
        spellings = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._openers = sorted({spelling.lstrip()[0] for spelling in spellings})
        self._alias = secrets.token_hex(8)

    def template_only(self, prompt: str, chat: Chat, render: Callable[[Chat], str]) -> str | None:
        """The prompt for `encode`, or None if all its control tokens are the template's.

        `prompt` is what `render` gives for the chat.
        """
        free = (c for c in map(chr, _PRIVATE_USE) if c not in prompt and _escaped(c) not in prompt)
        stand_ins = dict(zip(self._openers, free, strict=False))
        if len(stand_ins) < len(self._openers):
            raise RequestError("messages has nearly every private-use character. Remove some.", "messages")
        if (masked := self._masked(chat, stand_ins)) == chat:
            return None
        text = render(masked)
        if self._pattern.findall(text) == self._pattern.findall(prompt):
            return None
        text = self.aliased(text)
        for opener, stand_in in stand_ins.items():
            text = text.replace(stand_in, opener).replace(_escaped(stand_in), _escaped(opener))
        return text

    def id_of(self, spelling: str) -> int:
        if spelling not in self._ids:
            raise RequestError(f"The model's tokenizer has no token {spelling}. Rebuild the artifact.")
        return self._ids[spelling]

    def has_more(self, ids: Sequence[int], prompt: str) -> bool:
        """Whether the tokenizer's normalizer has made control tokens that the prompt does not spell."""
        spelled = [self._ids[spelling] for spelling in self._pattern.findall(prompt)]
        found = sum(map(self._id_set.__contains__, ids))
        if self._unknown in self._id_set:
            found -= ids.count(self._unknown) - spelled.count(self._unknown)
        return found > len(spelled)

    def aliased(self, text: str) -> str:
        """Gives each control token the secret spelling by which `encode` knows it."""
        return self._pattern.sub(lambda match: self._alias_of(match[0]), text)

    def encode(self, aliased: str, limit: float) -> list[int]:
        """Aliases become control tokens, and all else is text. It stops soon after `limit` tokens."""
        backend, own_ids = self._aliased_backend
        ids: list[int] = []
        for part in encode_in_parts(backend, aliased):
            for token in part:
                if token in own_ids:
                    ids.append(own_ids[token])
                elif token in self._id_set and token != self._unknown:  # the vocabulary has it as a word too
                    characters = self._added[token].content
                    ids += [piece.id for each in characters for piece in backend.model.tokenize(each)]
                else:
                    ids.append(token)
            if len(ids) > limit:
                break
        return ids

    def _masked(self, chat: Chat, stand_ins: dict[str, str]) -> Chat:
        """A placeholder is text whoever wrote it, since no picture or sound comes with it."""
        few = {spelling: _replaced(spelling, stand_ins) for spelling in self._for_media}
        trusted = stand_ins if self._everywhere else few

        def masked(message: dict[str, Any]) -> dict[str, Any]:
            changes = trusted if message["role"] in _TRUSTED_ROLES else stand_ins
            return {key: each if key == "role" else _replaced(each, changes) for key, each in message.items()}

        messages = list(map(masked, chat.messages))
        tools, variables = _replaced(chat.tools, trusted), _replaced(chat.variables, trusted)
        return chat._replace(messages=messages, tools=tools, variables=variables)

    def _alias_of(self, spelling: str) -> str:
        return f"<{self._alias}-{self._ids[spelling]}>"

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that shares the vocabulary's memory, and our id for each of its added tokens."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        spellings = {
            token: self._alias_of(entry.content) if token in self._id_set else entry.content
            for token, entry in self._added.items()
        }
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(spellings[token], **{flag: getattr(entry, flag) for flag in flags})
                for token, entry in self._added.items()
            ]
        )
        ids = {entry.content: token for token, entry in backend.get_added_tokens_decoder().items()}
        return backend, {ids[spelling]: token for token, spelling in spellings.items()}


def _is_markup(spelling: str, templates: str) -> bool:
    """Other added tokens, such as words or tags of HTML, are the model's own way to read that text."""
    return bool(_MARKER.fullmatch(spelling)) or (spelling in templates and not spelling.isalnum())


def _escaped(character: str) -> str:
    """The character as a template's `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


def _replaced(value: Any, stand_ins: dict[str, str]) -> Any:
    if not stand_ins:
        return value
    if isinstance(value, str):
        for opener, stand_in in stand_ins.items():
            value = value.replace(opener, stand_in)
    elif isinstance(value, Mapping):
        return {_replaced(key, stand_ins): _replaced(item, stand_ins) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [_replaced(item, stand_ins) for item in value]
    return value
