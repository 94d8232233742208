"""Chat templates that a checkpoint keeps outside its tokenizer, or in a form that the engine cannot use."""

import warnings
from pathlib import Path
from typing import Any

from tvm_stack.checkpoints.hub import TEMPLATE_FOLDER, as_plain_utf8, read_json
from tvm_stack.engine.chat.template_files import taking_text, trial_prompt
from tvm_stack.errors import SourceError

Templates = dict[str, str]  # keyed by name; Transformers picks between `default` and `tool_use`

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def named(stated: Any, folder: Path) -> Templates:
    """Reads any of the forms that a `chat_template` key may have."""
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {entry.get("name"): entry.get("template") for entry in stated}
    templates = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(text, str | None) for text in templates.values()):
        raise SourceError(f"The chat_template in {folder} is {stated!r:.60}, but must be text. Correct it.")
    return {name: text for name, text in templates.items() if text}


def folder_templates(folder: Path) -> Templates:
    """Finds templates as a processor does. A model that takes images often has its own only there."""

    def stated_in(name: str) -> Templates:
        path = folder / name
        return named(read_json(path).get("chat_template"), folder) if path.is_file() else {}

    if found := stated_in("processor_config.json") or stated_in("chat_template.json"):
        return found
    with as_plain_utf8(folder) as plain:
        files = {path.stem: path for path in (plain / TEMPLATE_FOLDER).glob("*.jinja")}
        files["default"] = plain / "chat_template.jinja"
        try:
            texts = {name: path.read_text("utf-8") for name, path in files.items() if path.is_file()}
        except UnicodeError as error:
            raise SourceError(f"A chat template in {folder} is not UTF-8 ({error}). Save it so.") from error
    return named(texts, folder)


def gguf_templates(metadata: dict[str, Any], path: Path) -> Templates:
    stated = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = named({name: metadata.get(key) for name, key in stated.items()}, path)
    default = templates.get("default")
    if default in (None, "chatml") and "tool_use" in templates:
        templates["default"] = templates["tool_use"]
    elif default == "chatml":
        templates["default"] = _CHATML
    elif default and "{" not in default:
        warnings.warn(
            f"{path} has no chat template, only the name of one ({default!r:.40}), so chats will be refused. "
            "Give it one with `gguf-new-metadata --chat-template-file`.",
            stacklevel=2,
        )
        del templates["default"]
    return templates


def for_engine(template: str, special_tokens: dict[str, str], with_bos: bool) -> str:
    """With `with_bos`, a prompt begins with BOS even where the template leaves that to the program."""
    template = taking_text(template, special_tokens)
    prompt = trial_prompt(template, special_tokens) if with_bos else ""
    if prompt and not prompt.startswith(special_tokens["bos_token"]):
        template = "{{ bos_token }}{# llama.cpp adds it #}\n" + template
    return template
