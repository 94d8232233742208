"""Which matrices the rules of `--keep` name."""

import collections
import re
from collections.abc import Collection, Sequence

from tvm_stack.errors import BuildError
from tvm_stack.formats import Format
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.quant.recipe import Rule


def match_rules(
    source: SourceModel, rules: Sequence[Rule], among: Collection[str] | None = None
) -> dict[str, Format]:
    """Maps parameters to formats. A tied one answers to each name. `among` narrows the candidates."""
    aliases = collections.defaultdict(list)
    for name, parameter in source.module.named_parameters(remove_duplicate=False):
        if parameter.dim() > 1:
            aliases[id(parameter)].append(name)
    candidates = [names for names in aliases.values() if among is None or names[0] in among]
    formats: dict[str, Format] = {}
    for rule in rules:
        if not (found := [names[0] for names in candidates if any(map(rule.matches, names))]):
            listed = (re.sub(r"\.\d+\.", ".*.", name) for names in candidates for name in names)
            raise BuildError(
                f"--keep {rule} matches no matrix whose format can be chosen. A pattern is whole words of a "
                f"name, such as its last. The names are {', '.join(dict.fromkeys(map(short_name, listed)))}."
            )
        formats |= dict.fromkeys(found, rule.format)
    return formats


def short_name(parameter: str) -> str:
    """The short name still matches the parameter as a pattern."""
    return parameter.removesuffix(".weight")
