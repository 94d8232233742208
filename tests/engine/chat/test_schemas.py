"""Generated schemas are enforced as they are meant, and hostile ones are refused within the limits."""

import datetime
import itertools
import json
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, IntEnum
from pathlib import Path
from random import Random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.engine.chat.schemas import (
    accepts,
    allowed_values,
    chain,
    constraint_maker,
    hostile_schema,
    random_answer,
    random_schema,
    returned,
    wrapped,
)
from tests.engine.chat.templates import QUESTION, STYLES, make_processor
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.structured import grammar_trial
from tvm_stack.engine.structured.lookahead import without_lookahead
from tvm_stack.engine.structured.string_formats import PATTERNS
from tvm_stack.errors import RequestError

# As Pydantic 2.12 writes a Decimal with five digits and two places, and as Zod 4 writes the others.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
WIDE = {"properties": {str(i): {} for i in range(700)}, "additionalProperties": False}


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("hermes"), STYLES["hermes"])


@pytest.mark.parametrize("spelling", ["#/$defs/{}", "#/%24defs/{}", "#{}", "#/default/{}"])
def test_depth_is_bounded_through_references(processor, spelling):
    deep = chain(wrapped, 80, spelling=spelling)
    with pytest.raises(RequestError, match="400 levels deep, with references followed"):
        constraint_maker(processor, deep)
    deep = chain(wrapped, 20, spelling=spelling)  # short enough for the prompt
    for strict, choice in ((True, "auto"), (False, "required")):
        tools = [{"type": "function", "function": {"name": "f", "parameters": deep, "strict": strict}}]
        with pytest.raises(RequestError, match="400 levels") as caught:
            processor.chat(QUESTION, {}, ChatSettings(tools=tools, tool_choice=choice))
        assert caught.value.field == "tools[0].function.parameters"
    assert allowed_values(processor, chain(wrapped, 15, spelling=spelling), [[[]]]) == [[[]]]


@pytest.mark.parametrize(
    "schema",
    [
        chain(
            lambda to: {"properties": dict.fromkeys("ab", to | {"type": "object"})}, 40, {"type": "object"}
        ),
        {"properties": {str(i): {} for i in range(5800)}},
        {"pattern": "(" * 20_000 + ")" * 20_000},
        {"pattern": "(?=" * 10_000 + ")" * 10_000},
    ],
    ids=["doubling", "wide", "groups", "look-aheads"],
)
def test_a_schema_past_the_compiler_s_limits_is_refused_and_the_next_is_served(processor, schema):
    with pytest.raises(RequestError, match=r"to compile|cannot be enforced") as caught:
        constraint_maker(processor, schema)
    assert caught.value.field == "response_format.json_schema.schema"
    fresh = str(uuid.uuid4())
    assert allowed_values(processor, {"const": fresh}, [fresh, "a"]) == [fresh]


def test_hostile_schemas_are_served_or_refused(processor):
    served = 0
    for seed in range(30):
        try:
            new_constraint = constraint_maker(processor, hostile_schema(Random(seed)))
        except RequestError:
            continue
        served += 1
        if (text := random_answer(new_constraint, Random(seed), 60)) is not None:
            json.loads(text)
    assert 0 < served < 30


def test_answers_to_random_schemas_are_valid_and_threads_may_compile_at_once(processor):
    def compiled(schema):
        try:
            return constraint_maker(processor, schema)
        except RequestError:
            return None

    schemas, checked = [random_schema(Random(seed)) for seed in range(200)], 0
    with ThreadPoolExecutor(2) as pool:
        for schema, new_constraint in zip(schemas, pool.map(compiled, schemas), strict=True):
            for seed in range(3 if new_constraint else 0):
                if (text := random_answer(new_constraint, Random(seed))) and (text := returned(schema, text)):
                    assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
                    checked += 1
    assert checked > 300


def test_a_compiling_process_that_was_killed_is_replaced(processor):
    constraint_maker(processor, {"const": "before"})
    for process in grammar_trial._idle:
        process.kill()
        process.wait()
    assert allowed_values(processor, {"const": "after"}, ["after"]) == ["after"]


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "string", "nullable": True}, ["a", None], [1]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        ({"allOf": [{"type": "integer"}], "nullable": True}, [1, None], ["a"]),
        ({"type": "string", "enum": [None], "nullable": True}, [None], ["a"]),
        ({"type": "string", "nullable": False}, ["a"], [None]),
        ({"type": "string", "format": "uri-reference", "maxLength": 2}, ["/a"], ["/ab"]),
        ({"type": "string", "format": "byte"}, ["", "YQ=="], ["YQ"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 9 * 10**18], [2**63]),
        ({"type": "integer", "maximum": 2**53 + 3}, [2**53 + 2], [2**53 + 4]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5, 10**18], [10**39]),
        ({"minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [6e23, -1e-9], []),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.1], [-1, -1.0]),
        ({"items": [{"const": 1}], "additionalItems": False}, [[1]], [[2], [1, 1]]),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, [None], [1]),
        ({"propertyNames": {"pattern": "^a"}, "type": "object"}, [{"ab": 1}], [{"b": 1}]),
        ({"propertyNames": {"pattern": "^(?!_)", "maxLength": 2}}, [{"a_": 1}], [{"_a": 1}, {"abc": 1}]),
        ({"propertyNames": {"format": "path"}}, [{"/a": 1}], []),
        ({"propertyNames": {"enum": ["a.b", "c"]}, "maxProperties": 1}, [{"a.b": 1}], [{"axb": 1}]),
        ({"format": "date"}, ["2000-02-29", "2024-02-29"], ["1900-02-29", "2023-02-29", "0000-01-01"]),
        ({"format": "time"}, ["23:59:59.5+01:00"], ["12:00:60Z", "12:00:00"]),
        ({"pattern": "^[[a&&b][^]$"}, ["[\n", "&x"], ["cx"]),
        ({"oneOf": [{"$ref": "#/a"}, {"type": "null"}], "a": {"type": "array"}}, [[], None], [1]),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 2}, [[True, False]], [[True, True]]),
        ({"type": "string", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c"]),
        ({"type": "string", "pattern": DECIMAL + "$"}, ["-123.45", ".5"], ["", "-.", "1.234", "1234"]),
        ({"type": "string", "pattern": DURATION}, ["P1W", "P1YT2.5S"], ["P", "PT", "P1Y1W"]),
        (
            {
                "items": {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": {"const": 1}}},
                "$defs": {"a": {"const": 2}},
            },
            [[1]],
            [[2]],
        ),
    ],
)
def test_a_schema_allows_what_it_means(processor, schema, allowed, forbidden):
    assert allowed_values(processor, schema, allowed + forbidden) == allowed


def test_a_free_key_cannot_spell_a_named_one(processor):
    new_constraint = constraint_maker(processor, {"properties": {"a": {"type": "integer"}}})
    assert accepts(new_constraint, '{"a": 1, "b": "x"}')
    assert not accepts(new_constraint, r'{"a": 1, "\u0061": "x"}')


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class Tabby(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["striped"] = "striped"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"] = "dog"
    friend: "Pet | None" = None


Cats = Annotated[Cat | Tabby, pydantic.Field(discriminator="coat")]
Pet = Annotated[Cats | Dog, pydantic.Field(discriminator="kind")]


class Stray(pydantic.BaseModel, extra="forbid"):
    kind: Literal[None] = None


class Form(pydantic.BaseModel, extra="forbid"):
    pet: Pet
    name: pydantic.UUID4
    data: bytes
    secret: pydantic.SecretStr
    path: Path
    count: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    votes: dict[Enum("Side", {"a": "a", "b": "b"}), bool]
    ranks: dict[IntEnum("Rank", "low high"), bool]
    days: dict[datetime.date, bool]
    codes: dict[Annotated[str, pydantic.Field(pattern="^a", max_length=3)], bool]
    when: datetime.datetime
    tags: set[str]
    kinds: set[Literal["x", "y", "z"]] = pydantic.Field(min_length=2)
    friend: Annotated[Dog | Stray, pydantic.Field(discriminator="kind")] | None


def test_pydantic_reads_the_answers_to_its_own_schema(processor):
    new_constraint = constraint_maker(processor, Form.model_json_schema())
    forms = [
        Form.model_validate_json(random_answer(new_constraint, Random(seed), 2000)) for seed in range(20)
    ]
    assert {type(form.pet) for form in forms} == {Cat, Tabby, Dog}


SET = {"type": "array", "uniqueItems": True}
TAGGED = {
    "oneOf": [
        {"type": "object", "properties": {"k": {"const": kind}, "v": values}}
        for kind, values in (("set", SET), ("list", {"type": "array"}))
    ]
}


@pytest.mark.parametrize(
    ("schema", "written", "wanted"),
    [
        (SET, '[1, 1.0, true, "1", 2, 1]', '[1, true, "1", 2]'),
        (SET, '[\n  "a,]\\"",\n  "a,]\\"",\n  "\\\\"\n]', '[\n  "a,]\\"",\n  "\\\\"\n]'),
        (SET, '[{"a": [1, 1], "b": 2}, {"b": 2, "a": [1, 1]}]', '[{"a": [1, 1], "b": 2}]'),
        (SET | {"items": {"$ref": "#"}}, "[[[], []], [[]], [ ]]", "[[[]], [ ]]"),
        (SET, '["a", "a", ["b', '["a", ["b'),
        ({"properties": {"a": SET}}, '{"a": [1, 1], "b": [1, 1]}', '{"a": [1], "b": [1, 1]}'),
        ({"prefixItems": [{}, SET]}, "[[1, 1], [1, 1], [1, 1]]", "[[1, 1], [1], [1, 1]]"),
        (TAGGED, '{"k": "set", "v": [1, 1]}', '{"k": "set", "v": [1]}'),
        (TAGGED, '{"k": "list", "v": [1, 1]}', '{"k": "list", "v": [1, 1]}'),
        (
            {"anyOf": [SET | {"items": {"type": "string"}}, {"items": {"type": "integer"}}]},
            "[1, 1]",
            "[1, 1]",
        ),
        (SET | {"minItems": 2}, "[1, 1, 2]", "[1, 2]"),
        (SET | {"minItems": 2}, "[1, 1]", None),
        (SET | {"prefixItems": [{}, {}, {"const": 3}]}, "[1, 1, 3, 4]", None),
        ({"minProperties": 2}, '{"a": 1, "a": 2}', None),
    ],
)
def test_repeats_leave_sets_and_nothing_else(schema, written, wanted):
    assert returned(schema, written) == wanted


def test_dates_are_those_of_the_calendar():
    def exists(text):
        with suppress(ValueError):
            return datetime.date.fromisoformat(text)

    days = [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]
    days += [f"{year:04}-02-{day}" for year in range(10_000) for day in (28, 29)]
    assert list(filter(re.compile(PATTERNS["date"]).match, days)) == list(filter(exists, days))


def random_pattern(random, depth):
    if not depth:
        return random.choice(["a", "b", ".", "[^a]", r"\d", "a", "b", "^", "$"])
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{}){{1,2}}{}", "(?={}){}", "(?!{}){}", "{}(?!{})"]
    return random.choice(forms).format(*(random_pattern(random, random.randrange(depth)) for _ in "ab"))


def test_patterns_without_lookahead_match_what_python_matches():
    cases = [(random_pattern(Random(seed), 4), "ab1", 5) for seed in range(300)]
    cases += [(f"^{pattern}", *rest) for pattern, *rest in cases[:100]]
    refused = 0
    for pattern, letters, longest in [
        *cases,
        (DECIMAL, "01.-", 6),
        (DECIMAL + "$", "01.", 8),
        (EMAIL, "a.@", 8),
    ]:
        texts = ["".join(each) for n in range(longest + 1) for each in itertools.product(letters, repeat=n)]
        wanted = list(filter(re.compile(pattern).search, texts))
        try:
            parts = without_lookahead(pattern)
        except ValueError as error:
            assert not wanted or "too large" in str(error), pattern
            refused += bool(wanted)
            continue
        for part in parts:
            assert "(?=" not in part and "(?!" not in part
            texts = list(filter(re.compile(part).search, texts))
        assert texts == wanted, pattern
    assert refused < 8


def test_an_answer_goes_on_past_llguidance_s_own_limits(processor):
    new_constraint = constraint_maker(processor, {"properties": {"a": {}, "b": WIDE}})
    assert accepts(new_constraint, '{"a": 1, "b": {"0": 1, "1": 2, "699": 3}}')
    assert "generous" in vars(new_constraint)


def test_a_renewed_matcher_gives_the_same_masks(processor):
    new_constraint = constraint_maker(processor, {"items": {"pattern": EMAIL}})
    kept, renewed = new_constraint(), new_constraint()
    for token in b'["a.b@c.de", 12]':
        renewed._cached = 1
        assert (kept.allowed() == renewed.allowed()).all()
        kept.advance(token)
        renewed.advance(token)
