"""Finds a model's chat templates: the artifact's, or one that the user gives in their place."""

import json
from pathlib import Path

from jinja2 import TemplateSyntaxError

from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE, TextInfo
from tvm_stack.engine.chat.sandbox import Template
from tvm_stack.engine.chat.template import ChatTemplate, Spellings
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.errors import ArtifactError, RequestError, first_line

MAX_TEMPLATE_BYTES = 2**20

# Put before a template, this turns each message's text into a list of one part.
_AS_PARTS = (
    "{% set in_parts = namespace(messages=[]) %}{% for message in messages %}"
    "{% set parted = message if message.content is sequence and message.content is not string "
    "else dict(message, content=[{'type': 'text', 'text': message.content}]) %}"
    "{% set in_parts.messages = in_parts.messages + [parted] %}"
    "{% endfor %}{% set messages = in_parts.messages %}\n"
)
_LONGEST_PROBE = 2**20  # characters of a trial's prompt


def load_templates(
    text: TextInfo, folder: Path, tokenizer: Tokenizer, max_context: int, override: str | None = None
) -> tuple[ChatTemplate | None, ChatTemplate | None]:
    """The template for chats, and the one for chats with tools."""
    ends = {tokenizer.token_bytes(token).decode(errors="replace").strip() for token in text.end_token_ids}
    spellings = Spellings(frozenset(ends - {""}), tokenizer.added_tokens)

    def load(name: str) -> ChatTemplate:
        try:
            return ChatTemplate((folder / name).read_text(encoding="utf-8"), text, spellings, max_context)
        except (OSError, UnicodeDecodeError) as error:
            raise ArtifactError(f"Cannot read {folder / name}: {error}. Rebuild the artifact.") from error

    if override is not None:
        template = ChatTemplate(taking_text(override, text.special_tokens), text, spellings, max_context)
        return template, template
    default = load(CHAT_TEMPLATE_FILE) if text.has_chat_template else None
    return default, load(TOOL_TEMPLATE_FILE) if text.has_tool_template else default


def taking_text(source: str, special_tokens: dict[str, str]) -> str:
    """The engine gives a message's content as a string, which a template written for parts would drop."""
    sources = (source, _AS_PARTS + source)
    return next((each for each in sources if "probe_text" in trial_prompt(each, special_tokens)), source)


def trial_prompt(source: str, special_tokens: dict[str, str]) -> str:
    """The prompt for one message from the user. Nothing if the template fails."""
    variables = {"messages": [{"role": "user", "content": "probe_text"}], "add_generation_prompt": True}
    try:
        return Template(source, _LONGEST_PROBE).render(special_tokens | variables)
    except Exception:  # a template is a program, and can fail in any way
        return ""


def read_template(path: Path) -> str:
    """The source in a user's file, checked before anything slow is loaded."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it has more than {MAX_TEMPLATE_BYTES} bytes")
        source = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        if "messages" not in source:
            raise ValueError("it never reads `messages`")
        Template(source, 0)
    except (OSError, ValueError, RecursionError, TemplateSyntaxError) as error:
        place = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise RequestError(
            f"Cannot use {path} as a chat template: {first_line(error)}{place}. Give a file of Jinja.",
            "chat_template",
        ) from error
    return source
