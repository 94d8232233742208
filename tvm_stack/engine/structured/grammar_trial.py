"""Compiling each new grammar in another process first, under the kernel's limits on time, memory and stack.

A small schema can make llguidance overflow its stack, fill memory or run for minutes, and none of that can be
stopped inside a process. Its work is the same each time, so a grammar that passes there is safe here.
"""

import atexit
import ctypes
import json
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from tvm_stack.engine.chat.markup import Literals, Tags
from tvm_stack.engine.structured.argument_rules import ArgumentRules
from tvm_stack.engine.structured.rules import Rules
from tvm_stack.engine.structured.schema_rewrite import MAX_REFERENCE_DEPTH, enforceable
from tvm_stack.engine.structured.schemas import Schema
from tvm_stack.errors import GenerationError, RequestError, first_line
from tvm_stack.support.children import Child, python_command

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 0.5  # processor time
MAX_COMPILE_BYTES = 32 * 2**20

# Forcing would need the model's own tokenization of text in mid-answer, which a tokenizer does not give.
_OPTIONS = '%llguidance {"no_forcing": true}'
_JSON_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,20}",  # enough for indented JSON, but a model cannot stall in it
    # This leaves out \u, by which a free key could spell a named one and give it a value of any kind.
    "json_allowed_escapes": 'nrbtf"\\',
}
# Ten times llguidance's own limits on the work for one mask, which then takes up to about 50 ms.
_GENEROUS = {"step_lexer_fuel": 2_000_000, "step_max_items": 500_000, "max_items_in_row": 20_000}
_EXCESSES = {
    -signal.SIGPROF: f"takes more than {MAX_COMPILE_SECONDS} s to compile",
    -signal.SIGABRT: f"takes more than {MAX_COMPILE_BYTES // 2**20} MiB to compile",
    -signal.SIGSEGV: "is nested too deeply to compile",
}
_MOST_IDLE = 2
_idle: list[Child] = []
os.register_at_fork(after_in_child=_idle.clear)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_int * 10),)


class Tried(NamedTuple):
    text: str  # for llguidance
    size: int  # bytes that a matcher for it takes


def new_matcher(vocabulary: "LLTokenizer", source: str, generous: bool) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    more: dict[str, Any] = _GENEROUS if generous else {}
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False, **more))
    matcher.compute_bitmask()  # some faults show only now
    return matcher


def problem_of(matcher: "LLMatcher") -> str:
    # A warning means that something would not be enforced.
    text = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    text = re.split(r"\n\s*(?:\d+ \| |<non-verbose|while processing)", text)[0]  # then it quotes the grammar
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of'.*", "", text)
    return " ".join(text.split())[:300]


def unenforceable(field: str, problem: str) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {problem}. Correct or simplify it.", field)


@lru_cache(maxsize=32)
def try_grammar(source: str) -> Tried:
    """Refuses a `Grammar.source` that does not compile within the limits. Any thread may call it."""
    process, line = _process(), ""
    assert process.stdin and process.stdout
    try:
        with suppress(BrokenPipeError):
            print(source, file=process.stdin, flush=True)
            line = process.stdout.readline()
    finally:
        if line.endswith("\n") and len(_idle) < _MOST_IDLE:
            _idle.append(process)
        else:
            process.communicate()
    if not line.endswith("\n"):
        if excess := _EXCESSES.get(process.returncode):
            field = json.loads(source)[-1]
            raise RequestError(f"{field} {excess}. Make it smaller or simpler.", field)
        raise GenerationError(f"The process that compiles grammars {process.ending}.")
    passed, answer = json.loads(line)
    if not passed:
        raise RequestError(*answer)
    return Tried(*answer)


def _process() -> Child:
    with suppress(IndexError):
        while not (process := _idle.pop()).alive:
            process.communicate()
        return process
    return Child(python_command(__name__), stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().communicate()  # it ends when its input does


def main() -> None:
    """Answer each line of the input with one: whether the grammar passed, and the result or refusal."""
    from llguidance import LLTokenizer

    vocabulary = LLTokenizer("byte")
    _limit_resources()
    for line in sys.stdin:
        rules, schemas, field = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
        try:
            answer: object = True, _compile(vocabulary, rules, schemas, field)
        except RequestError as error:
            answer = False, (str(error), error.field)
        except MemoryError:
            os.abort()
        except BaseException as error:  # a panic in llguidance is no Exception
            answer = False, (str(unenforceable(field, first_line(error))), field)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


def _limit_resources() -> None:
    # The server compiles on threads, whose stacks have this size, or 2 MiB if it is unlimited. Leave half.
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = 2**21 if stack == resource.RLIM_INFINITY else stack
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_STACK: stack // 2,
        resource.RLIMIT_AS: size + MAX_COMPILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(kind, (limit, limit))
    sys.setrecursionlimit(10 * MAX_REFERENCE_DEPTH)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def _compile(vocabulary: "LLTokenizer", rules: dict[str, str], schemas: dict[str, Any], field: str) -> Tried:
    values = {name: _rules_for(name, *entry) for name, entry in schemas.items()}
    source = _source(rules | {name: rule for own in values.values() for name, rule in own.items()})
    before = _allocated()
    matcher = new_matcher(vocabulary, source, generous=True)
    if problem := problem_of(matcher):
        for name, own_rules in values.items() if len(values) > 1 else ():  # to find the one at fault
            if own := problem_of(
                new_matcher(vocabulary, _source({"start": name} | own_rules), generous=True)
            ):
                raise unenforceable(schemas[name][1], own)
        raise unenforceable(field, problem)
    return Tried(source, max(_allocated() - before, 0))


def _rules_for(name: str, schema: Schema | str, field: str, style: object) -> dict[str, str]:
    """The rule of that name for one of `Grammar.schemas`, and any that it refers to."""
    from llguidance.gbnf_to_lark import any_to_lark

    if isinstance(schema, str):  # a request's own grammar, in GBNF or Lark
        return {name: f"%lark {{\n{any_to_lark(schema)}\n}}"}
    schema = enforceable(schema, field)
    if style is None:
        return {name: _json_rule(schema)}
    rules = Rules(f"{name}_r")
    writer = ArgumentRules(rules, msgspec.convert(style, Literals | Tags), schema, field, _json_rule)
    return {name: writer.arguments()} | rules.definitions


def _json_rule(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS})


def _allocated() -> int:
    """Bytes that malloc has given out: the fields hblkhd and uordblks of glibc's struct mallinfo."""
    info = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo", ctypes.CDLL(None)))().fields
    return int(info[4] + info[7])


def _source(rules: dict[str, str]) -> str:
    return "\n".join([_OPTIONS, *(f"{name}: {rule}" for name, rule in rules.items())])
