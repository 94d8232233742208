"""Finds what a JSON Schema's references name. Nothing is fetched."""

from typing import Any
from urllib.parse import unquote

from tvm_stack.engine.structured.schemas import Schema

_DATA = ("const", "enum", "default", "examples", "example")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")


class References:
    def __init__(self, root: Schema) -> None:
        self._documents: dict[int, Schema] = {}  # for each object's id, the one that "#" means there
        self._anchors: dict[tuple[int, str], Schema] = {}
        self._index(root, root, is_schema=True)

    def target(self, node: Schema) -> object:
        """What the `$ref` of a part of the root names. Raises ValueError."""
        reference, document = node["$ref"], self._documents[id(node)]
        if not isinstance(reference, str) or not reference.startswith("#"):
            raise ValueError(
                f'refers to {reference!r:.80}, but nothing is fetched. Copy it in, as "#/$defs/name"'
            )
        anchor, *steps = unquote(reference[1:]).split("/")
        try:
            target: Any = self._anchors[id(document), anchor] if anchor else document
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) and name.isdecimal() else name]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"refers to {reference!r:.80}, which does not exist. Define it") from None
        return target

    def _index(self, node: object, document: Schema, is_schema: bool) -> None:
        """`is_schema` is false for a table of names and for data, where "$id" is only a key."""
        if isinstance(node, list):
            for item in node:
                self._index(item, document, is_schema)
        elif isinstance(node, dict):
            name = node.get("$id") if is_schema else None
            if isinstance(name, str) and name.partition("#")[0]:
                document = node
            self._documents[id(node)] = document
            older = name.partition("#")[2] if isinstance(name, str) else None
            for anchor in (older, node.get("$anchor"), node.get("$dynamicAnchor")) if is_schema else ():
                if anchor and isinstance(anchor, str):
                    self._anchors[id(document), anchor] = node
            for key, value in node.items():
                if is_schema and key in _NAMED and isinstance(value, dict):
                    self._documents[id(value)] = document
                    self._index(list(value.values()), document, True)
                else:
                    self._index(value, document, is_schema and key not in _DATA)
