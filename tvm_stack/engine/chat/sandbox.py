"""Jinja as Transformers sets it up, with bounds on what a render may cost.

A template comes with a downloaded checkpoint, and its variables come with a request. MiniJinja has such
bounds built in, but writes other prompts than Transformers for some published templates.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_OPERATIONS = 2_000_000  # turns of loops, calls and operations
MAX_SECONDS = 5  # the thread's processor time, for operations that are each slow
_MAX_BUILT = 2**30  # the lengths of all values together

# These filters and methods make a value as large as an integer argument says.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round"}
_FORMATTING = {"format", "format_map", "strftime_now"}
_GROWING = _PADDING | _FORMATTING | {"replace", "join"}


class TooLongError(SecurityError):
    """A render makes more text than any prompt may have."""


class Template:
    def __init__(self, source: str, longest: int) -> None:
        """`longest` bounds the length of the prompt, and of any value on the way."""
        self._longest = longest
        environment = _Environment()
        tree = environment.parse(source)
        _meter(tree)
        tree.set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _budget.set(_Budget(self._longest))
        try:
            return self._template.render(variables)
        finally:
            _budget.reset(token)


class _Budget:
    def __init__(self, longest: int) -> None:
        self.longest = longest
        self._operations = self._built = self._written = 0
        self._deadline = time.thread_time() + MAX_SECONDS
        self._earliest = time.monotonic() + MAX_SECONDS  # this clock takes no system call

    def spend(self, value: Any = None) -> Any:
        self._operations += 1
        if isinstance(value, str | list | tuple):
            _check_length(len(value))
            self._built += len(value)
        if self._operations > MAX_OPERATIONS or self._built > _MAX_BUILT:
            raise SecurityError(f"it takes more than {MAX_OPERATIONS} steps or builds too much text")
        if (
            self._operations % 16 == 0
            and time.monotonic() > self._earliest
            and time.thread_time() > self._deadline
        ):
            raise SecurityError(f"it runs for more than {MAX_SECONDS} seconds")
        return value

    def write(self, value: Any) -> Any:
        self._written += len(value if isinstance(value, str) else str(value))
        _check_length(self._written)
        return value


_budget: ContextVar[_Budget] = ContextVar("budget")


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters["tojson"] = _to_json
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _bounded(name, self.filters[name])
        # Taking the context keeps Jinja from running these while it compiles.
        self.filters["_turns"] = jinja2.pass_context(lambda _, values: _turns(values))
        self.filters["_spend"] = jinja2.pass_context(lambda _, value: _budget.get().spend(value))
        self.filters["_write"] = jinja2.pass_context(lambda _, value: _budget.get().write(value))
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": strftime_now}

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in _GROWING:
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            if name == "join":  # in the filter's order
                args = tuple(map(list, args))
                _check_growth(name, [*args, owner])
            else:
                _check_growth(name, [*([] if owner is None else [owner]), *args, *kwargs.values()])
        return _budget.get().spend(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) + right.bit_length() > 4096:
                raise SecurityError("it computes with a huge integer")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sequence) and isinstance(count, int):
                    _check_length(count * len(sequence if isinstance(sequence, str) else str(sequence)))
        elif operator == "%" and isinstance(left, str):
            _check_growth("format", [left, *(right if isinstance(right, tuple) else [right])])
        return _budget.get().spend(super().call_binop(context, operator, left, right))


def _meter(node: nodes.Node) -> nodes.Node:
    """Route loops, output and whatever builds a value through the budget."""
    for name, child in node.iter_fields():
        if isinstance(child, nodes.Node):
            setattr(node, name, _meter(child))
        elif isinstance(child, list):
            child[:] = [_meter(item) if isinstance(item, nodes.Node) else item for item in child]
    if isinstance(node, nodes.For):
        node.iter = _through("_turns", node.iter)
    elif isinstance(node, nodes.Output):
        node.nodes = [_through("_write", child) for child in node.nodes]
    elif isinstance(node, nodes.Concat | nodes.Filter):
        return _through("_spend", node)
    return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _turns(values: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for value in values:
        budget.spend()
        yield value


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own first argument

    @wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        values = list(args[skipped:])
        if name == "join":
            values[0] = list(values[0])
        _check_growth(name, [*values, *kwargs.values()])
        return function(*args[:skipped], *values, **kwargs)

    return bounded


def _check_growth(name: str, values: list[Any]) -> None:
    """Refuse an operation whose result would be too long, before it allocates."""
    subject, *rest = values
    if name == "replace" and len(rest) > 1:
        _check_length(str(subject).count(str(rest[0])) * len(str(rest[1])))
    elif name == "join" and rest:
        _check_length(len(subject) * len(str(rest[0])))
    elif name in _FORMATTING:
        pattern = str(subject)
        widths = re.findall(r"(?:%|\{[^{}:]*:)[^\d%{}]{0,4}([\d.]+)", pattern)
        _check_length(sum(int(part[:12] or 0) for width in widths for part in width.split(".")))
        if re.search(r"%[^a-zA-Z%]{0,8}\*|\{[^{}]*\{[^{]", pattern.replace("{{", "")):
            raise SecurityError("it formats with a variable width")
    elif name in _PADDING:
        widths = [len(value) if isinstance(value, str) else value for value in rest]
        if width := max((abs(width) for width in widths if type(width) is int), default=0):
            _check_length(width * (2**12 if width > 16 else 1))
            _check_length(width * sum(map(str(subject).count, "\n\t,[{")))


def _check_length(length: int) -> None:
    if length > (longest := _budget.get().longest):
        raise TooLongError(f"it makes more than {longest} characters, which is too long for the context")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
