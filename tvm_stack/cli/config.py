"""--config: a YAML file of a command's own flags, which become click's defaults."""

import difflib
from pathlib import Path
from typing import Any

import click

from tvm_stack.support.texts import read_text

_MOST_BYTES = 10**6
_ARGUMENT_KEYS = ("model", "artifact")  # the first is vLLM's name
_NOTHING = ("", "~", "null", "Null", "NULL")


def _load(context: click.Context, own: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    import yaml

    try:
        # Every value stays the text that was written, as on the command line, so a key of 0123 is no number.
        root = yaml.compose(read_text(path, _MOST_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        # The library's own message quotes the line, which may hold the API key.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise click.UsageError(
            f"{place}: this is not valid YAML. Write lines such as `port: 8000`."
        ) from None
    if not isinstance(root, yaml.MappingNode):  # an empty file must not start a server with no API key
        raise click.UsageError(f"{path} holds no keys. Write lines such as `port: 8000`.")
    parameters = {
        key: parameter
        for parameter in context.command.params
        if parameter is not own
        for key in (_ARGUMENT_KEYS if parameter.name == "artifact" else parameter.opts)
    }
    parameters = {key.removeprefix("--"): parameter for key, parameter in parameters.items()}
    defaults: dict[str, Any] = {}
    for key, node in root.value:
        try:
            parameter = _named(str(key.value), parameters)
            if (name := str(parameter.name)) in defaults:
                raise click.BadParameter("it is set twice. Keep one.")
            several = parameter.multiple or parameter.nargs == -1
            items = node.value if isinstance(node, yaml.SequenceNode) and several else [node]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise click.BadParameter(f"give one value{', or a list of them' * several}.")
            # An empty `api-key` or `trust` is most often a template that was not filled in.
            if not items or any(item.value in _NOTHING and not item.style for item in items):
                raise click.BadParameter("it has no value. Give one, or leave the line out.")
            values = [parameter.type(item.value, parameter, context) for item in items]
        except click.BadParameter as error:
            shown = f"{key.value:.80}" if isinstance(key, yaml.ScalarNode) else "the key"
            raise click.UsageError(
                f"{path}, line {key.start_mark.line + 1}, {shown}: {error.message}"
            ) from None
        defaults[name] = values if several else values[0]
    context.default_map = defaults


def _named(key: str, parameters: dict[str, click.Parameter]) -> click.Parameter:
    if found := parameters.get(key.replace("_", "-")):
        return found
    if key in _ARGUMENT_KEYS:
        raise click.BadParameter("this bundle holds its artifact, and takes no other. Leave the line out.")
    close = difflib.get_close_matches(key[:80].lower(), parameters, 1)
    advice = f"Did you mean {close[0]}?" if close else "The keys are the flags in --help, without the dashes."
    raise click.BadParameter(f"there is no such key. {advice}")


config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A YAML file of these flags, as in `port: 8000`, and `model` for ARTIFACT. The command line wins.",
)
