"""Seeded JSON Schemas, sound and hostile, and a random writer of answers under their grammars."""

import json

import numpy as np

from tests.engine.chat.templates import schema_format
from tests.engine.fakes import END
from tvm_stack.engine.structured.grammar import answer_grammar
from tvm_stack.engine.structured.repeats import Outline, RepeatFilter

PATTERNS = [
    "^[a-c]{1,3}$",
    "b",
    r"^\d+-\w?$",
    r"^(?!\.)(?!.*\.\.)[a.]{1,6}$",
    r"^(?=.*[A-Z])(?=.*\d)[aB1]{2,5}$",
    r"^(a+ ?){1,50}$",
]
BOUNDS = [0, 1, -3, 7, 2.5, -0.25, 100, 2**31, -(2**63), 2**63 - 1, 2**53 + 3, 1e30]
CONSTANTS = [None, True, 0, -2, 1.5, "", "a", 'é"\n', [], [1, "a"], {"a": 1}]
KEYS = ["a", "b", "c", "$ref", "enum"]
KEY_RULES = [
    {"enum": ["a", "b", "x.y"]},
    {"minLength": 1, "maxLength": 1},
    {"pattern": "^(?!b)[a-c]+$", "maxLength": 2},
    {"anyOf": [{"const": "a"}, {"const": "c"}]},
]


def random_schema(random):
    def some(items, most=3):
        return random.sample(items, random.randint(1, most))

    def node(depth):
        kinds = ["string", "integer", "number", "enum"] + (depth > 0) * ["object", "array", "join", "ref"] * 2
        kind = random.choice(kinds)
        if kind == "enum":
            return {"enum": some(CONSTANTS)}
        if kind == "ref":
            return {"$ref": random.choice(["#", "#/$defs/x", "#/%24defs/y", "#anchor", "#/default/0"])}
        if kind == "join":
            parts = [node(depth - 1) for _ in range(random.randint(1, 3))]
            return {random.choice(["anyOf", "anyOf", "allOf", "oneOf"]): parts}
        if kind == "object":
            options = {
                "properties": lambda: {key: node(depth - 1) for key in some(KEYS)},
                "required": lambda: some(KEYS, 2),
                "additionalProperties": lambda: random.random() < 0.3 and node(depth - 1),
                "patternProperties": lambda: {random.choice(["^a", "^z$"]): node(0)},
                "propertyNames": lambda: random.choice(KEY_RULES),
                "minProperties": lambda: random.randint(1, 2),
                "anyOf": lambda: [{"required": [key]} for key in some(KEYS, 2)],
            }
        elif kind == "array":
            options = {
                "items": lambda: node(depth - 1),
                "uniqueItems": lambda: True,
                "prefixItems": lambda: [node(depth - 1)],
                "minItems": lambda: random.randint(0, 2),
                "maxItems": lambda: random.randint(1, 3),
            }
        elif kind == "string":
            options = {
                "pattern": lambda: random.choice(PATTERNS),
                "minLength": lambda: random.randint(0, 3),
                "maxLength": lambda: random.randint(2, 6),
            }
        else:
            names = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
            options = dict.fromkeys(names, lambda: random.choice(BOUNDS))
        chosen = random.sample(list(options), random.randint(0, min(len(options), 4)))
        return {"type": kind} | {key: options[key]() for key in chosen}

    definitions = {"x": node(2), "y": node(1), "z": node(1) | {"$anchor": "anchor"}}
    return node(3) | {"$defs": definitions, "default": [node(1)]}


def chain(link, count, last=None, spelling="#/$defs/{}"):
    """`count` definitions, each made by `link` from a reference to the next."""
    definitions = {f"d{i}": link({"$ref": spelling.format(f"d{i + 1}")}) for i in range(count)}
    definitions[f"d{count}"] = last or {"type": "string"}
    if spelling == "#{}":
        definitions = {name: each | {"$anchor": name} for name, each in definitions.items()}
    return {"default" if "default" in spelling else "$defs": definitions, "$ref": spelling.format("d0")}


def wrapped(schema, times=22, key="items"):
    for _ in range(times):
        schema = {key: [schema] if key.endswith(("Of", "Items")) else schema}
    return schema


def hostile_schema(random):
    """Deep, wide or exponential, in a few kilobytes."""
    size = random.choice([3, 12, 40, 150])
    last = random.choice(
        [
            {"type": "object"},
            {"pattern": "(" * size + "a" + f"){{1,{size}}}" * size, "maxLength": size**2},
            {"pattern": f"^(?=.*a.{{{size}}}$)(?!.{{{size}}}b)", "minLength": size},
            {"maxItems": size**4, "minItems": size},
            {"properties": {str(i): {} for i in range(size * 8)}, "minProperties": 1},
            {"type": "number", "multipleOf": size * 0.001, "maximum": 10.0**-size},
        ]
    )
    key = random.choice(["items", "additionalProperties", "prefixItems", "anyOf", "allOf", "oneOf"])
    link = random.choice(
        [
            lambda to: wrapped(to, 10, key),
            lambda to: {random.choice(["anyOf", "allOf", "oneOf"]): [to, to | {"minLength": 1}]},
            lambda to: {"properties": dict.fromkeys("ab", to | {"type": "object"})},
            lambda to: to | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ]
    )
    return chain(link, random.choice([0, 2, 30, 120]), last, random.choice(["#/$defs/{}", "#{}"]))


def constraint_maker(processor, schema):
    return processor.plan({}, processor.text_task("x", answer_grammar(schema_format(schema)))).grammar


def accepts(new_constraint, text):
    constraint = new_constraint()
    for token in [*text.encode(), END]:
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


def allowed_values(processor, schema, values):
    new_constraint = constraint_maker(processor, schema)
    return [value for value in values if accepts(new_constraint, json.dumps(value, ensure_ascii=False))]


def random_answer(new_constraint, random, most=200):
    """None if it has not ended after `most` tokens."""
    constraint, text = new_constraint(), bytearray()
    for _ in range(most):
        allowed = np.flatnonzero(constraint.allowed()).tolist()
        liked = [token for token in allowed if token in (END, *b'"]},abc')]
        token = random.choice(liked if liked and random.random() < 0.6 else allowed)
        if token == END:
            return text.decode()
        if token < 256:
            constraint.advance(token)
            text.append(token)
    return None


def returned(schema, text):
    """What a client gets of a text that the grammar allows. None if that answer ends with an error."""
    repeats = RepeatFilter(Outline(schema))
    text = "".join(map(repeats.push, text)) + repeats.push("", final=True)
    return None if repeats.problem else text
