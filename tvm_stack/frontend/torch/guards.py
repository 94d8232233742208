"""The assumptions about sizes that torch.export made as it traced, as conditions of ours."""

import ast
from collections.abc import Mapping, Sequence

from tvm_stack.artifact.conditions import Term

Value = int | str | Term

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
_ALWAYS = Term("==", 0, 0)


def read_guard(code: str, shapes: Mapping[str, Sequence[Value]]) -> Term | None:
    """`code` is such as `L['x'].size()[0] % 2 == 0`, and `shapes` is by the graph's names of its inputs.

    None if it asks nothing of us. Raises ValueError if it cannot be written as a condition.
    """
    if ".size()" not in code or ".stride()" in code or ".storage_offset()" in code:
        return None  # about memory layout, or an argument that the program holds as a constant
    try:
        condition = _condition(ast.parse(code, mode="eval").body, shapes)
    except (SyntaxError, LookupError) as error:
        raise ValueError(code) from error
    return None if condition.op == "==" and condition.left == condition.right else condition


def compare(op: str, left: Value, right: Value) -> Term:
    """`op` is as Python writes it."""
    if op in (">", ">="):
        op, left, right = op.replace(">", "<"), right, left
    # Tracing assumes that no size is 1. The build checks that case against the source instead.
    if (op, right) == ("!=", 1) and _is_product(left):
        return _ALWAYS
    if (op, left) in (("<=", 2), ("<", 1)) and _is_product(right):
        return _ALWAYS
    if op == "!=":
        return Term("<=", 1, Term("max", Term("-", left, right), Term("-", right, left)))
    return Term("<=", Term("+", left, 1), right) if op == "<" else Term(op, left, right)


def is_inequality(condition: Term) -> bool:
    """Whether `compare` made it of `!=`."""
    match condition:
        case Term("<=", 1, Term("max", Term("-", a, b), Term("-", c, d))):
            return (a, b) == (d, c)
    return False


def _is_product(term: Value) -> bool:
    if isinstance(term, Term):
        return term.op == "*" and _is_product(term.left) and _is_product(term.right)
    return isinstance(term, str)


def _condition(node: ast.expr, shapes: Mapping[str, Sequence[Value]]) -> Term:
    if isinstance(node, ast.BoolOp):
        joined: Value = int(isinstance(node.op, ast.And))
        for part in node.values:  # a condition's value is 0 or 1
            joined = Term("min" if isinstance(node.op, ast.And) else "max", joined, _condition(part, shapes))
        return Term("==", joined, 1)
    if not isinstance(node, ast.Compare) or len(node.ops) != 1:
        raise KeyError(node)
    symbols = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
    return compare(symbols[type(node.ops[0])], _value(node.left, shapes), _value(node.comparators[0], shapes))


def _value(node: ast.expr, shapes: Mapping[str, Sequence[Value]]) -> Value:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            inner = _value(operand, shapes)
            return -inner if isinstance(inner, int) else Term("-", 0, inner)
        case ast.BinOp(left, ast.Mod(), right):
            a, b = _value(left, shapes), _value(right, shapes)
            return Term("-", a, Term("*", b, Term("//", a, b)))
        case ast.BinOp(left, op, right):
            return Term(_ARITHMETIC[type(op)], _value(left, shapes), _value(right, shapes))
        case ast.Call(ast.Name("min" | "max" as name), [first, *rest]):
            found = _value(first, shapes)
            for arg in rest:
                found = Term(name, found, _value(arg, shapes))
            return found
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
            words = _path(source)
            # The graph names an input after its path, less the name of a **kwargs parameter.
            return (shapes.get("_".join(words)) or shapes["_".join(words[1:])])[axis]
    raise KeyError(node)


def _path(node: ast.expr) -> list[str]:
    match node:
        case ast.Subscript(outer, ast.Constant(key)):
            return [*_path(outer), str(key).lower()]
        case ast.Attribute(outer, name):
            return [*_path(outer), name.lower()]
    return []
