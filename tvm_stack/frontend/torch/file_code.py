"""Finding what in one of PyTorch's files could do more than compute on tensors.

Torch's loaders unpickle, evaluate and import what a file names. A plain model needs none of that, so each
function here allows what such a model holds, and describes the first thing that is anything else.
"""

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

_NAMESPACES = ("aten", "prim", "prims", "higher_order", "profiler", "quantized")
_OUTWARD_OPS = ("save", "from_file", "PythonOp", "IgnoredPythonOp", "CallMethod", "CallFunction")
_SIZE_OP = re.compile(r"(_operator|math)\.[a-z]\w*|torch\._?sym_\w+")
_PLAIN = re.compile(r"[\w .*+/@-]*")  # a name that torch can write into Python code without harm
_SYMPY_NAME = re.compile(r"[A-Z]\w*|[a-z]{1,3}\d+|(int_)?oo|true|false|floor|ceiling")
_SYMPY_NODES = (
    ast.Expression,
    ast.Call,
    ast.keyword,
    ast.UnaryOp,
    ast.unaryop,
    ast.BinOp,
    ast.operator,
    ast.Load,
)
_NEVER_RUN = ("metadata", "as_string", "as_strings", "guards_code")  # the guards are parsed, by guards.py


def in_exported(archive: zipfile.ZipFile) -> Iterator[str]:
    yield from _repeated_names(archive)
    for name in archive.namelist():
        folder, _, file = name.lower().rpartition("/")
        if "aotinductor" in folder or file.startswith(("custom_obj", "opaque_obj")):
            yield f"the native code or object {name!r}"
        elif file.endswith(".pt") or file in ("serialized_state_dict.json", "serialized_constants.json"):
            yield from _in_pickle(archive, name)
        elif "/models/" in f"/{folder}/" or file == "serialized_exported_program.json":
            yield from _in_program(json.loads(archive.read(name)) if file else None)
        elif file.endswith("_config.json") and folder.endswith(("weights", "constants")):
            for entry in json.loads(archive.read(name))["config"].values():
                if entry["use_pickle"]:
                    yield from _in_pickle(archive, f"{name.rpartition('/')[0]}/{entry['path_name']}")


def in_script_archive(archive: zipfile.ZipFile) -> Iterator[str]:
    """What TorchScript would run as it loads."""
    yield from _repeated_names(archive)
    for name in archive.namelist():
        if name.lower().endswith(".py") and b"__setstate__" in archive.read(name):
            yield f"a __setstate__ method in {name!r}"


def in_script(model: Any) -> Iterator[str]:
    """What loaded TorchScript would run when it is called."""
    text = re.sub(r'"(\\.|[^"\\])*"', "", str(model.inlined_graph))
    for namespace, op in re.findall(r"= (\w+)::(\w+)", text):
        if not _computes(namespace, op):
            yield f"the op {namespace}::{op}"


def _computes(namespace: str, op: str) -> bool:
    return namespace in _NAMESPACES and op not in _OUTWARD_OPS


def _repeated_names(archive: zipfile.ZipFile) -> Iterator[str]:
    """Torch might read another entry than we do."""
    if len({name.lower() for name in archive.namelist()}) < len(archive.namelist()):
        yield "two entries of one name"


def _in_pickle(archive: zipfile.ZipFile, name: str) -> Iterator[str]:
    try:
        if data := archive.read(name):
            torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    except Exception:  # whatever stops this reader makes torch use the unsafe one
        yield f"a pickle of more than tensors in {name!r}"


def _in_program(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, part in value.items():
            if name in ("default_factory_module", "__enum__"):
                yield "the import of a Python module"
            if name not in _NEVER_RUN:
                yield from _in_program(name)
                yield from _in_program(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from _in_program(part)
    elif (
        isinstance(value, str)
        and key in ("in_spec", "out_spec", "context")
        and value.startswith(("[", "{", '"'))
    ):
        yield from _in_program(json.loads(value))
    elif isinstance(value, str) and not _is_harmless(key, value):
        yield f"the {key or 'name'} {value!r:.80}"


def _is_harmless(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        op = re.fullmatch(r"torch\.ops\.(\w+)\.([a-zA-Z_]\w*)(\.\w+)?", text)
        return _computes(op[1], op[2]) if op else bool(_SIZE_OP.fullmatch(text))
    if key == "expr_str":  # SymPy evaluates it
        return all(map(_is_formula, ast.walk(ast.parse(text, mode="eval"))))
    return bool(_PLAIN.fullmatch(text))


def _is_formula(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(_SYMPY_NAME.fullmatch(node.id))
    if isinstance(node, ast.Constant):
        return bool(_PLAIN.fullmatch(str(node.value)))
    return isinstance(node, _SYMPY_NODES)
